"""The definition of each kernel, what it is compiled for, and the layout of its arguments."""
