"""SIMD vectors of 64 numbers for Numba kernels, and the row products built from them.

Numba's loop vectoriser keeps no sum in registers across an outer loop and cannot turn a comparison
into a bit mask. These few operations can. They are plain LLVM vector code, which LLVM splits into
whatever registers the processor has. Offsets count elements from the start of a C-ordered array,
nothing is bounds-checked, and every row is padded with zeros to a multiple of `LANES`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, overload, register_jitable, register_model

from advgeom.core.kernels import intrinsic, kernel, llvm_function, lowest_bit
from advgeom.core.private_numba import compiles_for

LANES = 64  # numbers in a vector, so that a comparison of all of them fills one 64-bit word
SHORT = 8  # numbers in a short vector, which copies part of one row of an image
# The atoms that `correlate` takes at once, so that six rows fit into the registers. AVX-512 has more.
PANEL = LANES if compiles_for("avx512f") else 16
inlined: Any = register_jitable(forceinline=True, error_model="numpy")  # a subroutine that costs no call
_WORD = ir.IntType(LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)


class _Vector(types.Type):
    """Numba's type for a vector."""

    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    """Tells Numba how LLVM represents a vector."""

    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(
            manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.lanes)
        )


def _address(context: Any, builder: Any, signature: Any, values: Any, kind: _Vector) -> Any:
    """Return a pointer to the vector at `array[offset]`, for an intrinsic that takes those first."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    vector = context.get_value_type(kind)
    return builder.bitcast(builder.gep(array.data, [values[1]]), vector.as_pointer())


def _operands(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    """Return two vectors. If the second operand is a number, it is repeated in every lane."""
    (left, right), (kind, other) = values, signature.args
    if other != kind:
        number = context.cast(builder, right, other, kind.dtype)
        first = builder.insert_element(left, number, ir.IntType(32)(0))
        right = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), kind.lanes)(None))
    return left, right


def _loading(lanes: int) -> Any:
    """Make a function that reads the vector of this many numbers that starts at `array[offset]`."""

    @intrinsic
    def read(typing: Any, array: Any, offset: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(_address(context, builder, signature, values, signature.return_type), align=4)

        return _Vector(array.dtype, lanes)(array, types.intp), emit

    return read


def _zeroing(lanes: int) -> Any:
    """Make a function that returns this many zeros, with the element type of the array `like`."""

    @intrinsic
    def make(typing: Any, like: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return context.get_value_type(signature.return_type)(None)

        return _Vector(like.dtype, lanes)(like), emit

    return make


load, load_panel, load_short = _loading(LANES), _loading(PANEL), _loading(SHORT)
zeros, panel_of_zeros = _zeroing(LANES), _zeroing(PANEL)


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write a vector of any length from `offset` on."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, signature, values, vector), align=4)

    return types.void(array, types.intp, vector), emit


@intrinsic
def clamped(typing: Any, vector: Any, least: Any, most: Any) -> Any:
    """Return each lane, or the nearer of two numbers if it lies outside them."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for inside, kind, value in zip("><", signature.args[1:], values[1:], strict=True):
            _, limit = _operands(context, builder, vector(vector, kind), (result, value))
            result = builder.select(builder.fcmp_ordered(inside, result, limit), result, limit)
        return result

    return vector(vector, least, most), emit


@intrinsic
def above(typing: Any, vector: Any, level: Any) -> Any:
    """Return a word with one bit for each lane that is above `level`."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.bitcast(builder.fcmp_ordered(">", *_operands(context, builder, *call)), _WORD)

    return types.int64(vector, level), emit


@intrinsic
def excitation(typing: Any, vector: Any, signed: Any) -> Any:
    """Return the absolute values if `signed`, and otherwise the values themselves."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        integer = ir.IntType(vector.dtype.bitwidth)
        kind = ir.VectorType(integer, LANES)
        unsigned = (1 << integer.width - 1) - 1
        mask = builder.select(values[1], kind([integer(unsigned)] * LANES), kind([integer(-1)] * LANES))
        return builder.bitcast(builder.and_(builder.bitcast(values[0], kind), mask), values[0].type)

    return vector(vector, types.boolean), emit


@intrinsic
def masked(typing: Any, bits: Any, vector: Any) -> Any:
    """Return the lanes whose bit is set, and zero in the others."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.bitcast(values[0], _FLAGS), values[1], values[1].type(None))

    return vector(types.int64, vector), emit


@intrinsic
def total(typing: Any, vector: Any) -> Any:
    """Add up all lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = values[0].type.element
        kind = ir.FunctionType(number, [number, values[0].type])
        name = f"llvm.vector.reduce.fadd.v{LANES}f{vector.dtype.bitwidth}"
        add = llvm_function(builder, kind, name)
        return builder.call(add, [number(0), values[0]], fastmath=["reassoc"])

    return vector.dtype(vector), emit


