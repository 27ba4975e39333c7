"""The public API, which `impls` re-exports. Start reading at `functions`."""
