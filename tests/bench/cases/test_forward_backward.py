import numpy as np
import pytest

from impls.bench.cases import forward_backward, linear
from impls.bench.implementations import frameworks
from tests.support import make_random_logits


@pytest.mark.parametrize("op", [*forward_backward.OPS, *linear.AUTODIFF_OPS])
def test_every_output_and_gradient_is_checked(op):
    if op in linear.OPS:
        case = linear.make_linear_case(op, linear.LayerShape(4, 8, 9))
    else:
        case = forward_backward.make_forward_backward_case(op, make_random_logits((4, 9)))
    arrays = frameworks.wrap_on_tensors().evaluate(case)
    assert len(arrays) > len(case.wrt) > 0
    assert case.check(arrays)[1]
    for index, array in enumerate(arrays):
        assert not case.check((*arrays[:index], np.zeros_like(array), *arrays[index + 1 :]))[1]


def test_ignored_labels_reduce_the_work_by_three_quarters():
    full, ignored = (
        linear.make_linear_case(linear.GRADIENT_OP + variant, linear.LayerShape(8, 3, 9))
        for variant in ("", "+ignored")
    )
    assert full.multiply_add_count == 4 * ignored.multiply_add_count
