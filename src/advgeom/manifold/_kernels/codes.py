"""The kernels of a `Sketch`: float32 and 8-bit codes, the products of the latter, and the bounds from both.

8-bit products are four times as fast as float32 ones by VNNI, and twice as fast by plain AVX2. Such a code
is a tuple of the integers, each segment's unit, and each segment's sum times -LEVELS. The instructions
multiply unsigned by signed bytes, so one side is `packed`: raised by LEVELS, and with sixteen rows
interleaved four bytes at a time. The other side's sums take that off again. A segment's product is exact.

Numba's cache sees changes only in a kernel's own file, so all that these kernels call stays in this one.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy import ndarray

from advgeom.core.kernels import intrinsic, kernel, llvm_function, subroutine
from advgeom.core.private_numba import can_emit_loops, code_generation, compiles_for

AVAILABLE = can_emit_loops() and compiles_for("avx2")
WIDE = compiles_for("avx512vnni")
VNNI = WIDE or compiles_for("avxvnni")
LEVELS = 127 if VNNI else 90  # on each side of zero; AVX2 adds two products in 16 bits, and 4 x 90^2 fits
SEGMENT = 512  # features that share a unit, so that one large value coarsens few others
LANES = 16  # rows that are interleaved
REGISTER = LANES if WIDE else 8  # sums in one register
ROWS = 6 if VNNI else 4  # of a tile, whose sums then take all registers that the factors leave
COLUMNS = 64 if WIDE else 16  # of a tile
SPAN = 512  # columns whose float32 sums exist at one time, so that they stay in the cache
BAND = 96  # rows whose sums exist at one time


@kernel
def centre_rows(
    start: int, stop: int, points: ndarray, centre: ndarray, scale: float, out: ndarray, squares: ndarray
) -> None:
    """Write (points - centre) scale to `out`, and each row's squared length to `squares`."""
    for row in range(start, stop):
        point = points[row]
        code = out[row]
        square = 0.0
        for j in range(len(centre)):
            code[j] = value = np.float32((point[j] - centre[j]) * scale)
            square += np.float64(value) ** 2
        squares[row] = square


@subroutine
def _bound(products: ndarray, top: int, first: int, last: int, terms: tuple, out: ndarray) -> None:
    """Write the squared bound of `Sketch` for the queries from `top` on and the references first:last.

    If the terms for the second bound are there too, it is the better of the two.
    """
    own, theirs = terms
    zero = np.float32(0)
    two = np.float32(2)
    shift = 16 if isinstance(out[0, 0], np.int16) else 0
    for i in range(len(products)):
        row = top + i
        square, error = own[0, row], own[1, row]
        for j in range(last - first):
            at = np.uint64(first + j)
            least = np.sqrt(square + theirs[0, at] - two * products[i, j]) - (error + theirs[1, at])
            least = least if least > zero else zero  # NaN becomes 0 as well
            out[row, at] = np.float32(least * least).view(np.int32) >> shift
        if shift and len(own) > 2:
            square, length = own[2, row], own[3, row]
            for j in range(last - first):
                at = np.uint64(first + j)
                most = products[i, j] + error * theirs[3, at] + length * theirs[1, at]
                least = square + theirs[2, at] - two * most
                bits = np.float32(least if least > zero else zero).view(np.int32) >> shift
                out[row, at] = max(out[row, at], bits)


@kernel
def bound_rows(start: int, stop: int, products: ndarray, terms: tuple, out: ndarray) -> None:
    """Write the bounds that follow from the products in the rows start:stop."""
    _bound(products[start:stop], start, 0, out.shape[1], terms, out)


@kernel
def quantise(
    start: int,
    stop: int,
    points: ndarray,
    centre: ndarray,
    scale: float,
    packed: bool,
    code: tuple,
    sums: ndarray,
) -> None:
    """Encode (points - centre) scale, in groups of 16 rows. `sums` gains |c|^2, |error|^2 and |z|^2."""
    values, units, offsets = code
    d = len(centre)
    zero = np.float32(0)
    raised = np.int32(LEVELS if packed else 0)
    centred = np.empty(SEGMENT, np.float32)
    group = np.zeros((LANES, values.shape[1]), np.int8)
    words = group.view(np.uint32)
    bits = centred.view(np.int32)
    for first in range(start * LANES, stop * LANES, LANES):
        for row in range(first, min(len(points), first + LANES)):
            for segment, at in enumerate(range(0, d, SEGMENT)):
                point = points[row, at:]
                middle = centre[at:]
                out = group[row - first, at:]
                size = min(SEGMENT, d - at)
                peak = np.float32(1e-15).view(np.int32)
                for j in range(size):
                    centred[j] = (point[j] - middle[j]) * scale
                for j in range(size):  # by their bits, NaN is above all numbers
                    peak = max(peak, np.int32(bits[j] & 0x7FFFFFFF))
                unit = np.int32(peak).view(np.float32) / np.float32(LEVELS)
                inverse = np.float32(1) / unit
                total = zero
                square = zero
                lost = zero
                whole = zero
                for j in range(size):
                    level = np.rint(centred[j] * inverse)
                    out[j] = np.int32(level) + raised
                    total += level
                    square += level * level  # both sums are whole numbers below 2^24
                    lost += (centred[j] - level * unit) * (centred[j] - level * unit)
                    whole += centred[j] * centred[j]
                units[segment, row], offsets[segment, row] = unit, -LEVELS * total
                sums[0, row] += np.float64(unit) ** 2 * square
                sums[1, row] += lost
                sums[2, row] += whole
        target = values[first : first + LANES].reshape(-1).view(np.uint32)
        if packed:
            for j in range(words.shape[1]):
                for i in range(LANES):
                    target[j * LANES + i] = words[i, j]
        else:
            source = words.reshape(-1)
            for j in range(len(source)):
                target[j] = source[j]


