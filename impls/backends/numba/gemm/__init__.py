"""Matrix products: a single-threaded dense microkernel, and a parallel sparse-dense product."""
