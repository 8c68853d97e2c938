"""A SIMD vector type for numba kernels, which then process LANE_COUNT points per instruction.

`Lanes` holds one float32 per point, and a `Vector` three. Both support `+ - * /`, `<`, `abs`, `min`, `max`
and `math.sqrt`, and scalars broadcast. LLVM maps them to the CPU's registers, whatever their width.
A lane buffer is a C-contiguous (C, LANE_COUNT) float32 array. No function here checks bounds.
"""

# mypy: allow-untyped-calls

import math
import operator
from collections import namedtuple
from collections.abc import Callable
from functools import partial
from itertools import batched, product
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils, types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from pointup.cloud import Array

LANE_COUNT = 16
QUAD_SIZE = 4  # columns that one transposition moves: the floats of a 128-bit register

type Lanes = Any
if TYPE_CHECKING:
    Vector = Any  # its operators exist only in kernels
else:
    Vector = namedtuple("Vector", ["x", "y", "z"])

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)
_IR_LANES, _IR_QUAD = ir.VectorType(_FLOAT, LANE_COUNT), ir.VectorType(_FLOAT, QUAD_SIZE)
_FLAGS = ("contract",)  # permits fused multiply-add, and no other change in rounding
_intrinsic: Callable[[Any], Callable[..., Any]] = intrinsic  # callers omit the typing context
count_trailing_zeros: Callable[..., int] = trailing_zeros


