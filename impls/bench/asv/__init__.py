"""Read asv's stored results, and run the regression gates."""
