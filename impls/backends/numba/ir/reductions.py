"""Reductions of a row's terms. A schedule may apply one to any grouping of the terms."""

import math
from abc import ABC, abstractmethod

from impls.backends.numba.codegen.values import (
    Value,
    make_float,
    maximum,
    minimum,
    reduce_pairwise,
    select,
    to_index,
)
from impls.backends.numba.ir.elementary import two_sum

type State = tuple[Value, ...]


class Reduction(ABC):
    """A state starts as `initial`, `accumulate`s terms, and is `finalize`d into the result.

    `merge` combines the results for two sets of terms, either of which may be empty.
    """

    initial: tuple[float, ...]
    result_count = 1
    """How many values `finalize` returns."""

    def __init__(self, term: Value) -> None:
        self.term = term

    @abstractmethod
    def accumulate(self, state: State, term: Value) -> State: ...

    @abstractmethod
    def merge(self, a: State, b: State) -> State: ...

    def finalize(self, state: State) -> State:
        return state

    def create_state(self, bits: int, lanes: int = 0) -> State:
        return tuple(make_float(number, bits, lanes) for number in self.initial)

    def create_state_from(self, term: Value) -> State:
        """Return the state after accumulating only `term`."""
        return self.accumulate(self.create_state(term.bits, term.lanes), term)

    def accumulate_masked(self, mask: Value, state: State, term: Value) -> State:
        pairs = zip(self.accumulate(state, term), state, strict=True)
        return tuple(select(mask, new, old) for new, old in pairs)

    def group_terms(self, terms: list[Value]) -> list[Value]:
        """Return terms with the same reduction as `terms`, and possibly fewer of them."""
        return terms


class Fold(Reduction):
    """A reduction by a binary operation, `combine`, whose identity is `initial[0]`."""

    initial: tuple[float, ...] = (-0.0,)
    group_size = 4

    def combine(self, a: Value, b: Value) -> Value:
        return a + b

    def accumulate(self, state: State, term: Value) -> State:
        return (self.combine(term, state[0]),)

    def merge(self, a: State, b: State) -> State:
        return (self.combine(a[0], b[0]),)

    def create_state_from(self, term: Value) -> State:
        return (term, *self.create_state(term.bits, term.lanes)[1:])

    def accumulate_masked(self, mask: Value, state: State, term: Value) -> State:
        return self.accumulate(state, select(mask, term, self.initial[0]))

    def group_terms(self, terms: list[Value]) -> list[Value]:
        starts = range(0, len(terms), self.group_size)
        return [reduce_pairwise(self.combine, terms[i : i + self.group_size]) for i in starts]


class Max(Fold):
    """May drop a NaN, so a kernel must propagate NaN through one of its sums."""

    initial = (-math.inf,)

    def combine(self, a: Value, b: Value) -> Value:
        return maximum(a, b)


class PlainSum(Fold):
    """An uncompensated sum: for counts, which are exact, and for small correction terms."""


class Gather(PlainSum):
    """The term at each row's label, or 0 if that is out of range. It does not scan the row."""

    def __init__(self, term: Value, labels: Value) -> None:
        super().__init__(term)
        self.labels = labels


class KahanSum(Fold):
    """A compensated sum of finite terms, whose error does not grow with their count."""

    initial = (-0.0, -0.0)
    initial_batch: tuple[float, ...] = (-0.0,)
    """The state that the cheaper `add_to_batch` starts from, or () if batches are too inexact."""

    def accumulate(self, state: State, term: Value) -> State:
        total, compensation = state
        term = term + compensation
        new_total = total + term
        return new_total, term - (new_total - total)

    def limit_batch_size(self, row_length: Value) -> Value:
        """Return how many vectors one batch may hold."""
        return to_index(32)

    def add_to_batch(self, batch: State, term: Value) -> State:
        return (batch[0] + term,)

    def accumulate_batch(self, state: State, batch: State) -> State:
        return self.accumulate(state, batch[0])

    def finalize(self, state: State) -> State:
        return (state[0] + state[1],)


class UnboundedSum(KahanSum):
    """A compensated sum that may reach infinity, which `KahanSum` would turn into NaN."""

    def accumulate(self, state: State, term: Value) -> State:
        total, compensation = super().accumulate(state, term)
        return total, select(abs(total) < math.inf, compensation, 0.0)


class DoubleWordSum(KahanSum):
    """A sum of non-negative terms, returned as its rounded value and its rounding error."""

    result_count = 2
    group_size = 2  # a second uncompensated rounding can take softmax's error above 4 ULP
    initial_batch: tuple[float, ...] = ()

    def accumulate(self, state: State, term: Value) -> State:
        # Kahan's compensation is exact only if the smaller number is added to the larger.
        total, compensation = state
        return super().accumulate((maximum(total, term), compensation), minimum(term, total))

    def finalize(self, state: State) -> State:
        return state

    def merge(self, a: State, b: State) -> State:
        total, error = two_sum(a[0], b[0])
        return total, error + (a[1] + b[1])


class BoundedSum(DoubleWordSum):
    """A `DoubleWordSum` of terms below 2.

    A batch starts at 2, so that it need not compare each term with its total.
    """

    initial_batch = (2.0, 0.0)

    def limit_batch_size(self, row_length: Value) -> Value:
        # Terms too small to change the total are summed without compensation. In float32, the
        # row's error from that is at most 2^-50 times its length times the batch size.
        return minimum(512, 2**23 // maximum(1, row_length))

    def add_to_batch(self, batch: State, term: Value) -> State:
        total, error = batch
        new_total = total + term
        return new_total, error + (term - (new_total - total))

    def accumulate_batch(self, state: State, batch: State) -> State:
        total, compensation = self.accumulate(state, batch[0] - self.initial_batch[0])
        return total, compensation + batch[1]
