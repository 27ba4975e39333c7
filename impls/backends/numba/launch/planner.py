"""Emits the planner: machine code that chooses the schedule, tiling and thread count for a call.

Any choice that affects the bits of a result depends only on the arrays and the CPU, never on the
number of threads or on earlier calls.
"""

from llvmlite import ir

from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_call,
    emit_function,
    emit_if,
    emit_loop,
    emit_return,
    emit_return_if,
    emit_reverse_loop,
)
from impls.backends.numba.codegen.cpu import CACHE_LINE, VECTOR_BYTES
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.values import (
    Value,
    cast_width,
    divide_ceil,
    extract_lane,
    get_builder,
    has_true_lane,
    make_iota,
    maximum,
    minimum,
    pack_mask,
    select,
    sum_pairwise,
    to_index,
)
from impls.backends.numba.kernels.arguments import (
    Dimension,
    DimensionArray,
    KernelArguments,
    LaunchConfig,
    select_dimension,
)
from impls.backends.numba.kernels.config import (
    MAX_INNER_TILE_ROWS,
    MAX_OUTER_TILE_BYTES,
    MAX_SHORT_ROW_LENGTH,
    MAX_TRANSPOSED_TILE_ROWS,
    SELECTION_BUFFER_COUNT,
    IntermediateStorage,
    KernelConfig,
    Schedule,
    encode_config,
    should_store_nontemporal,
)
from impls.backends.numba.kernels.signature import MAX_ARRAYS
from impls.backends.numba.launch.records import KernelEntry, PlannerInput

MIN_UNROLLED_ROWS = 128
UNROLLED_ROWS_PER_SQUARED_LENGTH = 20
"""An unrolled kernel for rows of length n repays its compilation only for this many times n^2
rows: the longer the rows, the more it costs and the less it gains."""
MAX_UNROLLED_OUTER_LENGTH = 8
"""With more columns than the cache has ways, power-of-two strides would thrash it."""
ELEMENTS_PER_WORKER = 2**14
MIN_SPLIT_ELEMENTS = 2**16
MAX_SPLIT_LENGTH = 2**22
"""Keeps float32 counts exact."""
TARGET_TASK_COUNT = 32
MIN_TILE_ROWS = 5
"""With fewer, a tile's overhead exceeds the gain from overlapping its rows' reductions."""
MIN_SINGLE_ROW_BYTES = 256 if VECTOR_BYTES == 64 else 384
"""From this size, a memory-bound kernel is faster if reads and writes alternate row by row."""
MAX_SCRATCH_BYTES = 2**21
SELECTION_PADDING_BYTES = 8 * CACHE_LINE
"""A selection kernel stores full vectors past the end of a buffer's contents."""

NOT_COMPILED, NEEDS_COPY = 0, 1
"""What `plan` may return instead of a `KernelEntry`. `NEEDS_COPY` means that the reduction axes do
not merge into one stride."""
_UNBOUNDED = 2**62


def load_itemsizes(planner_input: Pointer) -> Value:
    """Return the vector of item sizes that follows a `PlannerInput`."""
    return (planner_input + 8 * len(PlannerInput._fields)).load(False, 64, MAX_ARRAYS)


def emit_planner(module: ir.Module) -> Value:
    """Emit `plan(planner_input, arguments)`, which completes `arguments` and finds the kernel."""
    with emit_function(module, 2, "plan") as (plan, (input_address, arguments_address)):
        planner_input = Pointer.from_address(input_address)
        arguments = KernelArguments.from_address(arguments_address)
        itemsizes = load_itemsizes(planner_input)
        planner = _Planner(planner_input.load_record(PlannerInput), itemsizes, arguments)
        launch = planner.compute_launch_config()
        arguments.start.store_words(launch)
        emit_return(find_kernel(planner_input.load_record(PlannerInput).kernels, launch.config_key))
    return plan


def find_kernel(first_entry: Value, key: Value) -> Value:
    """Return the address of the `KernelEntry` with `key`, or `NOT_COMPILED`."""
    with emit_function(get_builder().module, 2, inline=True) as (search, (head, target_key)):
        address = Variable(head)
        for _ in emit_loop(0, _UNBOUNDED):
            emit_return_if(address.get() == 0, NOT_COMPILED)
            entry = load_record_at(address.get(), KernelEntry)
            emit_return_if(entry.key == target_key, address.get())
            address.set(entry.next)
    return emit_call(search, first_entry, key)


