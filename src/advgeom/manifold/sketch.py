"""Short or coarse codes for points, whose products give a rigorous lower bound on every distance.

For any matrix P with no singular value above 1, the map f(x) = (P x, sqrt(|x|^2 - |P x|^2)) stretches no
distance. A code c stands for z, which is a centred point or f of it; e bounds how far computing and rounding
moved it. If S is the computed product of two codes, the triangle inequality gives

    |q - x| >= sqrt((1 - g) (|c_q|^2 + |c_x|^2) - 2 S) - e_q - e_x,

where g is the worst error of a float32 sum in any order (Higham, Accuracy and Stability of Numerical
Algorithms, section 3.1). With l = |c| + e, the Cauchy-Schwarz inequality gives a second bound,

    |q - x|^2 >= |z_q|^2 + |z_x|^2 - g (|c_q|^2 + |c_x|^2) - 2 (S + e_q l_x + e_x l_q),

which is the tighter one for a query far from all references, such as rubbish. A poor P or a coarse code costs
time, never a neighbour.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from advgeom.core.kernels import over_rows
from advgeom.core.matmul import linear
from advgeom.core.private_numba import was_compiled
from advgeom.manifold._kernels.codes import (
    AVAILABLE,
    COLUMNS,
    LANES,
    ROWS,
    SEGMENT,
    bound_rows,
    centre_rows,
    multiply,
    quantise,
)
from advgeom.manifold.buffers import Buffers

ROUNDOFF = 2.0**-24  # the unit roundoff of float32
SLICE = 2304  # features per partial sum of a projection: the worst rounding error grows with a sum's length
SAMPLE = 2048  # rows from which the centre and the basis are estimated
PROJECTED_VALUES = 1 << 23  # values that are rounded and projected at a time
FINE_BASIS_REPAID = 1 << 17  # values in all queries from which finding a basis repays itself
COARSE_BASIS_REPAID = 1 << 22  # the same for int8 codes, whose full products are cheaper
BASIS_REFERENCES = 8192  # with fewer references, the full products are cheaper than a basis
SAMPLE_VALUES = 1 << 24  # wide rows get a smaller sample, so that copying it stays quick
CENTRE_ROWS = 256  # give a centre and a scale that are good enough, since poor ones cost only time ...
CENTRE_VALUES = 1 << 22  # ... and so do fewer wide rows, with this many values ...
LEAST_CENTRE_ROWS = 8  # ... but at least this many
CHECK_ROWS = 64  # are held out to test a basis
EXPLAINED_VARIANCE = 0.7  # a basis that explains less gives bounds too loose to rule out much
RANK_STEP = 64  # short codes fill whole tiles of the product
COARSE_FEATURES = 32  # rows of at most this many features gain nothing from int8
COARSE_REFERENCES = 48  # for each neighbour: with fewer, int8 saves too little to repay compiling it ...
COARSE_WORK = 1 << 33  # ... and so it does in a search with fewer multiplications than this
SECOND_BOUND_FEATURES = 1024  # from which the second bound costs little beside the product
LINEAR_FEATURES = 256  # from which a product takes longer than touching the memory for its result
LARGEST_EXPONENT = 120  # of the scale, which must itself be a normal float32
NO_TERMS = (np.empty((2, 0), np.float32),) * 2  # makes `multiply` return products, and not bounds


class Codes(NamedTuple):
    """The codes c of some points, in the symbols of the module's docstring."""

    values: Any  # a float32 matrix, or an 8-bit code of `_kernels.codes`
    squares: ndarray  # |c|^2
    errors: ndarray  # e
    unrounded: ndarray  # |z|^2, for int8 codes only


class Encoded(NamedTuple):
    """Some points' codes, and the bounds' terms: (1 - g) |c|^2, e, and maybe |z|^2 - g |c|^2, l."""

    values: Any
    terms: ndarray


