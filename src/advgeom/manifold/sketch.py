"""Short or coarse codes for points, whose products give a rigorous lower bound on every distance.

Take centred points q and x and any matrix P with no singular value above 1. With z = P x and
r^2 = |x|^2 - |z|^2, Cauchy-Schwarz gives q.x <= z_q.z_x + r_q r_x. A code c is z as computed and
rounded, with |c - z| <= e |x|. If S is the computed product of two codes, then

    |q - x|^2 >= |q|^2 + |x|^2 - 2 (S + u |S| + E |q| |x| + r_q r_x),   E = (1 + e_q)(1 + e_x)(1 + g) - 1,

where u is the rounding of S to its type and g the worst error of a float32 sum in any order
(Higham, Accuracy and Stability of Numerical Algorithms, section 3.1). A poor P costs time, never a neighbour.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from advgeom.core.kernels import kernel, over_rows
from advgeom.core.model import has_bfloat16
from advgeom.manifold.scratch import Scratch

UNIT = 2.0**-24  # the rounding of float32
SLICE = 2304  # features per partial sum of a projection: the worst rounding error grows with a sum's length
SAMPLE = 2048  # rows from which the centre and the basis are estimated


def raw(codes: Tensor) -> ndarray:
    """Codes or their products as the kernels take them: bfloat16 as its bits."""
    return (codes.view(torch.uint16) if codes.dtype == torch.bfloat16 else codes).numpy()


@dataclass(frozen=True)
class Codes:
    values: Tensor  # (n, width)
    terms: Tensor  # (3, n): |x|^2 from below, |x| and r from above
    error: float  # the largest e


@dataclass(frozen=True)
class Sketch:
    """A way to encode points: centre, scale by a power of two, project on `basis` if any, and round."""

    centre: Tensor
    scale: float
    dtype: torch.dtype
    basis: Tensor | None = None

    @property
    def width(self) -> int:
        return len(self.centre if self.basis is None else self.basis)

    def encode(self, points: Tensor, scratch: Scratch, role: str = "codes") -> Codes:
        values = scratch(role, len(points), self.width, dtype=self.dtype)
        if self.basis is None:
            squares, lost = _round(points, self.centre, self.scale, values)
            rests, drift = torch.zeros_like(squares), 0.0
        else:
            projected, squares = self._project(points, self.basis, scratch)
            kept, lost = _round(projected, projected.new_zeros(self.width), 1.0, values)
            d = len(self.centre)
            drift = math.sqrt(self.width) * math.expm1((min(d, SLICE) + d // SLICE + 1) * UNIT)
            shadows = (kept.sqrt() - drift * squares.sqrt()).clamp_min(0)  # |z| from below
            rests = (squares - shadows.square()).clamp_min(0).sqrt()
        usable = squares < 1e30  # float32 could overflow on the others, so their bounds are all zero
        error = drift + float((lost / (squares + 1e-60)).where(usable, 0).max().sqrt())
        # The margins cover the rounding of the centring and of the bound's own arithmetic, and underflow.
        floors = (squares * (1 - 64 * UNIT) - 1e-28).where(usable, -math.inf)
        return Codes(values, torch.stack([floors, squares.sqrt(), rests]).float(), error)

    def query_terms(self, queries: Codes, references: Codes) -> Tensor:
        """(n, 3): what multiplies the references' terms in the bound."""
        slack = (1 + queries.error) * (1 + references.error) * math.exp((self.width + 1) * UNIT) - 1
        return (queries.terms * queries.terms.new_tensor([[1], [slack], [1]])).T.contiguous()

    def _project(self, points: Tensor, basis: Tensor, scratch: Scratch) -> tuple[Tensor, Tensor]:
        """The centred points' coordinates and squared norms."""
        n, d = points.shape
        projected, squares = scratch("projected", n, len(basis)).zero_(), torch.zeros(n, dtype=torch.float64)
        step = 4096
        for first in range(0, d, SLICE):
            centre, part = self.centre[first : first + SLICE], basis[:, first : first + SLICE].contiguous()
            for start in range(0, n, step):
                rows = slice(start, start + step)
                centred = scratch("products", len(points[rows]), len(centre))
                squares[rows] += _round(points[rows], centre, self.scale, centred, first)[0]
                projected[rows] += _product(centred, part)
        return projected, squares


