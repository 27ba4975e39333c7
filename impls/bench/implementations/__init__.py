"""Adapters from backends, other libraries and users' functions to `harness.Implementation`."""
