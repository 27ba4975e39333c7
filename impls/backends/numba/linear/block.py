"""The four steps for one block of rows: pack, forward GEMM, loss and backward GEMMs."""

from functools import partial

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import Variable, emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import (
    Value,
    divide_ceil,
    make_float,
    maximum,
    minimum,
    reduce_lanes,
    reinterpret_bits,
    select,
    to_index,
)
from impls.backends.numba.gemm.blocked import emit_transposed_product, iterate_chunks
from impls.backends.numba.gemm.dense import GemmArguments, emit_gemm_call
from impls.backends.numba.gemm.vectors import Span, iterate_vectors
from impls.backends.numba.kernels.config import DEFAULT_CONFIG, Access, IntermediateStorage
from impls.backends.numba.linear.arguments import Order
from impls.backends.numba.linear.packing import BlockPacker
from impls.backends.numba.linear.workspace import Workspace
from impls.backends.numba.schedules.outer import OuterEmitter
from impls.backends.numba.schedules.task import Task, TileView
from impls.core.spec import OperandLayout


class Block:
    """Block `index` of the call. `task` has already accumulated `previous_blocks` into its sums."""

    def __init__(
        self, workspace: Workspace, index: Value, previous_blocks: Value, task: Value, worker: Value
    ) -> None:
        self.workspace, self.previous_blocks, self.task = workspace, previous_blocks, task
        self.signature = signature = workspace.signature
        self.parameters, self.arrays = workspace.parameters, workspace.arrays
        launch, start = workspace.launch, workspace.locate_block(worker)
        self.first_row = index * launch.tile_rows
        self.row_count = minimum(launch.tile_rows, launch.row_count - self.first_row)
        self.padded_row_count = divide_ceil(self.row_count, signature.lanes) * signature.lanes
        self.packer = BlockPacker(workspace, start, self.first_row, self.row_count)
        self.losses = start if signature.is_summed else self.arrays.losses + 8 * self.first_row
        self.logits = start + self.parameters.logits_offset

    def _locate_logits(self, w_row: Value) -> Value:
        """Return the address of one class's logits, which `compute_loss` replaces by gradients."""
        class_index = w_row + int(self.signature.has_base_class)
        return self.logits + self.parameters.column_pitch * class_index

    def _plan_x_prefetch(self, first: Value, count: Value, is_backward: bool) -> dict[str, Value]:
        """Return the GEMM arguments that prefetch one chunk of classes' part of the next block."""
        signature, parameters, rows = (
            self.signature,
            self.parameters,
            self.workspace.launch.tile_rows,
        )
        is_column_major, row_stride = (
            signature.x_order is Order.COLUMN_MAJOR,
            parameters.x_row_stride,
        )
        start, size = self.packer.x + rows * row_stride, rows * row_stride
        if signature.is_x_strided or (is_column_major and is_backward):
            return {}
        if is_column_major:
            stride = parameters.x_feature_stride
            return {"prefetch": start, "prefetch_bytes": size, "prefetch_stride": stride}
        is_contiguous = row_stride == parameters.feature_count * signature.x_storage.itemsize
        product_count = 1 if signature.dw_order is None else 2
        bytes_per_class = select(is_contiguous, size, 0) // (parameters.class_count * product_count)
        classes_done = first + parameters.class_count if is_backward else first
        start += bytes_per_class * classes_done
        return {"prefetch": start, "prefetch_bytes": bytes_per_class * count}

    def compute_logits(self, classes: Span) -> None:
        signature, parameters, itemsize = self.signature, self.parameters, self.signature.itemsize
        uses_dot_products = signature.forward_order is Order.ROW_MAJOR
        w, stride, step = self.arrays.w, parameters.w_class_stride, parameters.w_feature_stride
        if uses_dot_products:
            w, stride, step = self.workspace.start, parameters.row_pitch, to_index(itemsize)
        for first, count in iterate_chunks(classes):
            prefetch = self._plan_x_prefetch(first, count, False)
            if signature.is_class_parallel:
                size = select(step == itemsize, count * maximum(0, stride), 0)
                prefetch = {"prefetch": w + first * stride + size, "prefetch_bytes": size}
            column_count = self.row_count if uses_dot_products else self.padded_row_count
            gemm = GemmArguments(
                *(count, column_count, parameters.feature_count),
                *(w + first * stride, stride, step),
                *self.packer.packed[signature.forward_order],
                *(self._locate_logits(first), parameters.column_pitch),
                accumulates=to_index(0),
                bias=self.arrays.bias + first * itemsize if signature.has_bias else to_index(0),
                **prefetch,
            )
            emit_gemm_call(gemm, signature.bits, uses_dot_products)

    def compute_loss(self, rows: Span) -> None:
        """Write the losses of these rows, and overwrite their logits with the gradient."""
        signature, parameters, arrays, (start, stop) = (
            self.signature,
            self.parameters,
            self.arrays,
            rows,
        )
        itemsize = signature.itemsize
        logits = Pointer.from_address(self.logits) + start * itemsize
        class_count = parameters.class_count + int(signature.has_base_class)
        scalars = {
            "scale": Pointer.from_address(arrays.scale).load(True, 64),
            "label_smoothing": reinterpret_bits(parameters.label_smoothing),
            "ignore_index": parameters.ignore_index,
        }
        per_row_addresses = {
            "labels": arrays.labels + 8 * self.first_row,
            "scale": arrays.scale + 8 * self.first_row,
            "losses": self.losses,
        }
        views = {}
        for operand in signature.loss.operands:
            make_view = partial(TileView, storage=operand.storage, is_output=operand.is_output)
            if operand.layout is OperandLayout.PER_ELEMENT:
                views[operand.name] = make_view(
                    logits,
                    access=Access.CONTIGUOUS,
                    row_stride=itemsize,
                    column_stride=parameters.column_pitch,
                )
            elif operand.layout is OperandLayout.PER_CLASS:
                weight = Pointer.from_address(arrays.weight)
                views[operand.name] = make_view(
                    weight, access=Access.BROADCAST, row_stride=0, column_stride=itemsize
                )
            elif operand.layout is OperandLayout.PER_ROW:
                values = Pointer.from_address(per_row_addresses[operand.name]) + 8 * start
                views[operand.name] = make_view(
                    values, access=Access.CONTIGUOUS, row_stride=8, column_stride=None
                )
        task = Task.make_standalone(
            self.workspace.launch, stop - start, class_count, views, scalars
        )
        config = DEFAULT_CONFIG._replace(
            intermediate_storage=IntermediateStorage.OUTPUT,
            prefetches_columns=signature.is_class_parallel,
        )
        with emit_if(start < stop):
            if signature.has_base_class:
                logits.clear((stop - start) * itemsize)
            OuterEmitter(signature.loss.graph, signature.bits, config, task).emit()

    def compute_gradients(self, classes: Span, features: Span) -> None:
        """Accumulate the loss, and `dw` and `dbias` for `classes`. Write `dx` for `features`."""
        signature, workspace = self.signature, self.workspace
        if signature.is_summed:
            with emit_if((classes[0] == 0) & (classes[1] > 0)):
                self._accumulate_rows(self.losses, workspace.locate_total_loss(self.task), 64)
        for first, count in iterate_chunks(classes):
            if signature.dw_order is not None:
                self._accumulate_dw(signature.dw_order, first, count)
            for w_row in emit_loop(first, first + count) if signature.needs_dbias else ():
                dbias = workspace.locate_dbias(self.task) + w_row * signature.itemsize
                self._accumulate_rows(self._locate_logits(w_row), dbias, signature.bits)
        if signature.needs_dx:
            with emit_if(features[0] < features[1]):
                self._compute_dx(*features)
                self.packer.unpack_dx(features)

    def _accumulate_rows(self, terms: Value, total: Value, bits: int) -> None:
        """Add the per-row values at the address `terms` to the scalar at the address `total`."""
        lanes = cpu.get_lane_count(bits)
        sums = Variable(make_float(0, bits, lanes))
        for row, mask in iterate_vectors(0, self.row_count, bits):
            sums.set(
                sums.get()
                + Pointer.from_address(terms + row * (bits // 8)).load(True, bits, lanes, mask)
            )
        is_first = self.previous_blocks == 0
        previous = select(is_first, 0.0, Pointer.from_address(total).load(True, bits))
        Pointer.from_address(total).store(previous + reduce_lanes(Value.__add__, sums.get()))

    def _accumulate_dw(self, order: Order, first: Value, count: Value) -> None:
        signature, parameters, grad_logits = (
            self.signature,
            self.parameters,
            self._locate_logits(first),
        )
        dw_stride = parameters.feature_count * signature.itemsize
        prefetch = self._plan_x_prefetch(first, count, True)
        if signature.is_class_parallel:
            size = count * parameters.column_pitch
            prefetch = {"prefetch": grad_logits + size, "prefetch_bytes": size}
        gemm = GemmArguments(
            *(count, parameters.feature_count, self.row_count),
            *(grad_logits, parameters.column_pitch, to_index(signature.itemsize)),
            *self.packer.packed[order],
            *(self.workspace.locate_dw(self.task) + first * dw_stride, dw_stride),
            accumulates=self.previous_blocks,
            **prefetch,
        )
        emit_gemm_call(gemm, signature.bits, order is Order.COLUMN_MAJOR)

    def _compute_dx(self, start: Value, stop: Value) -> None:
        parameters, dx, bits = self.parameters, self.packer.dx, self.signature.bits
        w = self.arrays.w + start * parameters.w_feature_stride
        gemm = GemmArguments(
            *(stop - start, self.padded_row_count, parameters.class_count),
            *(w, parameters.w_feature_stride, parameters.w_class_stride),
            *(self._locate_logits(to_index(0)), parameters.column_pitch),
            *(dx.start + start * dx.stride, dx.stride),
            accumulates=to_index(0),
        )
        emit_transposed_product(gemm, StorageType.from_float_bits(bits), bits)