def sketches(points: Tensor, queries: int, scratch: Scratch) -> list[Sketch]:
    """The sketches worth trying on references like `points`, the cheapest and loosest first."""
    n, d = points.shape
    sample = points[:: max(1, n // min(SAMPLE, max(64, (1 << 24) // d)))]
    centre = sample[:: max(1, len(sample) // 256)].mean(0)
    spread = float((sample[:64] - centre).abs().max())
    scale = 2.0 ** -min(max(math.frexp(spread)[1], -120), 120)
    fine = Sketch(centre, scale, torch.float32)
    ladder = (
        [replace(fine, dtype=torch.bfloat16), fine]
        if d > 32 and has_bfloat16(torch.device("cpu"))
        else [fine]
    )
    rank = min(16 * round(math.sqrt(queries) / 4), d // 64 * 16, len(sample) // 64 * 16)
    if d < 512 or n < 8192 or rank < 64:
        return ladder
    basis = _basis(fine.encode(sample, scratch).values, rank)
    return ladder if basis is None else [replace(ladder[0], basis=basis), *ladder]


def _basis(sample: Tensor, rank: int) -> Tensor | None:
    """Roughly the leading principal axes, by subspace iteration; None if they miss much of the variance."""
    held, sample = sample[:64], sample[64:]
    turned = sample.T.contiguous()
    mixes = torch.linalg.qr(_product(sample, sample[:: len(sample) // rank][:rank].contiguous())).Q
    basis = torch.linalg.qr(_product(turned, mixes.T.contiguous())).Q.T.contiguous()
    if not (held @ basis.T).square().sum() > 0.7 * held.square().sum():
        return None
    exact = basis.double()
    stretch = (exact @ exact.T).abs().sum(1).max().sqrt()  # Gershgorin: no singular value is larger
    return (exact / (stretch * (1 + 2 * math.sqrt(rank) * UNIT))).float()


def _product(a: Tensor, b: Tensor) -> Tensor:
    """a b^T as a 1x1 convolution, which torch runs at twice the speed of `mm` on AMD's AVX-512 processors."""
    whole = len(a) // 16 * 16
    parts = [a[whole:] @ b.T]
    if whole:
        images = a[:whole].view(16, -1, 1, a.shape[1]).permute(0, 3, 1, 2)
        parts.insert(0, torch.conv2d(images, b[:, :, None, None]).permute(0, 2, 3, 1).reshape(whole, -1))
    return torch.cat(parts)


def _round(
    points: Tensor, centre: Tensor, scale: float, out: Tensor, first: int = 0
) -> tuple[Tensor, Tensor]:
    """Write (points[:, first:] - centre) scale to `out`; return its squared norms, and its rounding's."""
    sums = torch.empty(2, len(points), dtype=torch.float64)
    arrays = points.numpy(), first, centre.numpy(), np.float32(scale), raw(out), sums.numpy()
    over_rows(_round_rows, len(points), *arrays, grain=1 + (1 << 18) // len(centre))
    return sums[0], sums[1]


@kernel
def _round_rows(
    start: int,
    stop: int,
    points: ndarray,
    first: int,
    centre: ndarray,
    scale: float,
    out: ndarray,
    sums: ndarray,
) -> None:
    for row in range(start, stop):
        point, code, square, lost = points[row, first:], out[row], 0.0, 0.0
        if out.itemsize == 2:
            for j in range(len(centre)):
                value = np.float32((point[j] - centre[j]) * scale)
                bits = np.uint32((np.float32(value).view(np.uint32) + 0x8000) & 0xFFFF0000)
                code[j] = bits >> 16
                square += np.float64(value) ** 2
                lost += np.float64(value - np.uint32(bits).view(np.float32)) ** 2
        else:
            for j in range(len(centre)):
                value = np.float32((point[j] - centre[j]) * scale)
                code[j] = value
                square += np.float64(value) ** 2
        sums[0, row], sums[1, row] = square, lost
