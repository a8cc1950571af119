import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from advgeom import AdvgeomError
from advgeom.core.private_numba import compiles_for_vnni
from advgeom.manifold import neighbour_search, neighbours, sketch
from advgeom.manifold._kernels.int8_product import LANES, SEGMENT
from advgeom.manifold._kernels.neighbour_scan import bound
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.neighbour_search import Search


def all_distances(queries, reference):
    return torch.cdist(queries.double(), reference.double(), compute_mode="donot_use_mm_for_euclid_dist")


def assert_exact(queries, reference, k):
    expected = all_distances(queries, reference).sort(stable=True)
    distances, indices = neighbours(queries, reference, k)
    assert torch.equal(indices, expected.indices[:, :k])
    torch.testing.assert_close(distances.double(), expected.values[:, :k], rtol=1e-6, atol=0)


def both_lists(queries, reference, labels, pairs, k):
    distances = all_distances(queries, reference)
    in_pair = distances.where((labels == pairs[:, :, None]).any(1), math.inf)
    return torch.stack([distances, in_pair], 1).argsort(2)[..., :k]


def low_rank(n, d=512, rank=6):
    mixing = torch.randn(rank, d, generator=torch.Generator().manual_seed(1))
    return torch.randn(n, rank) @ mixing + 0.05 * torch.randn(n, d)


