"""Check the correctness of any implementation, and diagnose its failures."""
