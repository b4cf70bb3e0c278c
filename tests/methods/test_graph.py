"""The graph methods. Each recall test checks that no fallback scan answered in their place."""

import numpy as np
import pytest
from reference import METRICS, build_index, make_rows_and_queries, measure_recall

import leveret as lv
from leveret.index.calibration import Calibration

ROWS, QUERIES = make_rows_and_queries(20_000, 1500, dim=64)


@pytest.fixture(scope="module", params=METRICS)
def index(request):
    return build_index(ROWS, request.param)


def measure_graph_recall(index, rows, queries, effort=None, method="graph"):
    """Return the recall of single queries, after asserting that their plan runs `method`."""
    description = index.describe()
    if effort is None:
        assert description["search_plan"]["method"] == method
    else:  # An explicit effort always runs a calibrated method.
        assert description["method"] == method and description["recall_curve"]
    return measure_recall(index, rows, queries, effort=effort)


def test_the_measured_curve_predicts_recall_on_unseen_queries(index):
    curve = index.describe()["recall_curve"][10]
    assert curve[0]["recall"] < 0.97 and curve[-1]["recall"] > 0.99
    for point in curve[::2]:
        recall = measure_graph_recall(index, ROWS, QUERIES, effort=point["effort"])
        assert recall == pytest.approx(point["recall"], abs=0.02)


def test_recall_meets_the_target_with_little_excess(index):
    assert 0.95 <= measure_graph_recall(index, ROWS, QUERIES) <= 0.975


def test_a_traversal_reads_a_small_fraction_of_the_index(index):
    _, cost = index._snapshot.data.calibration.estimate_effort(10, 0.95)
    assert cost < index.describe()["bytes"]["codes"] / 20


@pytest.mark.parametrize("k", [1, 16, 17, 200])
def test_results_do_not_depend_on_the_batch_size(index, k):
    expected = [index.search(query, k, effort=2 * k + 20).ids for query in QUERIES[:131]]
    for batch_size in (2, 3, 131):
        batch_ids = index.search(QUERIES[:batch_size], k, effort=2 * k + 20, threads=1).ids
        assert np.array_equal(batch_ids, expected[:batch_size])


def test_recall_holds_when_ties_overflow_the_candidate_list():
    rows = ROWS[:6000].copy()
    rows[:3000] = rows[0] + np.random.default_rng(0).normal(0, 4e-3 * ROWS.std(), (3000, 64))
    index = build_index(rows, "euclidean", "graph")
    assert measure_graph_recall(index, rows, rows[:50] + np.float32(1e-4), effort=5000) >= 0.99


@pytest.mark.parametrize("method", ["graph", "hnsw"])
@pytest.mark.parametrize("norm_sigma", [0.15, 1])
def test_under_dot_small_norms_do_not_displace_edges_to_large_norms(method, norm_sigma):
    rng = np.random.default_rng(0)
    rows = ROWS[:8000] - ROWS.mean(axis=0) + ROWS.std() * rng.standard_normal((8000, 64))
    rows = (rows * rng.lognormal(0, norm_sigma, (8000, 1))).astype(np.float32)
    rows[::20] *= 0.3
    index = build_index(rows[:7000], "dot", method)
    for batch in np.split(rows[7000:7900], 3):
        index.add(batch)
    assert measure_graph_recall(index, rows[:7900], rows[7900:], 150, method) >= 0.9


@pytest.mark.parametrize("degree", [16, 64])
def test_recall_holds_at_other_degrees(degree):
    index = build_index(ROWS[:6000], method=lv.Graph(degree))
    assert index.describe()["settings"] == {"degree": degree}
    assert measure_graph_recall(index, ROWS[:6000], QUERIES[:300], effort=1000) >= 0.97


def test_low_rank_rows_get_projected_edge_codes():
    rows, queries = make_rows_and_queries(10_000, dim=1000)
    index = build_index(rows, "cosine")
    assert index.describe()["bytes"]["graph"] / len(rows) < 32 * 1000 / 8 / 3
    assert measure_graph_recall(index, rows, queries, effort=1000) >= 0.98


def test_calibration_on_out_of_distribution_queries_restores_recall_across_a_rebuild(tmp_path):
    sample, queries = np.split(np.random.default_rng(0).standard_normal((2000, 64), np.float32), 2)
    index = build_index(ROWS[:12_000], "cosine", audit="off")
    effort = index.describe()["search_plan"]["effort"]
    assert measure_graph_recall(index, ROWS[:12_000], queries, effort) < 0.92
    index.calibrate(sample)
    assert measure_graph_recall(index, ROWS[:12_000], queries) >= 0.95
    index.save(tmp_path / "index")
    index = lv.load(tmp_path / "index")
    index.add(ROWS[12_000:])
    assert measure_graph_recall(index, ROWS, queries) >= 0.95


def test_calibrate_requires_rows_and_enough_queries():
    with pytest.raises(lv.InputError, match="add rows before"):
        lv.Index("dot").calibrate(QUERIES)
    with pytest.raises(lv.InputError, match="at least 50 queries, not 3"):
        build_index(ROWS[:10]).calibrate(QUERIES[:3])


def test_effort_is_extrapolated_only_from_a_curve_that_already_reaches_high_recall():
    table = [[1, 1, 0.9, 0.9, 10], [1, 100, 0.999, 0.999, 1000], [100, 400, 0.99, 0.99, 100]]
    calibration = Calibration(np.array(table, float).ravel())
    assert calibration.estimate_effort(1, 0.99) == pytest.approx((10, 100))
    assert calibration.estimate_effort(10, 0.99) == pytest.approx((np.sqrt(10 * 400), 100))
    assert calibration.estimate_effort(1, 0.5) == pytest.approx((1, 10))
    assert calibration.estimate_effort(1, 0.9999) == pytest.approx((1000, 10_000))
    assert calibration.estimate_effort(1, 1) is None
    assert Calibration(np.array(table[0], float)).estimate_effort(1, 0.91) is None
    assert calibration.estimate_effort(101, 0.5) is None
