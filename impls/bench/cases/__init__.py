"""Benchmark inputs. A case holds the arguments of one call, and checks its result."""
