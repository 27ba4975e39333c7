"""The path that every call takes from its arguments to a kernel, for any op and array library."""