class _Planner:
    def __init__(
        self, inputs: PlannerInput[Value], itemsizes: Value, arguments: KernelArguments
    ) -> None:
        self.inputs, self.itemsizes, self.arguments = inputs, itemsizes, arguments
        self.is_selection = inputs.is_selection == 1
        self.lanes = VECTOR_BYTES // inputs.working_itemsize
        self.is_per_element = has_bit(inputs.per_element_arrays, make_iota(MAX_ARRAYS, 64))

        dimensions = arguments.dimensions
        emit_return_if(self._coalesce_axes(inputs.reduction_axes, dimensions) > 1, NEEDS_COPY)
        batch_count = self._coalesce_axes(~inputs.reduction_axes, dimensions.slice_from(1))
        self.dimension_count = 1 + batch_count
        self.row = dimensions[0]
        self.schedule = self._choose_schedule()
        self.inner_batch = dimensions[1]
        self.is_unrolled = self.schedule >= Schedule.UNROLLED_INNER
        self.is_inner = self.schedule == Schedule.INNER
        self.is_outer = self.schedule == Schedule.OUTER

    def _coalesce_axes(self, axis_mask: Value, result: DimensionArray) -> Value:
        """Sort the axes in `axis_mask` by stride into `result`, and merge those that are adjacent.

        Returns the number of dimensions, which is at least 1.
        """
        axes = self.arguments.axes
        result[0], count = Dimension.make_unit(), Variable(to_index(0))
        for axis in emit_reverse_loop(0, self.inputs.ndim):  # on a tie, the later axis goes first
            # Several draws may lie along a row of one element.
            is_needed = self.is_selection & has_bit(self.inputs.reduction_axes, axis)
            with emit_if(has_bit(axis_mask, axis) & ((axes[axis].size > 1) | is_needed)):
                dimension, insertion_index = axes[axis], Variable(count.get())
                for index in emit_reverse_loop(0, count.get()):
                    with emit_if(_get_sort_key(dimension) < _get_sort_key(result[index])):
                        result[index + 1] = result[index]
                        insertion_index.set(index)
                result[insertion_index.get()] = dimension
                count.set(count.get() + 1)
        last = Variable(to_index(0))
        for index in emit_loop(1, count.get()):
            inner, outer = result[last.get()], result[index]
            has_gap = has_true_lane(outer.strides != inner.strides * inner.size)
            last.set(last.get() + _to_word(has_gap))
            merged = Dimension(inner.size * outer.size, inner.strides)
            dimension = select_dimension(has_gap, outer, merged)
            result[last.get()] = dimension
        return last.get() + 1

    def _choose_schedule(self) -> Value:
        row, dimensions = self.row, self.arguments.dimensions
        is_batch_innermost = _get_sort_key(dimensions[1]) < _get_sort_key(row)
        is_outer = is_batch_innermost & (row.size > 1) & ~self.is_selection
        with emit_if(~is_outer & (dimensions[1].size < self.lanes)):
            for i in emit_loop(2, self.dimension_count):  # the longest becomes the inner batch axis
                with emit_if(dimensions[i].size > dimensions[1].size):
                    dimensions[1], dimensions[i] = dimensions[i], dimensions[1]
        batch = dimensions[1]
        is_short = (row.size <= MAX_SHORT_ROW_LENGTH) & (batch.size >= self.lanes)
        # Rows are packed if, in every array, they are adjacent or broadcast.
        is_contiguous = ~self.is_per_element | (row.strides == self.itemsizes) | (row.size == 1)
        row_bytes = select(self.is_per_element, self.itemsizes * row.size, self.itemsizes)
        is_adjacent = batch.strides == row_bytes
        is_packed = ~has_true_lane(~(is_contiguous & is_adjacent) & (batch.strides != 0))
        min_rows = UNROLLED_ROWS_PER_SQUARED_LENGTH * row.size * row.size
        min_rows = select(self.is_selection, _UNBOUNDED, maximum(MIN_UNROLLED_ROWS, min_rows))
        unrolls_inner = is_packed & (batch.size >= min_rows)
        if_short = select(unrolls_inner, to_index(Schedule.UNROLLED_INNER), Schedule.TRANSPOSED)
        unrolls_outer = (row.size <= MAX_UNROLLED_OUTER_LENGTH) & (batch.size >= min_rows)
        if_outer = select(unrolls_outer, to_index(Schedule.UNROLLED_OUTER), Schedule.OUTER)
        return select(is_outer, if_outer, select(is_short, if_short, Schedule.INNER))

    def compute_launch_config(self) -> LaunchConfig[Value]:
        inputs, row, batch = self.inputs, self.row, self.inner_batch
        outer_size = Variable(to_index(1))
        for index in emit_loop(2, self.dimension_count):
            outer_size.set(outer_size.get() * self.arguments.dimensions[index].size)
        row_count = outer_size.get() * batch.size
        element_count = row_count * row.size

        tile_rows = self._choose_tile_rows()
        inner_tile_count = divide_ceil(batch.size, tile_rows)
        tile_count = inner_tile_count * outer_size.get()
        split_length = self._choose_split_length(tile_rows, tile_count)
        split_count = divide_ceil(row.size, split_length)
        task_count, is_split = tile_count * split_count, split_count > 1

        is_nontemporal = self._should_store_nontemporal(tile_rows, element_count)
        scratch_bytes = self._compute_scratch_bytes(tile_rows)
        storage = self._choose_storage(element_count, scratch_bytes, is_split, is_nontemporal)
        result_bytes = inputs.result_count * _round_up(
            tile_rows * inputs.working_itemsize, CACHE_LINE
        )
        contiguous_arrays, broadcast_arrays = self._classify_accesses()
        config = KernelConfig(
            self.schedule,
            _to_word(is_split),
            overlaps_tail=_to_word(
                self.is_inner & ~is_split & (row.size >= self.lanes) & ~self.is_selection
            ),
            uses_nontemporal_stores=_to_word(is_nontemporal),
            has_single_row_tiles=_to_word(self.is_inner & (tile_rows == 1)),
            prefetches_columns=_to_word(self.is_outer & (row.size > 32)),
            intermediate_storage=storage,
            row_length=select(self.is_unrolled, row.size, 0),
            contiguous_arrays=contiguous_arrays,
            broadcast_arrays=broadcast_arrays,
        )
        return LaunchConfig(
            encode_config(config),
            element_count,
            row_count,
            task_count,
            choose_worker_count(element_count, minimum(task_count, inputs.max_threads)),
            self.dimension_count,
            tile_rows,
            inner_tile_count,
            split_count,
            split_length,
            workspace_stride=select(
                is_split,
                result_bytes,
                select(storage == IntermediateStorage.SCRATCH, scratch_bytes, 0),
            ),
        )

    def _choose_tile_rows(self) -> Value:
        inputs, batch, itemsize = self.inputs, self.inner_batch, self.inputs.working_itemsize
        row_bytes = self.row.size * itemsize
        max_rows = Variable(to_index(MAX_TRANSPOSED_TILE_ROWS))
        with emit_if(self.is_unrolled):
            max_rows.set(_round_up(2**15 // row_bytes, 64))
        with emit_if(self.is_outer):
            cached_rows = inputs.l2_bytes // 4 // row_bytes & -64
            # A narrow tile wastes memory bandwidth, but long rows need one to stay in cache.
            min_bytes = select(self.row.size * 256 > inputs.l2_bytes, to_index(256), 512)
            min_bytes = select(batch.size * itemsize <= 1024, 1024, min_bytes)
            lower, upper = (size // itemsize for size in (min_bytes, MAX_OUTER_TILE_BYTES))
            max_rows.set(minimum(upper, maximum(lower, cached_rows)))
        with emit_if(self.is_inner):
            cached_rows = inputs.l1_bytes // 3 // row_bytes
            prefers_single = (inputs.is_memory_bound == 1) & (row_bytes >= MIN_SINGLE_ROW_BYTES)
            is_single = prefers_single | (cached_rows < MIN_TILE_ROWS) | self.is_selection
            upper = to_index(MAX_INNER_TILE_ROWS) >> inputs.is_memory_bound
            max_rows.set(select(is_single, 1, minimum(upper, cached_rows)))
        tile_rows = Variable(batch.size)
        with emit_if(batch.size > max_rows.get()):
            balanced = divide_ceil(batch.size, divide_ceil(batch.size, max_rows.get()))
            tile_rows.set(select(self.is_inner, balanced, _round_up(balanced, 64)))
        return tile_rows.get()

    def _choose_split_length(self, tile_rows: Value, tile_count: Value) -> Value:
        """Rows are split if there are too few tiles to keep the threads busy."""
        length = Variable(self.row.size)
        max_splits = self.row.size * tile_rows // MIN_SPLIT_ELEMENTS
        with emit_if((self.is_inner | self.is_outer) & (max_splits > 1) & ~self.is_selection):
            has_few_tiles = tile_count < TARGET_TASK_COUNT // 4
            splits = select(has_few_tiles, divide_ceil(to_index(TARGET_TASK_COUNT), tile_count), 1)
            balanced = _round_up(divide_ceil(self.row.size, minimum(splits, max_splits)), 64)
            length.set(minimum(MAX_SPLIT_LENGTH, balanced))
        return length.get()

    def _should_store_nontemporal(self, tile_rows: Value, element_count: Value) -> Value:
        """A non-temporal store avoids reading a cache line of the output before overwriting it."""
        inputs, output, result = self.inputs, self.inputs.output_index, Variable(to_index(0))
        min_bytes = inputs.l3_bytes * 3 // 4
        is_supported = (output >= 0) & (self.is_inner | self.is_outer)
        with emit_if(is_supported & (element_count * 8 * MAX_ARRAYS >= min_bytes)):
            array_bytes = Variable(self.itemsizes)
            for index in emit_loop(0, self.dimension_count):
                size, strides = self.arguments.dimensions[index]
                array_bytes.set(select(strides == 0, array_bytes.get(), array_bytes.get() * size))
            footprint = sum_pairwise(
                [extract_lane(array_bytes.get(), i) for i in range(MAX_ARRAYS)]
            )
            addresses = self.arguments.load_array_addresses()
            address, itemsize = (
                extract_lane(addresses, output),
                extract_lane(self.itemsizes, output),
            )
            is_input = (make_iota(MAX_ARRAYS, 64) != output) & self.is_per_element
            is_in_place = has_true_lane(is_input & (addresses == address))
            within_run = select_dimension(self.is_inner, self.row, self.inner_batch)
            between_runs = select_dimension(self.is_inner, self.inner_batch, self.row)
            run_bytes = select(self.is_inner, self.row.size, tile_rows) * itemsize
            # The kernel repeats this test for each run.
            alignment = address | extract_lane(between_runs.strides, output)
            is_suitable = should_store_nontemporal(run_bytes, alignment)
            is_contiguous = extract_lane(within_run.strides, output) == itemsize
            result.set(
                _to_word((footprint >= min_bytes) & ~is_in_place & is_contiguous & is_suitable)
            )
        return result.get() == 1

    def _compute_scratch_bytes(self, tile_rows: Value) -> Value:
        """Return the size of a copy of a tile, or 0 for short rows, which use the stack."""
        run_count = select(self.is_inner, tile_rows, self.row.size)
        run_bytes = select(self.is_inner, self.row.size, tile_rows) * self.inputs.working_itemsize
        run_count = select(self.is_selection, SELECTION_BUFFER_COUNT, run_count)
        run_bytes = select(self.is_selection, run_bytes + SELECTION_PADDING_BYTES, run_bytes)
        return select(
            self.is_inner | self.is_outer, run_count * _round_up(run_bytes, CACHE_LINE), 0
        )

    def _choose_storage(
        self, element_count: Value, scratch_bytes: Value, is_split: Value, is_nontemporal: Value
    ) -> Value:
        """Store the intermediate only where it will still be in cache when it is read."""
        inputs, best = self.inputs, self.inputs.intermediate_storage
        fits_in_l3 = self.is_inner & (
            element_count * inputs.working_itemsize <= inputs.l3_bytes // 4
        )
        is_output_cached = ~is_nontemporal & (~is_split | fits_in_l3)
        has_intermediate = best != IntermediateStorage.NONE
        uses_scratch = has_intermediate & ~is_split & (scratch_bytes <= MAX_SCRATCH_BYTES)
        uses_scratch = select(self.is_selection, self.is_inner, uses_scratch)
        fallback = select(
            uses_scratch, to_index(IntermediateStorage.SCRATCH), IntermediateStorage.NONE
        )
        return select((best == IntermediateStorage.OUTPUT) & is_output_cached, best, fallback)

    def _classify_accesses(self) -> tuple[Value, Value]:
        """Return the bit masks of the arrays with contiguous and with broadcast `Access`."""
        row, batch = self.row, self.inner_batch
        is_along_row = self.is_per_element & self.is_inner
        strides = select(is_along_row, row.strides, batch.strides)
        has_one_lane = select(is_along_row, row.size, batch.size) == 1
        transposes = (self.schedule == Schedule.TRANSPOSED) | (
            self.schedule == Schedule.UNROLLED_INNER
        )
        is_transposed = self.is_per_element & transposes & (strides != 0)
        is_contiguous = (
            has_one_lane | (strides == self.itemsizes) | is_transposed | (self.itemsizes == 0)
        )
        contiguous_mask = _to_word(pack_mask(is_contiguous))
        return contiguous_mask, _to_word(pack_mask(~is_contiguous & (strides == 0)))


def choose_worker_count(element_count: Value, limit: Value) -> Value:
    return maximum(1, minimum(limit, element_count // ELEMENTS_PER_WORKER))


def has_bit(bits: Value, index: Value) -> Value:
    return bits >> index & 1 == 1


def _get_sort_key(dimension: Dimension) -> Value:
    """Return the absolute stride of the logits. A broadcast dimension sorts last."""
    stride = extract_lane(dimension.strides, 0)
    return select(stride == 0, _UNBOUNDED, maximum(stride, 0 - stride))


def _to_word(bits: Value) -> Value:
    return cast_width(bits, 64, False)


def _round_up(number: Value, power_of_two: int) -> Value:
    return (number + (power_of_two - 1)) & -power_of_two