@dataclass(frozen=True, eq=False)
class Sketch:
    """A way to encode points: centre, scale by a power of two, shorten by `basis` if any, and round."""

    centre: Tensor
    scale: float
    coarse: bool  # 8-bit integers, and not float32
    basis: Tensor | None = None

    @property
    def width(self) -> int:
        """The number of values in one code."""
        return len(self.centre) if self.basis is None else len(self.basis) + 1

    @property
    def code_bytes(self) -> int:
        """The size of one code."""
        return self.width * (1 if self.coarse else 4)

    def encode(self, points: Tensor, buffers: Buffers, *, references: bool) -> Encoded:
        """Return the codes and their terms, of which the squares are -inf near overflow."""
        centre, scale = self.centre, self.scale
        moved = np.zeros(1)
        with np.errstate(all="ignore"):
            if self.basis is not None:
                points, moved = self._shorten(points, self.basis, buffers)
                centre, scale = points.new_zeros(self.width), 1.0
            role = "codes" if references else "own codes"
            codes = _round(points, centre, scale, self.coarse, references, buffers, role)
            # The margin of 64 roundings covers the bounds' own arithmetic, and 1e-28 covers underflow.
            rounding = math.expm1(((self.width // SEGMENT if self.coarse else self.width) + 64) * ROUNDOFF)
            slack = np.where(codes.squares < 1e30, codes.squares * rounding + 1e-28, math.inf)
            terms = [np.fmax(codes.squares - slack, -math.inf), codes.errors + moved]
            if self.coarse and self.basis is None and self.width >= SECOND_BOUND_FEATURES:
                unrounded = codes.unrounded * (1 - 2 * SEGMENT * ROUNDOFF)
                terms += [
                    np.fmax(unrounded - slack, -math.inf),
                    1.001 * (np.sqrt(codes.squares) + codes.errors),
                ]
            return Encoded(codes.values, np.stack(terms).astype(np.float32))

    def bounds(self, queries: Encoded, references: Encoded, buffers: Buffers) -> ndarray:
        """Return the bits of a float32 below each squared distance, or for coarse codes the upper 16."""
        own, own_terms = queries
        codes, their_terms = references
        terms = own_terms, their_terms
        m, n = (part.shape[1] for part in terms)
        out = buffers.get("products", m, n, dtype=torch.int16 if self.coarse else torch.int32).numpy()
        if self.coarse:
            over_rows(multiply, m, own, codes, terms, out, grain=1 + (1 << 26) // (n * self.width))
        else:
            over_rows(bound_rows, m, _product(own, codes, buffers), terms, out, grain=1 + (1 << 19) // n)
        return out

    def _shorten(self, points: Tensor, basis: Tensor, buffers: Buffers) -> tuple[Tensor, ndarray]:
        """Return f of the centred points, and how far from it rounding may have moved each."""
        n, d = points.shape
        rank = len(basis)
        short = buffers.get("short", n, rank + 1)
        squares, errors = np.empty((2, n))
        step = max(256, PROJECTED_VALUES // d)
        for rows in (slice(start, start + step) for start in range(0, n, step)):
            codes = _round(points[rows], self.centre, self.scale, self.coarse, False, buffers, "products")
            squares[rows], errors[rows] = codes.squares, codes.errors
            if self.coarse:
                out = short[rows].numpy()
                over_rows(multiply, len(out), codes.values, self._packed, NO_TERMS, out, grain=4 * ROWS)
            else:
                parts = zip(codes.values.split(SLICE, 1), basis.split(SLICE, 1), strict=True)
                short[rows, :rank] = sum(linear(a, b) for a, b in parts)

        # The last coordinate is the length that the basis misses: the middle of the range that it can have.
        summed = d // SEGMENT if self.coarse else min(d, SLICE) + d // SLICE
        drift = math.sqrt(rank) * math.expm1((summed + 4) * ROUNDOFF) * np.sqrt(squares)
        coordinates = short.numpy()[:, :rank]
        length = np.sqrt(np.einsum("ij,ij->i", coordinates, coordinates), dtype=float)
        doubt = drift + rank * ROUNDOFF * length
        least, most = (np.sqrt((squares - (length + e).clip(0) ** 2).clip(0)) for e in (doubt, -doubt))
        short.numpy()[:, rank] = (least + most) / 2
        return short, errors + drift + (most - least) / 2

    @cached_property
    def _packed(self) -> tuple[ndarray, ...]:
        """The basis as integers with one more row of zeros, shrunk until again it stretches nothing."""
        assert self.basis is not None
        basis = torch.nn.functional.pad(self.basis, (0, 0, 0, 1))
        zero = torch.zeros(len(self.centre))
        own, packed = (_round(basis, zero, 1, True, side, Buffers(), "").values for side in (False, True))
        gram = np.empty((len(basis), len(basis)), np.float32)
        multiply(0, len(gram), own, packed, NO_TERMS, gram)
        error = 2 * len(gram) * (len(zero) // SEGMENT + 64) * ROUNDOFF
        largest_eigenvalue = torch.linalg.eigvalsh(torch.from_numpy(gram).double())[-1]
        _, units, _ = packed
        units[:, : len(basis)] /= math.sqrt(largest_eigenvalue + error)
        return packed


def sketches(points: Tensor, queries: int, references: int, k: int) -> list[Sketch]:
    """List the sketches worth trying on a block of references like `points`, the loosest first."""
    n, d = points.shape
    sample = points[:: max(1, n // min(SAMPLE, max(CHECK_ROWS, SAMPLE_VALUES // d)))]
    few = sample.numpy()[
        :: max(1, len(sample) // max(LEAST_CENTRE_ROWS, min(CENTRE_ROWS, CENTRE_VALUES // d)))
    ]
    with np.errstate(all="ignore"):  # NumPy, because torch's threads would go on spinning beside ours
        centre = few.mean(0)
        spread = float(np.maximum(few.max(0) - centre, centre - few.min(0)).max())
    exponent = min(max(math.frexp(spread)[1], -LARGEST_EXPONENT), LARGEST_EXPONENT)
    fine = Sketch(torch.from_numpy(centre), 2.0**-exponent, coarse=False)
    large = references >= COARSE_REFERENCES * k and queries * references * d >= COARSE_WORK
    coarse = AVAILABLE and d > COARSE_FEATURES and (large or was_compiled(multiply))
    full_length = [replace(fine, coarse=True), fine] if coarse else [fine]

    # More queries repay a longer code, up to a quarter of the features or of the sample.
    steps = min(round(math.sqrt(queries) / (8 if coarse else 16)), min(d, len(sample)) // (4 * RANK_STEP))
    rank = RANK_STEP * steps
    repaid = queries * d >= (COARSE_BASIS_REPAID if coarse else FINE_BASIS_REPAID)
    if n < BASIS_REFERENCES or not 0 < rank <= queries / 3 or not repaid:
        return full_length
    basis = _basis((sample - fine.centre).mul_(fine.scale).float(), rank - 1)
    return full_length if basis is None else [replace(full_length[0], basis=basis), *full_length]


def _product(own: Tensor, codes: Tensor, buffers: Buffers) -> ndarray:
    """Multiply float32 codes. Only long ones repay the fresh memory that the faster `linear` takes."""
    if own.shape[1] >= LINEAR_FEATURES:
        return linear(own, codes).numpy()
    return torch.mm(own, codes.T, out=buffers.get("sums", len(own), len(codes))).numpy()


def _basis(sample: Tensor, rank: int) -> Tensor | None:
    """Estimate the leading principal axes by subspace iteration. Return None if they explain too little."""
    held_out, sample = sample[:CHECK_ROWS], sample[CHECK_ROWS:]
    mixes = torch.linalg.qr(linear(sample, sample[:: len(sample) // rank][:rank])).Q
    basis = torch.linalg.qr(linear(mixes.T, sample.T).T).Q.T.contiguous()
    if not (held_out @ basis.T).square().sum() > EXPLAINED_VARIANCE * held_out.square().sum():
        return None
    exact = basis.double()
    stretch = (exact @ exact.T).abs().sum(1).max().sqrt()  # Gershgorin: no singular value is larger
    return (exact / (stretch * (1 + 2 * math.sqrt(rank) * ROUNDOFF))).float()


def _round(
    points: Tensor, centre: Tensor, scale: float, coarse: bool, packed: bool, buffers: Buffers, role: str
) -> Codes:
    """Encode (points - centre) scale in the buffer `role`. `packed` is as in `quantise`."""
    n, d = points.shape
    sums = np.zeros((3, n))  # |c|^2, the squared error of rounding to integers, and |z|^2
    grain = 1 + (1 << 18) // d
    arguments = points.numpy(), centre.numpy(), np.float32(scale)
    if coarse:
        rows = math.ceil((n + ROWS) / COLUMNS) * COLUMNS  # a tile reads whole rows
        segments = math.ceil(d / SEGMENT)
        integers = buffers.get(role, rows, math.ceil(d / 4) * 4, dtype=torch.int8).numpy()
        values: Any = integers, np.zeros((segments, rows), np.float32), np.zeros((segments, rows), np.int32)
        over_rows(quantise, math.ceil(n / LANES), *arguments, packed, values, sums, grain=1 + grain // LANES)
    else:
        values = buffers.get(role, n, d)
        over_rows(centre_rows, n, *arguments, values.numpy(), sums[0], grain=grain)
    # The margins cover the rounding of the error's own sum, that of the centring, and underflow.
    errors = 1.001 * np.sqrt(sums[1]) + 8 * ROUNDOFF * np.sqrt(sums[0]) + 1e-14
    return Codes(values, sums[0], errors, sums[2])
