"""ONNX Runtime, on a minimal graph for each call."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ....testing import OpInput, UnsupportedError
from ...harness.machine import count_cores
from ...harness.packages import import_or_skip
from ...harness.timing import Call
from ..signatures import get_options_without_out, select_function
from .inputs import get_input_converter, reject_bfloat16

if TYPE_CHECKING:
    from onnx import NodeProto, ValueInfoProto
    from onnxruntime import InferenceSession


class _Graph(NamedTuple):
    nodes: list[NodeProto]
    """The output of the last node is named "y"."""
    inputs: dict[str, np.ndarray]
    constants: dict[str, np.ndarray] = {}


def bind_case(case: OpInput, session_cache: dict[Hashable, InferenceSession] | None = None) -> Call:
    """With `session_cache`, one session with dynamic dimensions serves all shapes of a rank."""
    reject_bfloat16(case)
    build_graph = select_function(_make_graph_builders(case.axis), case)
    graph = build_graph(*case.arguments, **get_options_without_out(case))
    if session_cache is None:
        run = _create_session(graph, is_dynamic=False).run
    else:
        key = (case.op, case.axis, case.x.dtype, case.x.ndim)
        if key not in session_cache:
            session_cache[key] = _create_session(graph, is_dynamic=True)
        run = session_cache[key].run
    if case.original_input is not None:
        original_input, convert = case.original_input, get_input_converter(case)
        return lambda: run(["y"], {"x": convert(original_input)})[0]
    inputs = graph.inputs
    return lambda: run(["y"], inputs)[0]


def _make_graph_builders(axis: int | None) -> dict[str, Callable[..., _Graph]]:
    make_node = import_or_skip("onnx").helper.make_node

    def softmax(
        x: np.ndarray, where: np.ndarray | None = None, temperature: float | None = None
    ) -> _Graph:
        if axis is None:
            nodes = [
                make_node("Flatten", ["x"], ["z"], axis=0),
                make_node("Softmax", ["z"], ["flat"]),
                make_node("Reshape", ["flat", "shape"], ["y"]),
            ]
            return _Graph(nodes, {"x": x}, {"shape": np.array(x.shape)})
        normalize = make_node("Softmax", ["z"], ["y"], axis=axis)
        if where is not None:
            mask = make_node("Where", ["where", "x", "fill"], ["z"])
            constants = {"fill": np.array(-np.inf, x.dtype)}
            return _Graph([mask, normalize], {"x": x, "where": where}, constants)
        if temperature is not None:
            divide = make_node("Div", ["x", "temperature"], ["z"])
            constants = {"temperature": np.array(temperature, x.dtype)}
            return _Graph([divide, normalize], {"x": x}, constants)
        return _Graph([make_node("Softmax", ["x"], ["y"], axis=axis)], {"x": x})

    def log_softmax(x: np.ndarray) -> _Graph:
        return _Graph([make_node("LogSoftmax", ["x"], ["y"], axis=axis)], {"x": x})

    def logsumexp(x: np.ndarray, keepdims: bool = False) -> _Graph:
        axes = None if axis is None else [axis]
        node = make_node("ReduceLogSumExp", ["x"], ["y"], axes=axes, keepdims=keepdims)
        return _Graph([node], {"x": x})

    def cross_entropy(
        x: np.ndarray,
        target: np.ndarray,
        weight: np.ndarray | None = None,
        ignore_index: int | None = None,
        reduction: str = "mean",
    ) -> _Graph:
        if axis not in (1, 1 - x.ndim) or x.ndim < 2 or x.dtype != np.float32:
            raise UnsupportedError("has a loss only for float32 with the classes on axis 1")
        inputs = {"x": x, "target": target} | ({} if weight is None else {"weight": weight})
        options = {"ignore_index": ignore_index, "reduction": reduction}
        return _Graph(
            [make_node("SoftmaxCrossEntropyLoss", list(inputs), ["y"], **options)], inputs
        )

    return {
        "softmax": softmax,
        "log_softmax": log_softmax,
        "logsumexp": logsumexp,
        "cross_entropy": cross_entropy,
    }


def _create_session(graph: _Graph, is_dynamic: bool) -> InferenceSession:
    onnx, onnxruntime = import_or_skip("onnx"), import_or_skip("onnxruntime")
    helper = onnx.helper

    def describe_tensor(
        name: str, dtype: np.dtype, shape: Sequence[int | None] | None = None
    ) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    inputs = [
        describe_tensor(name, array.dtype, [None] * array.ndim if is_dynamic else array.shape)
        for name, array in graph.inputs.items()
    ]
    outputs = [describe_tensor("y", graph.inputs["x"].dtype)]
    constants = [
        onnx.numpy_helper.from_array(array, name) for name, array in graph.constants.items()
    ]
    proto = helper.make_graph(graph.nodes, "call", inputs, outputs, constants)
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = count_cores()
    session_options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), session_options)
