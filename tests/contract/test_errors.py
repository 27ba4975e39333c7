"""Invalid arguments raise the same error on every backend, before anything is written."""

import numpy as np
import pytest
from scipy import sparse

X = np.zeros((2, 3), np.float32)
MASKED = np.ma.array(X, mask=np.eye(2, 3))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [[1, 2], [3]]}, ValueError, "x must be rectangular"),
        ({"x": ["a", "b"]}, TypeError, "x must hold .* not <U1"),
        ({"x": "12"}, TypeError, "x must hold"),
        ({"x": [1, None]}, TypeError, "x must hold .* not object"),
        ({"x": X.astype(complex)}, TypeError, "complex128"),
        ({"x": np.zeros(2, "m8[s]")}, TypeError, "timedelta"),
        ({"x": sparse.csr_array(X)}, TypeError, "x .* sparse.*toarray"),
        ({"where": sparse.coo_matrix(X > 0)}, TypeError, "where .* sparse"),
        ({"axis": 2}, ValueError, "axis 2"),
        ({"axis": -3}, ValueError, "axis -3"),
        ({"axis": (1, -1)}, ValueError, r"axis \(1, -1\)"),
        ({"axis": 1.0}, TypeError, "axis .* 1.0"),
        ({"axis": True}, TypeError, "axis .* True"),
        ({"temperature": 0.0}, ValueError, "temperature .* 0.0"),
        ({"temperature": -1}, ValueError, "temperature .* -1"),
        ({"temperature": np.nan}, ValueError, "temperature .* nan"),
        ({"temperature": np.inf}, ValueError, "temperature .* inf"),
        ({"temperature": "1"}, TypeError, "temperature .* '1'"),
        ({"temperature": np.ones(2)}, ValueError, "temperature"),
        ({"temperature": True}, TypeError, "temperature .* True"),
        ({"where": np.ones(3)}, TypeError, "where .* float64"),
        ({"where": np.ones(2, bool)}, ValueError, r"where of shape \(2,\)"),
        ({"where": np.ones((4, 2, 3), bool)}, ValueError, r"where of shape \(4, 2, 3\)"),
        ({"out": [0]}, TypeError, "out .* list"),
        ({"out": np.zeros((3, 2), np.float32)}, ValueError, r"out .* \(3, 2\)"),
        ({"out": np.zeros((2, 3))}, TypeError, "out .* float64"),
        ({"out": np.broadcast_to(X, X.shape)}, ValueError, "out .* read-only"),
        ({"out": MASKED}, TypeError, "out .* MaskedArray"),
    ],
)
def test_normalizers(backend, arguments, error, message):
    out = np.full_like(X, 7)
    for function in (backend.softmax, backend.log_softmax):
        function(X), function(X)  # a cached signature must not skip validation
        for valid_arguments in ({"x": X}, {"x": X, "out": out}):
            with pytest.raises(error, match=message):
                function(**valid_arguments | arguments)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": [0, 3]}, ValueError, "label 3"),
        ({"target": [0, -1], "ignore_index": -100}, ValueError, "label -1"),
        ({"target": np.array([0, 2**64 - 1], "u8"), "ignore_index": -1}, ValueError, "label 1844"),
        ({"target": [0.0, 1.0]}, TypeError, "target .* float64"),
        ({"target": [0, 1, 2]}, ValueError, r"target .* \(3,\)"),
        ({"target": X, "ignore_index": 0}, ValueError, "ignore_index=0"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index .* 1.5"),
        ({"weight": [1, 2]}, ValueError, r"weight .* \(2,\)"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing .* 1.5"),
        ({"label_smoothing": np.nan}, ValueError, "label_smoothing .* nan"),
        ({"reduction": "max"}, ValueError, "reduction .* 'max'"),
        ({"axis": None}, TypeError, "axis .* None"),
        ({"target": np.ma.array([0, 1], mask=[0, 1])}, TypeError, "target has masked elements"),
    ],
)
def test_cross_entropy(backend, arguments, error, message):
    out = np.full_like(X, 7)
    with pytest.raises(error, match=message):
        backend.cross_entropy_and_grad(**{"x": X, "target": [0, 1], "out": out} | arguments)
    assert (out == 7).all()


def test_other_functions(backend):
    with pytest.raises(ValueError, match=r"b of shape \(2,\)"):
        backend.logsumexp(X, b=[1, 2])
    with pytest.raises(ValueError, match=r"g of shape \(2,\)"):
        backend.softmax_vjp(X, [1, 2])
    with pytest.raises(TypeError, match=r"axis .* \(0, 1\)"):
        backend.jacobian(X, (0, 1))
    with pytest.raises(TypeError, match="x has masked elements"):
        backend.naive_softmax(MASKED)
    with pytest.raises(TypeError, match="log_y has masked elements"):
        backend.log_softmax_vjp(MASKED, X)
