"""The segment ops: the dense kernels' definitions, on rows that are runs of equal ids."""
