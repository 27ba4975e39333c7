"""The graph that a kernel definition is traced into, and the operations that it may use."""