def multiply_in_numpy(start, stop, own, packed, terms, out):
    """What `int8_product.multiply` computes, for processors without its instruction."""
    (values, units, offsets), (panels, panel_units, _) = own, packed
    n, width = out.shape[1], values.shape[1]
    unsigned = panels.view(np.uint8).reshape(-1, width // 4, LANES, 4).swapaxes(1, 2).reshape(-1, width)
    sums = np.zeros((stop - start, n), np.float32)
    for segment, at in enumerate(range(0, width, SEGMENT)):
        part = slice(at, at + SEGMENT)
        exact = values[start:stop, part].astype(float) @ unsigned[:n, part].T
        exact += offsets[segment, start:stop, None]
        with np.errstate(all="ignore"):
            sums += exact.astype(np.float32) * units[segment, start:stop, None] * panel_units[segment, :n]
    if out.itemsize == 2:
        bound(sums, start, 0, n, terms, out)
    else:
        out[start:stop] = sums


NEEDS_VNNI = pytest.mark.skipif(not compiles_for_vnni(), reason="the int8 kernel needs AVX-512 VNNI")


@pytest.fixture(params=["float32", "int8 in NumPy", pytest.param("int8", marks=NEEDS_VNNI)])
def coarse(request, monkeypatch):
    """Force each kind of code, whatever the processor would choose. Returns whether it is int8."""
    monkeypatch.setattr(sketch, "compiles_for_vnni", lambda: request.param != "float32")
    if request.param == "int8 in NumPy":
        monkeypatch.setattr(sketch, "multiply", multiply_in_numpy)
    return request.param != "float32"


@given(n=st.integers(1, 400), d=st.integers(1, 70), share=st.floats(0, 1), levels=st.integers(1, 4))
def test_ties_go_to_the_lower_index(n, d, share, levels):
    torch.manual_seed(n)
    queries, reference = (torch.randint(levels, (rows, d)).float() for rows in (9, n))
    assert_exact(queries, reference, max(1, int(share * n)))


@pytest.mark.parametrize("offset, scale", [(0, 1), (1e4, 1), (0, 1e-30), (0, 1e30), (-3e6, 1)])
def test_offset_and_scale_do_not_matter(coarse, offset, scale):
    reference = torch.randn(1500, 48) * scale + offset
    assert_exact(torch.cat([reference[:5], torch.randn(20, 48) * scale + offset]), reference, 10)


def test_duplicates_tie_exactly(coarse):
    assert_exact(torch.randn(30, 77), torch.randn(40, 77)[torch.randint(40, (600,))], 37)


def test_tight_distant_clusters_and_huge_outliers(coarse):
    centres = 1000 * torch.randn(3, 40)
    reference = centres[torch.arange(2400) % 3] + 0.01 * torch.randn(2400, 40)
    reference[1001:1004] = 1e25 * torch.randn(3, 40)
    assert_exact(torch.cat([centres, reference[1001:1004]]), reference, 2)
    assert_exact(centres, reference, 20)


def test_a_loose_bound_costs_no_neighbour_of_any_class_or_of_a_pair(monkeypatch):
    monkeypatch.setattr(neighbour_search, "QUEUE", 2000)
    monkeypatch.setattr(neighbour_search, "CACHE_BYTES", 1000)
    queries, reference, labels = torch.randn(40, 24), torch.randn(3000, 24), torch.arange(3000) % 7
    pairs = torch.rand(40, 7).argsort(1)[:, :2]
    found = Search(queries, 9, Buffers(), pairs)
    fine = sketch.sketches(reference, 40)[-1]
    found.sketches = [replace(fine, basis=torch.eye(24)[:rank]) for rank in (18, 4)]
    for block, classes in zip(reference.split(2000), labels.split(2000), strict=True):
        found.add(block, classes)
    assert torch.equal(found.finish()[1], both_lists(queries, reference, labels, pairs, 9))


def test_double_precision_resolves_what_single_cannot(coarse):
    reference = (1 + 1e-11 * torch.randn(500, 40, dtype=torch.float64)) * torch.randn(40)
    assert_exact(reference[:9], reference, 5)


def test_low_rank_shortlist_is_exact_also_for_queries_off_the_subspace(coarse, monkeypatch):
    monkeypatch.setattr(sketch, "FINE_BASIS_REPAID", 0)
    monkeypatch.setattr(sketch, "COARSE_BASIS_REPAID", 0)
    monkeypatch.setattr(neighbour_search, "QUEUE", 50)
    monkeypatch.setattr(neighbour_search, "CACHE_BYTES", 1000)
    reference, queries = low_rank(8200), low_rank(390)
    queries[::10] = 30 * torch.randn(39, 512)
    assert sketch.sketches(reference, len(queries))[0].basis is not None
    assert sketch.sketches(torch.randn(8200, 512), len(queries))[0].basis is None
    assert_exact(queries, reference, 15)


@pytest.mark.parametrize("rank", [None, 8])
@pytest.mark.parametrize("m, n, d", [(1, 20, 33), (7, 65, 120), (103, 600, 1031)])
def test_bound_is_below_every_distance_and_close_to_it(coarse, rank, m, n, d, monkeypatch):
    monkeypatch.setattr(sketch, "SLICE", 50)
    points = low_rank(600, d) + 50
    coder = replace(sketch.sketches(points, 1)[-1], coarse=coarse)
    if rank:
        coder = replace(coder, basis=sketch._basis(points - coder.centre, rank))
    queries = points[:m] + torch.logspace(-7, 0, m)[:, None] * torch.randn(m, d)
    own, codes = (coder.encode(x, Buffers(), references=x is not queries) for x in (queries, points[:n]))
    bounds = (torch.from_numpy(coder.bounds(own, codes, Buffers())).int() << 16 * coarse).view(torch.float32)
    squares = (all_distances(queries, points[:n]) * coder.scale) ** 2
    assert (bounds <= squares).all()
    assert bounds.sum() > 0.9 * squares.sum()


def test_rounding_that_all_points_one_way_hides_no_neighbour(coarse):
    """One large feature makes the unit 1. The nearest reference rounds away from the query in all others."""
    reference, query = torch.ones(64, 64).tril()[10:30], torch.full((1, 64), 0.49)
    reference[-1] = 0.51
    reference[:, 0] = query[0, 0] = 127
    assert_exact(query, torch.cat([reference, -reference]), 1)


def test_extreme_codes_of_many_features_do_not_overflow(coarse):
    signs = torch.randn(1, 140_000).sign()
    reference = torch.cat([signs, -signs]).repeat(10, 1) * torch.linspace(1, 2, 20)[:, None]
    assert_exact(1.4 * signs, reference, 2)


def test_blocks_tiles_and_class_pairs(coarse, monkeypatch):
    monkeypatch.setattr(neighbour_search, "CODE_BYTES", 20_000)
    monkeypatch.setattr(neighbour_search, "TILE_BYTES", 3_000)
    queries, reference, labels = torch.randn(25, 40), torch.randn(900, 40), torch.arange(900) // 180
    pairs = torch.rand(25, 5).argsort(1)[:, :2]
    found = Search(queries, 12, Buffers(), pairs)
    for block, classes in zip(reference.split([5, 500, 395]), labels.split([5, 500, 395]), strict=True):
        found.add(block, classes)
    assert torch.equal(found.finish()[1], both_lists(queries, reference, labels, pairs, 12))


def test_reduced_precision_settings_are_ignored_and_restored(monkeypatch):
    """Few processors honour the switch for bfloat16, so the products also report how it stands."""
    reference = torch.randn(2, 32)[torch.arange(3000) % 2] * 30 + torch.randn(3000, 32)
    matmul, multiply, seen = torch.backends.mkldnn.matmul, torch.mm, set()

    def reporting(*factors, **options):
        seen.add((matmul.fp32_precision, torch.is_autocast_enabled("cpu")))
        return multiply(*factors, **options)

    monkeypatch.setattr(torch, "mm", reporting)
    try:
        matmul.fp32_precision = "bf16"
        with torch.autocast("cpu"):
            assert_exact(reference[:64] + 0.1, reference, 5)
        assert matmul.fp32_precision == "bf16" and seen == {("ieee", False)}
    finally:
        matmul.fp32_precision = "none"


def test_other_forms_of_input():
    reference = torch.randn(60, 6, 4).half().transpose(1, 2).requires_grad_()
    distances, indices = neighbours(reference[:3].detach().numpy(), reference, 1)
    assert indices.tolist() == [[0], [1], [2]] and not distances.any()
    assert neighbours(reference[:0], reference, 4)[1].shape == (0, 4)


@pytest.mark.parametrize(
    "queries, reference, k, message",
    [
        (torch.ones(2, 3), torch.ones(5, 3), 6, "only 5 references"),
        (torch.ones(2, 3), torch.ones(5, 3), 0, "at least 1"),
        (torch.ones(2, 3), torch.ones(5, 4), 1, "same layer"),
        (torch.ones(2, 3), torch.ones(5, 3).long(), 1, "floating point"),
        (torch.ones(2, 1), torch.tensor([[0], [math.nan]]), 1, "reference has NaN"),
        (torch.ones(2, 1), torch.tensor([[0], [math.inf]]), 1, "reference has NaN"),
        (torch.tensor([[math.nan]]), torch.ones(2, 1), 1, "queries has NaN"),
        (torch.ones(2, 1), torch.tensor([[1e200], [-1e200]], dtype=torch.float64), 1, "overflow"),
    ],
)
def test_bad_input_is_refused(queries, reference, k, message):
    with pytest.raises(AdvgeomError, match=message):
        neighbours(queries, reference, k)
