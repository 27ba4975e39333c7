"""The state of a reduction, held in registers while a loop accumulates terms."""

from collections.abc import Iterator
from contextlib import contextmanager

from impls.backends.numba.codegen.control_flow import Variable
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, make_float, split_vector, sum_pairwise
from impls.backends.numba.ir.reductions import KahanSum, PlainSum, Reduction, State, UnboundedSum


class Accumulator:
    def __init__(self, reduction: Reduction, bits: int, lanes: int) -> None:
        self.reduction = reduction
        self._initial = reduction.create_state(bits, lanes)
        self._state = [*map(Variable, self._initial)]
        self._batch: list[Variable] = []

    def accumulate(self, term: Value, mask: Value | None = None) -> None:
        if self._batch:
            assert isinstance(self.reduction, KahanSum) and mask is None
            _store_state(self._batch, self.reduction.add_to_batch(_load_state(self._batch), term))
        elif mask is None:
            _store_state(self._state, self.reduction.accumulate(_load_state(self._state), term))
        else:
            _store_state(
                self._state, self.reduction.accumulate_masked(mask, _load_state(self._state), term)
            )

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Sum the terms given inside this context separately, and accumulate them as one term."""
        reduction, like = self.reduction, self._initial[0]
        assert isinstance(reduction, KahanSum)
        initial = [make_float(number, like.bits, like.lanes) for number in reduction.initial_batch]
        self._batch = [*map(Variable, initial)]
        yield
        _store_state(
            self._state,
            reduction.accumulate_batch(_load_state(self._state), _load_state(self._batch)),
        )
        self._batch = []

    def finalize(self) -> State:
        return self.reduction.finalize(_load_state(self._state))


class TotalAccumulator(Accumulator):
    """The float64 sum of a per-row value over many rows."""

    def __init__(self, working_bits: int, lanes: int) -> None:
        reduction_type = UnboundedSum if working_bits == 64 else PlainSum
        super().__init__(reduction_type(make_float(0, 64)), 64, lanes)

    def store(self, pointer: Pointer) -> None:
        pointer.store(sum_pairwise(split_vector(self.finalize()[0], 1)))


def _load_state(variables: list[Variable]) -> State:
    return tuple(variable.get() for variable in variables)


def _store_state(variables: list[Variable], state: State) -> None:
    for variable, value in zip(variables, state, strict=True):
        variable.set(value)
