"""Entry points for callers that are machine code themselves: XLA programs and `@njit` functions."""