def _arithmetic(function: Callable[..., Any], instruction: str) -> None:
    """Make one of Python's operators work on vectors, by an LLVM instruction."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, *call: Any) -> Any:
            return getattr(builder, instruction)(*_operands(context, builder, *call), flags=["contract"])

        return left(left, right), emit

    @overload(function)
    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda left, right: apply(left, right)) if isinstance(left, _Vector) else None


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")


@kernel
def padded(n: int) -> int:
    """Round a length up to a whole number of vectors."""
    return -(-n // LANES) * LANES


@kernel
def aligned_empty(size: int, like: np.ndarray) -> np.ndarray:
    """Return uninitialised memory that starts on a cache line, since a load across two costs double."""
    memory = np.empty(size + 16, like.dtype)
    first = -np.int64(memory.ctypes.data) % 64 // memory.itemsize
    return memory[first : first + size]


@kernel
def subtract_rows(
    out: np.ndarray, width: int, matrix: np.ndarray, offsets: np.ndarray, weights: np.ndarray, count: int
) -> None:
    """Subtract from out[:width] the sum over i < count of weights[i] times the row at offsets[i]."""
    whole = count - count % 4
    for i in range(0, whole, 4):
        p, q, r, s = offsets[i], offsets[i + 1], offsets[i + 2], offsets[i + 3]
        a, b, c, d = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for j in range(0, width, LANES):
            rest = load(out, j) - load(matrix, p + j) * a - load(matrix, q + j) * b
            store(out, j, rest - load(matrix, r + j) * c - load(matrix, s + j) * d)
    for i in range(whole, count):
        p, a = offsets[i], weights[i]
        for j in range(0, width, LANES):
            store(out, j, load(out, j) - load(matrix, p + j) * a)


@inlined
def sum_rows(matrix: np.ndarray, column: int, offsets: np.ndarray, weights: np.ndarray, count: int) -> Any:
    """Return that sum for one vector from `column` on. It stays in registers, which suits short rows."""
    result = zeros(matrix)
    for i in range(count):
        result = result + load(matrix, offsets[i] + column) * weights[i]
    return result


@inlined
def sum_adjacent_rows(matrix: np.ndarray, first: int, stride: int, weights: np.ndarray, count: int) -> Any:
    """Return one vector of the weighted sum of `count` rows that follow one another."""
    result = load(matrix, first) * weights[0]
    for i in range(1, count):
        result = result + load(matrix, first + i * stride) * weights[np.uint64(i)]
    return result


@inlined
def dot(matrix: np.ndarray, first: int, second: int, width: int) -> Any:
    """Return the product of the two rows of `matrix` that start at these offsets."""
    result = zeros(matrix)
    for j in range(0, width, LANES):
        result = result + load(matrix, first + j) * load(matrix, second + j)
    return total(result)


@inlined
def append_marked(
    bits: int,
    values: np.ndarray,
    first: int,
    stride: int,
    offsets: np.ndarray,
    weights: np.ndarray,
    count: int,
) -> int:
    """Append the marked lanes of values[first:], with the offsets of their rows. Returns the new count."""
    while bits:
        j = first + lowest_bit(bits)
        bits &= bits - 1
        offsets[np.uint64(count)], weights[np.uint64(count)] = j * stride, values[np.uint64(j)]
        count += 1
    return count


@inlined
def beyond(vector: Any, level: float, signed: bool) -> int:
    """Return a word with one bit for each lane whose excitation is above `level`."""
    return above(excitation(vector, signed), level)


@inlined
def shrink(potentials: Any, threshold: float, signed: bool, hard: bool) -> Any:
    """Apply the threshold function. Return the bits of the active lanes, and the code."""
    bits = beyond(potentials, threshold, signed)
    if hard:
        return bits, masked(bits, potentials)
    return bits, potentials - clamped(potentials, -threshold if signed else -np.inf, threshold)


@kernel
def correlate(
    source: np.ndarray, bases: np.ndarray, taps: np.ndarray, panels: np.ndarray, out: np.ndarray
) -> None:
    """out[i, k] = the sum over p of source[bases[i] + taps[p]] * weight[k, p], six rows at a time.

    `panels` is the weight as (neurons / PANEL, taps, PANEL). Indices are unsigned, which spares
    Numba's test for negative ones.
    """
    width = len(panels) * PANEL
    last = len(bases) - 1
    for block in range(0, width, PANEL):
        for i in range(0, last + 1, 6):
            rows = (
                i,
                min(i + 1, last),
                min(i + 2, last),
                min(i + 3, last),
                min(i + 4, last),
                min(i + 5, last),
            )
            p, q, r = bases[rows[0]], bases[rows[1]], bases[rows[2]]
            s, u, v = bases[rows[3]], bases[rows[4]], bases[rows[5]]
            a = b = c = d = e = f = panel_of_zeros(panels)
            for t in range(len(taps)):
                tap = taps[t]
                row = load_panel(panels, block * len(taps) + t * PANEL)
                a, b = a + row * source[p + tap], b + row * source[q + tap]
                c, d = c + row * source[r + tap], d + row * source[s + tap]
                e, f = e + row * source[u + tap], f + row * source[v + tap]
            store(out, rows[0] * width + block, a)
            store(out, rows[1] * width + block, b)
            store(out, rows[2] * width + block, c)
            store(out, rows[3] * width + block, d)
            store(out, rows[4] * width + block, e)
            store(out, rows[5] * width + block, f)
