import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulated_device import simulated

from advgeom import AdvgeomError
from advgeom.manifold import cpu_search, device_search, neighbour_search, neighbours, sketch
from advgeom.manifold._kernels.codes import AVAILABLE
from advgeom.manifold.buffers import Buffers
from advgeom.manifold.device_search import DeviceSearch
from advgeom.manifold.neighbour_search import new_search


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


INT8 = pytest.param("int8", marks=pytest.mark.skipif(not AVAILABLE, reason="the int8 kernel needs AVX2"))


@pytest.fixture(params=["float32", INT8, "tensors"])
def kind(request, monkeypatch):
    """Force each kind of search, whatever the size of the job and its device would choose."""
    monkeypatch.setattr(sketch, "AVAILABLE", request.param == "int8")
    monkeypatch.setattr(sketch, "was_compiled", lambda kernel: True)
    monkeypatch.setattr(sketch, "SECOND_BOUND_FEATURES", 0)
    if request.param == "tensors":
        monkeypatch.setattr(neighbour_search, "CpuSearch", lambda *given, buffers: DeviceSearch(*given))
    return request.param


@given(n=st.integers(1, 400), d=st.integers(1, 70), share=st.floats(0, 1), levels=st.integers(1, 4))
def test_ties_go_to_the_lower_index(n, d, share, levels):
    torch.manual_seed(n)
    queries, reference = (torch.randint(levels, (rows, d)).float() for rows in (9, n))
    assert_exact(queries, reference, max(1, int(share * n)))


@pytest.mark.parametrize("offset, scale", [(0, 1), (1e4, 1), (0, 1e-30), (0, 1e30), (-3e6, 1)])
def test_offset_and_scale_do_not_matter(kind, offset, scale):
    reference = torch.randn(1500, 48) * scale + offset
    assert_exact(torch.cat([reference[:5], torch.randn(20, 48) * scale + offset]), reference, 10)


def test_duplicates_tie_exactly(kind):
    assert_exact(torch.randn(30, 77), torch.randn(40, 77)[torch.randint(40, (600,))], 37)


def test_tight_distant_clusters_and_huge_outliers(kind):
    centres = 1000 * torch.randn(3, 40)
    reference = centres[torch.arange(2400) % 3] + 0.01 * torch.randn(2400, 40)
    reference[1001:1004] = 1e25 * torch.randn(3, 40)
    assert_exact(torch.cat([centres, reference[1001:1004]]), reference, 2)
    assert_exact(centres, reference, 20)


def test_a_loose_bound_costs_no_neighbour_of_any_class_or_of_a_pair(monkeypatch):
    monkeypatch.setattr(cpu_search, "QUEUE", 2000)
    monkeypatch.setattr(cpu_search, "CACHE_BYTES", 1000)
    queries, reference, labels = torch.randn(40, 24), torch.randn(3000, 24), torch.arange(3000) % 7
    pairs = torch.rand(40, 7).argsort(1)[:, :2]
    found = new_search(queries, 9, 3000, Buffers(), pairs)
    fine = sketch.sketches(reference, 40, 3000, 9)[-1]
    found.sketches = [replace(fine, basis=torch.eye(24)[:rank]) for rank in (18, 4)]
    for block, classes in zip(reference.split(2000), labels.split(2000), strict=True):
        found.add(block, classes)
    assert torch.equal(found.finish().indices.long(), both_lists(queries, reference, labels, pairs, 9))


def test_double_precision_resolves_what_single_cannot(kind):
    reference = (1 + 1e-11 * torch.randn(500, 40, dtype=torch.float64)) * torch.randn(40)
    assert_exact(reference[:9], reference, 5)


@pytest.mark.parametrize("kind", ["float32", INT8], indirect=True)
def test_low_rank_shortlist_is_exact_also_for_queries_off_the_subspace(kind, monkeypatch):
    monkeypatch.setattr(sketch, "FINE_BASIS_REPAID", 0)
    monkeypatch.setattr(sketch, "COARSE_BASIS_REPAID", 0)
    monkeypatch.setattr(cpu_search, "QUEUE", 50)
    monkeypatch.setattr(cpu_search, "CACHE_BYTES", 1000)
    reference, queries = low_rank(8200), low_rank(390)
    queries[::10] = 30 * torch.randn(39, 512)
    assert sketch.sketches(reference, len(queries), 8200, 15)[0].basis is not None
    assert sketch.sketches(torch.randn(8200, 512), len(queries), 8200, 15)[0].basis is None
    assert_exact(queries, reference, 15)


