"""The types that describe ops and calls, and the utilities that every other layer uses."""
