"""The package versions with which a commit was measured, and the machine's load."""

from .base import AsvBenchmark
from .checkout.bench.harness import load, machine


class Versions(AsvBenchmark):
    """asv stores only numbers, so 0.68.1 is 68001."""

    unit = "version"
    param_names = ["package"]
    params = [list(machine.DEPENDENCIES)]

    def track_version(self, package):
        return machine.encode_version(machine.get_installed_versions().get(package))


class Load(AsvBenchmark):
    """The fraction of the CPU time that other processes take, over one second."""

    unit = "fraction"

    def track_load(self):
        return load.sample_load()
