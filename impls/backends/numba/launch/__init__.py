"""From a call to a running kernel: argument binding, planning, compilation and thread pools."""
