"""The output of `show`: each step of softmax on one row."""

from collections.abc import Iterable, Sequence

import numpy as np

import impls

from ..implementations.backends import list_cpu_backends
from .formatting import Table

_MAX_JACOBIAN_SIZE = 10


def _format_values(values: Iterable[np.floating]) -> list[str]:
    return [f"{float(value) + 0:.6g}" for value in values]  # adding 0 turns -0.0 into 0.0


def _format_rows(x: np.ndarray, columns: Sequence[np.ndarray]) -> list[list[str]]:
    return [[str(logit), *_format_values(row)] for logit, *row in zip(x, *columns, strict=True)]


def _tabulate_steps(x: np.ndarray) -> Table:
    row_max = x.max()
    shifted = np.where(x == np.inf, 0, x - (0 if row_max == -np.inf else row_max))
    backend = impls.backend("numpy")
    columns = (np.exp(x), backend.naive_softmax(x), shifted, np.exp(shifted), backend.softmax(x))
    sums = _format_values(column.sum() for column in columns)
    rows = [*_format_rows(x, columns), ["sum", *sums[:2], "", *sums[3:]]]
    headings = ["x", "exp(x)", "naive result", "x - max", "exp(x - max)", "shifted result"]
    return Table(f"The naive and the shifted formula, in {x.dtype}", headings, rows)


def _tabulate_backends(x: np.ndarray) -> Table:
    names = list_cpu_backends()
    columns = [impls.backend(name).softmax(x) for name in names]
    return Table("Each backend's softmax", ["x", *names], _format_rows(x, columns))


def _tabulate_jacobian(x: np.ndarray) -> Table:
    size, backend = min(len(x), _MAX_JACOBIAN_SIZE), impls.backend("numpy")
    # Row i of the Jacobian is the VJP of the i-th unit vector, so memory stays linear in len(x).
    y = backend.softmax(x, dtype=np.promote_types(x.dtype, np.float32))
    unit_vectors = np.eye(size, len(x), dtype=y.dtype)
    jacobian_rows = backend.softmax_vjp(np.broadcast_to(y, unit_vectors.shape), unit_vectors)
    corner = jacobian_rows[:, :size].astype(x.dtype)
    rows = [[f"y{i}", *_format_values(row)] for i, row in enumerate(corner)]
    notes = [f"The first {size} of {len(x)} rows and columns."] if size < len(x) else []
    return Table("The Jacobian dy/dx", ["", *(f"x{j}" for j in range(size))], rows, notes)


def tabulate_worked_example(logits: Sequence[float], dtype: str) -> list[Table]:
    with np.errstate(all="ignore"):
        x = np.array(logits).astype(dtype)
        return [_tabulate_steps(x), _tabulate_backends(x), _tabulate_jacobian(x)]
