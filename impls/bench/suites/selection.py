"""What the user asked to measure."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..harness.implementation import Implementation
from ..harness.packages import require_packages
from ..harness.workload import Shape
from ..implementations import backends, candidates, peers, registry


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The options of `compare`. An empty sequence selects the suite's default."""

    ops: Sequence[str] = ()
    programs: Sequence[str] = ()

    file: Path | None = None
    workloads: Sequence[str] = ()
    shapes: Sequence[Shape] = ()
    is_grid: bool = False
    odd_grid_seed: int | None = None
    axis: int = -1
    dtype: str | None = None

    backends: Sequence[str] = ()
    candidates: Sequence[str] = ()
    with_peers: bool = False
    inside: Sequence[str] = ()
    """Measure only on the arrays of these frameworks."""
    device: str | None = None
    excluded: Sequence[str] = ()
    """With `device`, the names of the implementations to omit."""

    avoid_page_faults: bool = False
    with_size_sweep: bool = False
    with_accuracy: bool = False

    @property
    def is_any_grid(self) -> bool:
        return self.is_grid or self.odd_grid_seed is not None

    @property
    def frameworks(self) -> list[str]:
        """The frameworks inside which impls is measured."""
        if self.inside:
            return list(dict.fromkeys(self.inside))
        return list(peers.FRAMEWORK_PACKAGES) if self.with_peers else []

    def get_backend_names(self) -> list[str]:
        bundled = self._get_bundled_implementations()
        return [backend.name for backend in bundled if backend.category == "backend"]

    def get_implementations(self, ops: Sequence[str] = ("softmax",)) -> list[Implementation]:
        """Return the backends, contrib modules, candidates and CPU peers.

        A candidate implements the function of `ops[0]`, in all of its variants among `ops`.
        """
        if self.with_peers:
            require_packages("--peers", peers.PACKAGES)
        function_name = candidates.get_function_name(ops[0])
        variants = [op for op in ops if candidates.get_function_name(op) == function_name]
        references = dict.fromkeys(self.candidates)
        return [
            *self._get_bundled_implementations(),
            *(candidates.wrap_function(reference, variants) for reference in references),
            *(peers.make_cpu_peers() if self.with_peers else []),
        ]

    def _get_bundled_implementations(self) -> list[Implementation]:
        names = self.backends or [*backends.list_cpu_backends(), *registry.CONTRIB_NAMES]
        return [registry.require_implementation(name) for name in dict.fromkeys(names)]