@pytest.mark.parametrize("kind", ["float32", INT8], indirect=True)
@pytest.mark.parametrize("rank", [None, 8])
@pytest.mark.parametrize("m, n, d", [(1, 20, 33), (7, 65, 120), (103, 600, 1031)])
def test_bound_is_below_every_distance_and_close_to_it(kind, rank, m, n, d, monkeypatch):
    monkeypatch.setattr(sketch, "SLICE", 50)
    points = low_rank(600, d) + 50
    coarse = kind == "int8"
    coder = replace(sketch.sketches(points, 1, 600, 1)[-1], coarse=coarse)
    if rank:
        coder = replace(coder, basis=sketch._basis(points - coder.centre, rank))
    queries = points[:m] + torch.logspace(-7, 0 if rank else 2, m)[:, None] * torch.randn(m, d)
    own, codes = (coder.encode(x, Buffers(), references=x is not queries) for x in (queries, points[:n]))
    bounds = (torch.from_numpy(coder.bounds(own, codes, Buffers())).int() << 16 * coarse).view(torch.float32)
    squares = (all_distances(queries, points[:n]) * coder.scale) ** 2
    assert (bounds <= squares).all()
    assert bounds.sum() > 0.9 * squares.sum()


@pytest.mark.parametrize("kind", [INT8], indirect=True)
def test_the_bound_for_a_far_query_errs_in_proportion_to_the_references_length(kind):
    points, queries = torch.randn(100, 1024), 100 * torch.randn(20, 1024)
    coder = sketch.sketches(points, 20, 100, 1)[0]
    own, codes = (coder.encode(x, Buffers(), references=x is points) for x in (queries, points))
    bounds = (torch.from_numpy(coder.bounds(own, codes, Buffers())).int() << 16).view(torch.float32)
    shares = bounds / (all_distances(queries, points) * coder.scale) ** 2
    assert shares.min() > 0.991 and shares.max() <= 1  # The 16 bits of a bound alone lose up to 0.8%.


def test_rounding_that_all_points_one_way_hides_no_neighbour(kind):
    """One large feature makes the unit 1. The nearest reference rounds away from the query in all others."""
    reference, query = torch.ones(64, 64).tril()[10:30], torch.full((1, 64), 0.49)
    reference[-1] = 0.51
    reference[:, 0] = query[0, 0] = 127
    assert_exact(query, torch.cat([reference, -reference]), 1)


def test_codes_at_both_ends_of_their_range_do_not_saturate(kind):
    signs = torch.randn(40, 1).sign().expand(40, 64)
    reference = torch.cat([signs, -signs]) * torch.linspace(1, 2, 80)[:, None]
    assert_exact(1.4 * signs[:9], reference, 3)


def test_extreme_codes_of_many_features_do_not_overflow(kind):
    signs = torch.randn(1, 140_000).sign()
    reference = torch.cat([signs, -signs]).repeat(10, 1) * torch.linspace(1, 2, 20)[:, None]
    assert_exact(1.4 * signs, reference, 2)


def test_blocks_tiles_and_class_pairs(kind, monkeypatch):
    monkeypatch.setattr(cpu_search, "CODE_BYTES", 20_000)
    monkeypatch.setattr(cpu_search, "TILE_BYTES", 3_000)
    monkeypatch.setattr(device_search, "TILE_VALUES", 10_000)
    queries, reference, labels = torch.randn(25, 40), torch.randn(900, 40), torch.arange(900) // 180
    pairs = torch.rand(25, 5).argsort(1)[:, :2]
    found = new_search(queries, 12, 900, Buffers(), pairs)
    for block, classes in zip(reference.split([5, 500, 395]), labels.split([5, 500, 395]), strict=True):
        found.add(block, classes)
    assert torch.equal(found.finish().indices.long(), both_lists(queries, reference, labels, pairs, 12))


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


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_points_on_a_gpu_are_searched_there(device):
    queries, reference = (torch.randint(3, (rows, 50)).float() for rows in (9, 300))  # many ties
    with simulated(device):
        distances, indices = neighbours(queries.to(device), reference.to(device), 20)
        assert distances.device.type == indices.device.type == device
        with pytest.raises(AdvgeomError, match="reference has NaN"):
            neighbours(queries.to(device), reference.log().to(device), 1)
    torch.testing.assert_close((distances, indices), neighbours(queries, reference, 20))


@pytest.mark.parametrize("kind", [INT8], indirect=True)
def test_only_a_large_search_compiles_the_int8_kernel(kind, monkeypatch):
    monkeypatch.setattr(sketch, "was_compiled", lambda kernel: False)
    block = torch.randn(50, 1000)
    sizes = (10, 60_000), (4000, 4000), (1000, 60_000)
    assert [sketch.sketches(block, *size, 100)[0].coarse for size in sizes] == [False, False, True]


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
