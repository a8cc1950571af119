"""Short or coarse codes for points, whose products give a rigorous lower bound on every distance.

For any matrix P with no singular value above 1, the map f(x) = (P x, sqrt(|x|^2 - |P x|^2)) stretches no
distance. A code c is a centred point, or f of it, as computed and rounded; e bounds how far that moved it.
If S is the computed product of two codes, the triangle inequality gives

    |q - x| >= sqrt((1 - g) (|c_q|^2 + |c_x|^2) - 2 S) - e_q - e_x,

where g is the worst error of a float32 sum in any order (Higham, Accuracy and Stability of Numerical
Algorithms, section 3.1). A poor P or a coarse code costs time, never a neighbour.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from advgeom.core.kernels import kernel, over_rows
from advgeom.core.matmul import linear
from advgeom.manifold.integers import COLUMNS, LANES, ROWS, SEGMENT, has_vnni, multiply, quantise
from advgeom.manifold.scan import bound_rows
from advgeom.manifold.scratch import Scratch

UNIT = 2.0**-24  # the rounding of float32
SLICE = 2304  # features per partial sum of a projection: the worst rounding error grows with a sum's length
SAMPLE = 2048  # rows from which the centre and the basis are estimated
PROJECTED = 1 << 23  # values that are rounded and projected at a time
REPAID = 1 << 17, 1 << 22  # the queries' values that repay a basis, for fine and for coarse codes
NO_TERMS = (np.empty((2, 0), np.float32),) * 2


class Codes(NamedTuple):
    values: Any  # a float32 matrix, or a code of `integers`
    squares: ndarray  # |c|^2
    errors: ndarray  # e


@dataclass(frozen=True)
class Sketch:
    """A way to encode points: centre, scale by a power of two, shorten by `basis` if any, and round."""

    centre: Tensor
    scale: float
    coarse: bool  # 8-bit integers, and not float32
    basis: Tensor | None = None

    @property
    def width(self) -> int:
        return len(self.centre) if self.basis is None else len(self.basis) + 1

    @property
    def code_bytes(self) -> int:
        return self.width * (1 if self.coarse else 4)

    def encode(self, points: Tensor, scratch: Scratch, *, references: bool) -> tuple[Any, ndarray]:
        """The codes, and the bound's terms: (1 - g) |c|^2, or -inf where float32 could overflow; and e."""
        centre, scale, moved = self.centre, self.scale, np.zeros(1)
        with np.errstate(all="ignore"):
            if self.basis is not None:
                points, moved = self._shorten(points, self.basis, scratch)
                centre, scale = points.new_zeros(self.width), 1.0
            role = "codes" if references else "own codes"
            values, squares, errors = _round(points, centre, scale, self.coarse, references, scratch, role)
            # The margin of 64 roundings covers the bound's own arithmetic, and 1e-28 covers underflow.
            slack = math.expm1(((self.width // SEGMENT if self.coarse else self.width) + 64) * UNIT)
            floors = np.where(squares < 1e30, squares * (1 - slack) - 1e-28, -math.inf)
            return values, np.stack([floors, errors + moved]).astype(np.float32)

    def bounds(
        self, queries: tuple[Any, ndarray], references: tuple[Any, ndarray], scratch: Scratch
    ) -> ndarray:
        """The bits of a float32 below each squared distance: their upper 16 if the codes are coarse."""
        (own, codes), terms = (queries[0], references[0]), (queries[1], references[1])
        m, n = (part.shape[1] for part in terms)
        out = scratch("products", m, n, dtype=torch.int16 if self.coarse else torch.int32)
        if self.coarse:
            over_rows(multiply, m, own, codes, terms, out.numpy(), grain=1 + (1 << 26) // (n * self.width))
        else:
            products = torch.mm(own, codes.T, out=out.view(torch.float32))
            over_rows(bound_rows, m, products.numpy(), terms, grain=1 + (1 << 19) // n)
        return out.numpy()

    def _shorten(self, points: Tensor, basis: Tensor, scratch: Scratch) -> tuple[Tensor, ndarray]:
        """f of the centred points, and how far from it rounding may have moved each."""
        (n, d), rank = points.shape, len(basis)
        short, (squares, errors) = scratch("short", n, rank + 1), np.empty((2, n))
        step = max(256, PROJECTED // d)
        for rows in (slice(start, start + step) for start in range(0, n, step)):
            codes = _round(points[rows], self.centre, self.scale, self.coarse, False, scratch, "products")
            _, squares[rows], errors[rows] = codes
            if self.coarse:
                out = short[rows].numpy()
                over_rows(multiply, len(out), codes.values, self._packed, NO_TERMS, out, grain=4 * ROWS)
            else:
                parts = zip(codes.values.split(SLICE, 1), basis.split(SLICE, 1), strict=True)
                short[rows, :rank] = sum(linear(a, b) for a, b in parts)
        summed = d // SEGMENT if self.coarse else min(d, SLICE) + d // SLICE
        drift = math.sqrt(rank) * math.expm1((summed + 4) * UNIT) * np.sqrt(squares)
        coordinates = short.numpy()[:, :rank]
        length = np.sqrt(np.einsum("ij,ij->i", coordinates, coordinates), dtype=float)
        doubt = drift + rank * UNIT * length
        least, most = (np.sqrt((squares - (length + e).clip(0) ** 2).clip(0)) for e in (doubt, -doubt))
        short.numpy()[:, rank] = (least + most) / 2
        return short, errors + drift + (most - least) / 2

    @cached_property
    def _packed(self) -> tuple[ndarray, ...]:
        """The basis as integers with one more row of zeros, shrunk until again it stretches nothing."""
        assert self.basis is not None
        basis, zero = torch.nn.functional.pad(self.basis, (0, 0, 0, 1)), torch.zeros(len(self.centre))
        own, packed = (_round(basis, zero, 1, True, side, Scratch(), "").values for side in (False, True))
        gram = np.empty((len(basis), len(basis)), np.float32)
        multiply(0, len(gram), own, packed, NO_TERMS, gram)
        error = 2 * len(gram) * (len(zero) // SEGMENT + 64) * UNIT
        packed[1][:, : len(basis)] /= math.sqrt(
            torch.linalg.eigvalsh(torch.from_numpy(gram).double())[-1] + error
        )
        return packed


def sketches(points: Tensor, queries: int) -> list[Sketch]:
    """The sketches worth trying on references like `points`, the cheapest and loosest first."""
    n, d = points.shape
    sample = points[:: max(1, n // min(SAMPLE, max(64, (1 << 24) // d)))]
    with np.errstate(all="ignore"):  # NumPy, because torch's threads would go on spinning beside ours
        centre = sample.numpy()[:: max(1, len(sample) // 256)].mean(0)
        spread = float(abs(sample.numpy()[:64] - centre).max())
    fine = Sketch(torch.from_numpy(centre), 2.0 ** -min(max(math.frexp(spread)[1], -120), 120), False)
    coarse = d > 32 and has_vnni()
    ladder = [replace(fine, coarse=True), fine] if coarse else [fine]
    rank = min(64 * round(math.sqrt(queries) / (8 if coarse else 16)), d // 256 * 64, len(sample) // 256 * 64)
    if n < 8192 or not 64 <= rank <= queries / 3 or queries * d < REPAID[coarse]:
        return ladder
    basis = _basis((sample - fine.centre).mul_(fine.scale).float(), rank - 1)
    return ladder if basis is None else [replace(ladder[0], basis=basis), *ladder]


def _basis(sample: Tensor, rank: int) -> Tensor | None:
    """Roughly the leading principal axes, by subspace iteration; None if they miss much of the variance."""
    held, sample = sample[:64], sample[64:]
    mixes = torch.linalg.qr(linear(sample, sample[:: len(sample) // rank][:rank])).Q
    basis = torch.linalg.qr(linear(mixes.T, sample.T).T).Q.T.contiguous()
    if not (held @ basis.T).square().sum() > 0.7 * held.square().sum():
        return None
    exact = basis.double()
    stretch = (exact @ exact.T).abs().sum(1).max().sqrt()  # Gershgorin: no singular value is larger
    return (exact / (stretch * (1 + 2 * math.sqrt(rank) * UNIT))).float()


def _round(
    points: Tensor, centre: Tensor, scale: float, coarse: bool, packed: bool, scratch: Scratch, role: str
) -> Codes:
    """(points - centre) scale, in the memory of `role`."""
    n, d = points.shape
    sums, grain = np.zeros((2, n)), 1 + (1 << 18) // d
    arguments = points.numpy(), centre.numpy(), np.float32(scale)
    if coarse:
        rows, segments = -(-(n + ROWS) // COLUMNS) * COLUMNS, -(-d // SEGMENT)  # a tile reads whole rows
        integers = scratch(role, rows, -(-d // 4) * 4, dtype=torch.int8).numpy()
        values: Any = integers, np.zeros((segments, rows), np.float32), np.zeros((segments, rows), np.int32)
        over_rows(quantise, -(-n // LANES), *arguments, packed, values, sums, grain=1 + grain // LANES)
    else:
        values = scratch(role, n, d)
        over_rows(_centre_rows, n, *arguments, values.numpy(), sums[0], grain=grain)
    # The margins cover the rounding of the error's own sum, that of the centring, and underflow.
    return Codes(values, sums[0], 1.001 * np.sqrt(sums[1]) + 8 * UNIT * np.sqrt(sums[0]) + 1e-14)


@kernel
def _centre_rows(
    start: int, stop: int, points: ndarray, centre: ndarray, scale: float, out: ndarray, squares: ndarray
) -> None:
    for row in range(start, stop):
        point, code, square = points[row], out[row], 0.0
        for j in range(len(centre)):
            code[j] = value = np.float32((point[j] - centre[j]) * scale)
            square += np.float64(value) ** 2
        squares[row] = square
