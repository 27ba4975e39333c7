"""The machine's load after the timed benchmarks: asv runs the modules in alphabetical order."""

from . import environment


class Load(environment.Load):
    pass
