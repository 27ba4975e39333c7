"""One call to check, described by its logits so that it can be shrunk."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .. import linear, segments
from ..cases import get_case
from ..inputs import ArgumentFactory
from ..op_input import OpInput, make_op_input
from . import operands
from .arrays import Layout
from .execution import Scenario


def get_function_name(op: str) -> str:
    """Return "softmax" for "softmax+where"."""
    return op.partition("+")[0]


@dataclass(frozen=True, eq=False)
class Example:
    op: str
    x: np.ndarray
    """The logits. For a linear function, the features."""
    axis: int = -1
    factories: tuple[ArgumentFactory, ...] = ()
    """Each replaces operands or adds options."""
    class_count: int = 0
    """Only for a linear function."""
    layouts: tuple[Layout, Layout] = ("contiguous", "contiguous")
    scenario: Scenario = "single"
    has_backward: bool = False
    seed: int = 0
    call_count: int = 1
    """If above 1, the distribution of a sampler's results in this many calls is tested."""
    may_raise: bool = False
    """An exception is a warning, because a function need not support such a call."""
    tests_conventions: bool = False
    """Special values, the order of ties and a sampler's index must be as impls documents."""
    tests_bounds: bool = False
    """The documented error bounds and result dtype apply."""

    @property
    def function(self) -> str:
        return get_function_name(self.op)

    @property
    def row_length(self) -> int:
        return self.class_count or self.x.shape[self.axis]

    @property
    def row_count(self) -> int:
        return self.x.size // self.x.shape[self.axis]

    def make_first_call(self) -> Example:
        """Return it without its scenario, in a new shape for which no result can be cached."""
        return replace(self, scenario="single", x=np.concatenate([self.x, self.x]))

    @cached_property
    def case(self) -> OpInput:
        x, axis = self.x, self.axis
        if self.function in segments.FUNCTIONS and axis == -1:  # their default is the first axis
            x, axis = np.moveaxis(x, -1, 0).copy(), 0
        if self.tests_conventions:
            case = make_op_input(self.op, x, axis)
            return replace(case, uses_double_double=self.tests_bounds)
        factories = list(self.factories)
        if self.function in linear.FUNCTIONS:
            # The factories need only the shape and dtype of the logits.
            logits = np.broadcast_to(np.zeros((), x.dtype), (*x.shape[:-1], self.class_count))
            arguments = operands.make_linear_operands(self.function, x, logits)
        else:
            logits, arguments = x, operands.make_operands(self.function, x, axis, self.seed)
            factories += [get_case(self.op).variants[name] for name in self.op.split("+")[1:]]
        names = tuple(arguments)
        for factory in factories:
            arguments |= factory(logits, axis)
        if isinstance(count := arguments.get("num_samples"), int):
            arguments |= operands.make_draws(x, axis, self.seed, count)
        if arguments.keys() & {"where", "target"}:
            arguments |= operands.move_masked_labels(arguments, logits, axis)
        if isinstance(ids := arguments.get("segment_ids"), np.ndarray):
            arguments |= operands.unmask_segments(x, ids, axis)
        values = tuple(arguments.pop(name) for name in names)
        return OpInput(self.op, values, axis, arguments, names, uses_double_double=False)
