"""The planner's choice of kernels, and its C entry point."""

import numpy as np

import impls
from impls.backends.numba import explain
from impls.backends.numba.codegen import jit
from impls.backends.numba.kernels.arguments import KernelArguments, Status
from impls.backends.numba.kernels.signature import MAX_ARRAYS
from impls.backends.numba.launch import numba_threads
from impls.backends.numba.launch.planner import NOT_COMPILED
from tests.backends.numba.kernel_calls import KernelCall, make_c_function_type
from tests.support import assert_softmax, make_random_logits


def test_a_decode_loop_needs_six_kernels():
    x = make_random_logits(256 * 3000)
    shapes = [(8, 32, 1, n) for n in (*range(1, 70), *range(70, 3000, 61))]
    plans = {explain(impls.softmax, x[: np.prod(shape)].reshape(shape)).config for shape in shapes}
    assert len(plans) == 6


def test_machine_code_can_plan_and_run_a_call_from_addresses_alone():
    x = make_random_logits((50, 30)).T
    call = KernelCall("softmax", x)
    runner, [y] = call.create_runner(), call.outputs
    arguments = np.zeros(KernelArguments.SIZE // 8, np.int64)
    arguments[KernelArguments.OPERANDS // 8 :][:2] = x.ctypes.data, y.ctypes.data
    axes = arguments[KernelArguments.AXES // 8 :][: 2 * (1 + MAX_ARRAYS)].reshape(2, -1)
    axes[:, :3] = np.transpose([x.shape, x.strides, y.strides])
    plan = make_c_function_type(2)(jit.get_function_address("plan"))
    launch = make_c_function_type(5)(jit.get_function_address("launch"))

    assert plan(runner.planner_input.ctypes.data, arguments.ctypes.data) == NOT_COMPILED
    runner.compile_kernel(arguments.ctypes.data)
    entry = plan(runner.planner_input.ctypes.data, arguments.ctypes.data)
    pool_state = numba_threads.thread_pool.state.ctypes.data
    assert launch(pool_state, 0, entry, arguments.ctypes.data, 0) == Status.OK
    assert_softmax(y, x)