def subroutine[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` into the kernels that call it. It cannot allocate, so it counts no references."""
    return register_jitable(_nrt=False, fastmath=False, error_model="numpy")(function)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


_LANES = _LanesType()
_VECTOR = types.NamedUniTuple(_LANES, 3, Vector)
register_model(_LanesType)(lambda manager, lanes: models.PrimitiveModel(manager, lanes, _IR_LANES))


def _emit_shuffle(builder: Any, a: Any, b: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT32, len(indices)), indices))


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == _LANES:
        return value
    value = context.cast(builder, value, value_type, types.float32)
    lanes = builder.insert_element(_IR_LANES(ir.Undefined), value, _INT32(0))
    return _emit_shuffle(builder, lanes, lanes, [0] * LANE_COUNT)


def _emit_call(name: str, builder: Any, a: Any) -> Any:
    function_type = ir.FunctionType(_IR_LANES, [_IR_LANES])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.v{LANE_COUNT}f32")
    return builder.call(function, [a])


def _emit_min(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", b, a), b, a)


def _emit_power_of_two(builder: Any, exponents: Any) -> Any:
    integers = ir.VectorType(_INT32, LANE_COUNT)
    biased = builder.add(builder.fptosi(exponents, integers), integers([127] * LANE_COUNT))
    return builder.bitcast(builder.shl(biased, integers([23] * LANE_COUNT)), _IR_LANES)


def _define_operation(function: Any, operand_count: int, emit: Callable[..., Any]) -> None:
    """Make `function` elementwise in kernels, wherever one of its operands is `Lanes` or a `Vector`."""

    def infer_type(*operands: Any) -> Any:
        if all(operand in (_LANES, _VECTOR) or isinstance(operand, types.Number) for operand in operands):
            return next((result for result in (_VECTOR, _LANES) if result in operands), None)
        return None

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        components = [
            cgutils.unpack_tuple(builder, value)
            if value_type == _VECTOR
            else 3 * [_emit_broadcast(context, builder, value, value_type)]
            for value, value_type in zip(operands, signature.args, strict=True)
        ]
        results = (emit(builder, *values) for values in zip(*components, strict=True))
        is_vector = signature.return_type == _VECTOR
        return context.make_tuple(builder, _VECTOR, list(results)) if is_vector else next(results)

    typer = (lambda a: infer_type(a)) if operand_count == 1 else (lambda a, b: infer_type(a, b))
    type_callable(function)(lambda context: typer)
    for operand_types in product((_LanesType, _VECTOR, types.Number), repeat=operand_count):
        if set(operand_types) != {types.Number}:
            lower_builtin(function, *operand_types)(lower)


for _function, _in_place, _instruction in [
    (operator.add, operator.iadd, ir.IRBuilder.fadd),
    (operator.sub, operator.isub, ir.IRBuilder.fsub),
    (operator.mul, operator.imul, ir.IRBuilder.fmul),
    (operator.truediv, operator.itruediv, ir.IRBuilder.fdiv),
]:
    _define_operation(_function, 2, partial(_instruction, flags=_FLAGS))
    _define_operation(_in_place, 2, partial(_instruction, flags=_FLAGS))
_define_operation(operator.neg, 1, ir.IRBuilder.fneg)
_define_operation(abs, 1, partial(_emit_call, "fabs"))
_define_operation(math.sqrt, 1, partial(_emit_call, "sqrt"))
_define_operation(math.floor, 1, partial(_emit_call, "floor"))
# As in Python, a NaN in the first operand propagates.
_define_operation(min, 2, _emit_min)
_define_operation(max, 2, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a))
_define_operation(  # a comparison gives 1 or 0
    operator.lt, 2, lambda builder, a, b: builder.uitofp(builder.fcmp_ordered("<", a, b), _IR_LANES)
)


@_intrinsic
def broadcast(typing_context: Any, value: Any) -> Any:
    """Return `Lanes` that all hold the scalar `value`."""
    return _LANES(value), lambda context, builder, _, arguments: _emit_broadcast(
        context, builder, arguments[0], value
    )


@_intrinsic
def _compute_power_of_two(typing_context: Any, exponents: Any) -> Any:
    return _LANES(_LANES), lambda context, builder, _, arguments: _emit_power_of_two(builder, arguments[0])


@_intrinsic
def get_bits_below(typing_context: Any, values: Any, threshold: Any) -> Any:
    """Return an integer with a bit for each lane, set where `values` is below `threshold`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = builder.fcmp_ordered(
            "<", arguments[0], _emit_broadcast(context, builder, arguments[1], threshold)
        )
        return builder.zext(builder.bitcast(mask, ir.IntType(LANE_COUNT)), ir.IntType(64))

    return types.int64(_LANES, threshold), emit


@_intrinsic
def find_min_lane(typing_context: Any, values: Any) -> Any:
    """Return the first lane that holds the minimum of `values`, or any lane if one is NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        minimum, bit_type = arguments[0], ir.IntType(LANE_COUNT)
        for shift in reversed(range(LANE_COUNT.bit_length() - 1)):
            others = _emit_shuffle(builder, minimum, minimum, [i ^ 1 << shift for i in range(LANE_COUNT)])
            minimum = _emit_min(builder, minimum, others)
        bits = builder.bitcast(builder.fcmp_ordered("==", arguments[0], minimum), bit_type)
        lane = builder.cttz(builder.or_(bits, bit_type(1 << LANE_COUNT - 1)), ir.IntType(1)(1))
        return builder.zext(lane, ir.IntType(64))

    return types.uint64(_LANES), emit


@subroutine
def compute_exp(x: Lanes) -> Lanes:
    """Return e to the power `x`, which is clamped to [-60, 60] so that products stay normal floats."""
    x = min(max(x, -60), 60)
    exponents = math.floor(x * math.log2(math.e) + 0.5)
    r = x - exponents * math.log(2)
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * _compute_power_of_two(exponents)


def _is_matrix(array: Any) -> bool:
    return isinstance(array, types.Array) and (array.dtype, array.ndim, array.layout) == (
        types.float32,
        2,
        "C",
    )


def _emit_lanes_pointer(context: Any, builder: Any, buffer_type: Any, buffer: Any, row: Any) -> Any:
    data = context.make_array(buffer_type)(context, builder, buffer).data
    return builder.gep(builder.bitcast(data, _IR_LANES.as_pointer()), [row])


def _emit_stores(builder: Any, pointer: Any, rows: list[Any]) -> None:
    for index, lanes in enumerate(rows):
        builder.store(lanes, builder.gep(pointer, [_INT32(index)]), align=4)


@_intrinsic
def load(typing_context: Any, buffer: Any, row: Any) -> Any:
    """Return a `row` of a lane `buffer` as `Lanes`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_lanes_pointer(context, builder, buffer, *arguments), align=4)

    return (_LANES(buffer, types.intp), emit) if _is_matrix(buffer) else None


@_intrinsic
def store(typing_context: Any, buffer: Any, row: Any, values: Any) -> Any:
    """Write `Lanes`, or a tuple of them, to a lane `buffer` from `row` on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _emit_lanes_pointer(context, builder, buffer, *arguments[:2])
        rows = [arguments[2]] if values == _LANES else cgutils.unpack_tuple(builder, arguments[2])
        _emit_stores(builder, pointer, rows)

    return (types.none(buffer, types.intp, values), emit) if _is_matrix(buffer) else None


@subroutine
def load_vector(buffer: Array, row: int) -> Vector:
    return Vector(load(buffer, row), load(buffer, row + 1), load(buffer, row + 2))


@subroutine
def dot(a: Vector, b: Vector) -> Lanes:
    return a.x * b.x + a.y * b.y + a.z * b.z


def _emit_row_pointers(builder: Any, table: Any, indices: Any, width: Any) -> list[Any]:
    """Return the address of the row `table[indices[lane]]` for each lane."""
    rows = [builder.load(builder.gep(indices.data, [_INT32(lane)])) for lane in range(LANE_COUNT)]
    return [builder.gep(table.data, [builder.mul(builder.sext(row, width.type), width)]) for row in rows]


def _emit_transposition(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose the 4 x 4 matrix that each 128-bit segment of four vectors forms."""

    def interleave(a: Any, b: Any, half: int) -> Any:
        starts = range(2 * half, LANE_COUNT, QUAD_SIZE)
        return _emit_shuffle(
            builder, a, b, [s + i + j for s in starts for i in (0, 1) for j in (0, LANE_COUNT)]
        )

    for _ in range(2):
        rows = [interleave(rows[i], rows[i + 2], half) for i in (0, 1) for half in (0, 1)]
    return rows


def _emit_quad_gather(builder: Any, pointers: list[Any]) -> list[Any]:
    """Load four floats at each of LANE_COUNT `pointers`, and return them as four `Lanes`."""
    quads = [builder.load(builder.bitcast(pointer, _IR_QUAD.as_pointer()), align=4) for pointer in pointers]
    rows = []
    for first in range(QUAD_SIZE):
        parts = quads[first::QUAD_SIZE]
        while len(parts) > 1:  # concatenate pairs
            order = list(range(2 * parts[0].type.count))
            parts = [_emit_shuffle(builder, a, b, order) for a, b in batched(parts, 2)]
        rows += parts
    return _emit_transposition(builder, rows)


def _emit_quad_scatter(builder: Any, pointers: list[Any], columns: list[Any]) -> None:
    rows = _emit_transposition(builder, columns)
    for lane, pointer in enumerate(pointers):
        row, start = rows[lane % QUAD_SIZE], lane - lane % QUAD_SIZE
        quad = _emit_shuffle(builder, row, row, list(range(start, start + QUAD_SIZE)))
        builder.store(quad, builder.bitcast(pointer, _IR_QUAD.as_pointer()), align=4)


def _define_quad_copy(is_gather: bool) -> Callable[..., None]:
    """Define the part of `gather_rows` or `scatter_rows` that copies whole groups of four columns."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        table, indices = (
            context.make_array(signature.args[i])(context, builder, arguments[i]) for i in (0, 1)
        )
        width = builder.extract_value(table.shape, 1)
        row_pointers = _emit_row_pointers(builder, table, indices, width)
        with cgutils.for_range(builder, builder.udiv(width, width.type(QUAD_SIZE))) as loop:
            column = builder.mul(loop.index, width.type(QUAD_SIZE))
            pointers = [builder.gep(pointer, [column]) for pointer in row_pointers]
            first = _emit_lanes_pointer(context, builder, signature.args[2], arguments[2], column)
            if is_gather:
                _emit_stores(builder, first, _emit_quad_gather(builder, pointers))
            else:
                columns = [builder.load(builder.gep(first, [_INT32(i)]), align=4) for i in range(QUAD_SIZE)]
                _emit_quad_scatter(builder, pointers, columns)

    @_intrinsic
    def copy_quads(typing_context: Any, table: Any, indices: Any, buffer: Any) -> Any:
        is_valid = _is_matrix(table) and _is_matrix(buffer) and indices.layout == "C"
        return (types.none(table, indices, buffer), emit) if is_valid else None

    return copy_quads


_gather_quads, _scatter_quads = _define_quad_copy(is_gather=True), _define_quad_copy(is_gather=False)


@subroutine
def gather_rows(table: Array, indices: Array, buffer: Array) -> None:
    """Copy the rows of an (N, C) `table` at (LANE_COUNT,) `indices` to the first C rows of `buffer`."""
    _gather_quads(table, indices, buffer)
    for column in range(table.shape[1] - table.shape[1] % QUAD_SIZE, table.shape[1]):
        for lane in range(LANE_COUNT):
            buffer[column, lane] = table[np.uint32(indices[lane]), column]


@subroutine
def scatter_rows(buffer: Array, indices: Array, table: Array) -> None:
    """Invert `gather_rows`."""
    _scatter_quads(table, indices, buffer)
    for column in range(table.shape[1] - table.shape[1] % QUAD_SIZE, table.shape[1]):
        for lane in range(LANE_COUNT):
            table[np.uint32(indices[lane]), column] = buffer[column, lane]


@subroutine
def fill_lane_indices(start: int, count: int, indices: Array) -> None:
    """Set (LANE_COUNT,) `indices` to count from `start`. Lanes past `count` rows repeat the last row."""
    for lane in range(LANE_COUNT):
        indices[lane] = min(start + lane, count - 1)


@register_jitable
def allocate_buffer(row_count: int) -> Array:
    """Return a lane buffer of zeros."""
    return np.zeros((row_count, LANE_COUNT), np.float32)
