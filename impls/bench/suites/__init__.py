"""The suites of `compare` and `overflow`: which cases run on which implementations."""
