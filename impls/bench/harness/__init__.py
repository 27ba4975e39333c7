"""The benchmark loop, its timers and the result schema."""