def _add_products(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    """Emit code that adds to each 32-bit sum the four products of the bytes in its place."""

    def call(name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return builder.call(llvm_function(builder, kind, f"llvm.x86.{name}"), arguments)

    if VNNI:
        return call(f"avx512.vpdpbusd.{32 * REGISTER}", total.type, total, unsigned, signed)
    octets, shorts = (ir.VectorType(ir.IntType(bits), 32 * REGISTER // bits) for bits in (8, 16))
    pairs = call(
        "avx2.pmadd.ub.sw", shorts, builder.bitcast(unsigned, octets), builder.bitcast(signed, octets)
    )
    return builder.add(total, call("avx2.pmadd.wd", total.type, pairs, shorts([1] * shorts.count)))


@intrinsic
def _tile(typing: Any, arguments: Any) -> Any:
    """Add one segment's products for a tile to float32 sums. All but `width` and `steps` are addresses."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        fields = [builder.extract_value(values[0], i) for i in range(len(arguments))]
        rows, panel, width, steps, offsets, row_units, column_units, sums, ahead = fields
        word = ir.IntType(32)
        number = ir.FloatType()
        whole = width.type
        words = ir.VectorType(word, REGISTER)
        numbers = ir.VectorType(number, REGISTER)
        byte = ir.IntType(8)
        kind = ir.FunctionType(ir.VoidType(), [byte.as_pointer(), word, word, word])
        prefetch = llvm_function(builder, kind, "llvm.prefetch.p0")

        def at(base: Any, kind: Any, *terms: tuple[Any, int]) -> Any:
            for value, factor in terms:
                base = builder.add(base, builder.mul(value, whole(factor)))
            return builder.inttoptr(base, kind.as_pointer())

        def load(*place: Any) -> Any:
            return builder.load(at(*place), align=4)

        def spread(value: Any) -> Any:
            vector = builder.insert_element(ir.VectorType(value.type, REGISTER)(None), value, word(0))
            return builder.shuffle_vector(vector, vector, words(None))

        four = whole(4)
        columns = range(0, COLUMNS, REGISTER)
        starts = [spread(load(offsets, word, (four, i))) for i in range(ROWS)]
        totals = [[code_generation.alloca_once_value(builder, start) for _ in columns] for start in starts]
        with code_generation.for_range(builder, steps) as loop:
            builder.call(prefetch, [at(ahead, byte, (loop.index, 64)), word(0), word(2), word(1)])
            step = loop.index, 4 * LANES
            packed = [load(panel, words, (width, j - j % LANES), (four, j % LANES), step) for j in columns]
            for i, row in enumerate(totals):
                signed = spread(load(rows, word, (width, i), (loop.index, 4)))
                for total, unsigned in zip(row, packed, strict=True):
                    builder.store(_add_products(builder, builder.load(total), unsigned, signed), total)
        for i, row in enumerate(totals):
            unit = spread(load(row_units, number, (four, i)))
            for j, total in zip(columns, row, strict=True):
                product = builder.fmul(builder.sitofp(builder.load(total), numbers), unit)
                product = builder.fmul(product, load(column_units, numbers, (four, j)))
                place = at(sums, numbers, (four, SPAN * i + j))
                builder.store(builder.fadd(builder.load(place, align=4), product), place, align=4)

    return types.void(arguments), emit


@subroutine
def _address(array: ndarray, i: int, j: int) -> np.int64:
    """Return the address of array[i, j]."""
    return np.int64(array.ctypes.data) + i * array.strides[0] + j * array.strides[1]


@kernel
def multiply(start: int, stop: int, own: tuple, packed: tuple, terms: tuple, out: ndarray) -> None:
    """Multiply the rows start:stop with all packed rows. An integer `out` gets the products' bounds."""
    (values, units, offsets), (panels, panel_units, _) = own, packed
    n = out.shape[1]
    width = values.shape[1]
    sums = np.empty((BAND, SPAN), np.float32)
    for first in range(0, n, SPAN):
        last = min(n, first + SPAN)
        for top in range(start, stop, BAND):
            bottom = min(stop, top + BAND)
            sums[: bottom - top + ROWS].fill(0)
            for j in range(first, last, COLUMNS):
                ahead = _address(panels, j + COLUMNS, 0)
                end = _address(panels, j + 2 * COLUMNS, 0)
                for segment, at in enumerate(range(0, width, SEGMENT)):
                    steps = min(SEGMENT, width - at) // 4
                    for i in range(top, bottom, ROWS):
                        _tile(
                            (
                                _address(values, i, at),
                                _address(panels, j, LANES * at),
                                width,
                                steps,
                                _address(offsets, segment, i),
                                _address(units, segment, i),
                                _address(panel_units, segment, j),
                                _address(sums, i - top, j - first),
                                ahead,
                            )
                        )
                        ahead = min(end, ahead + 64 * steps)
            if out.itemsize == 2:
                _bound(sums[: bottom - top], top, first, last, terms, out)
            else:
                for i in range(top, bottom):
                    for j in range(last - first):
                        out[i, np.uint64(first + j)] = sums[i - top, j]
