"""Data on which other libraries return wrong results."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from plan_checks import (
    assert_meets_target,
    assert_method_meets_target,
    get_expected_plan,
    get_planned_method,
)
from reference import (
    METHODS,
    METRICS,
    build_index,
    compute_all_distances,
    compute_recall,
    list_pairings,
    make_embeddings,
    make_rows_and_queries,
    measure_recall,
    search_each,
)

DISTORTIONS = {
    "1e-15": lambda x: x * 1e-15,
    "1e15": lambda x: x * 1e15,
    "1e-30": lambda x: x * 1e-30,
    "1e30": lambda x: x * 1e30,
    "offset": lambda x: x + 1000,
    "wide column": lambda x: x * np.r_[1000, np.ones(47)],
    "constant columns": lambda x: np.where(np.arange(48) % 2, x, 7),
    "outlier": lambda x: np.vstack([np.full((1, 48), 1e30), x]),
}
every_method = pytest.mark.parametrize("method", METHODS)


@every_method
def test_distances_far_from_the_origin_do_not_cancel(method):
    rows = np.repeat(1e6 + np.arange(4.0)[:, None], 64, axis=1)
    index = build_index(rows, method=method)
    assert index.search(rows[0], 4).distances.tolist() == [0, 8, 16, 24]
    assert (index.search(np.tile(rows[0], (4096, 1)), 4).distances == [0, 8, 16, 24]).all()


@every_method
@pytest.mark.parametrize("distortion", DISTORTIONS)
def test_badly_scaled_data_meets_the_target(method, distortion):
    rows, queries = np.split(
        DISTORTIONS[distortion](make_embeddings(6400)).astype(np.float32), [6000]
    )
    index = build_index(rows, method=method)
    is_scanned = (method, distortion) == ("lsh", "wide column")  # calibration falls short
    assert_method_meets_target(index, rows, queries, method, is_scanned)


@pytest.mark.parametrize(("metric", "method"), list_pairings(METRICS))
def test_queries_of_extreme_norm_get_true_distances(method, metric):
    rows, queries = make_rows_and_queries(2000, 5)
    index = build_index(rows, metric, method)
    assert index.describe()["method"] == method
    effort = 1e5 if method in ("forest", "lsh") else 500
    for scaled in (queries * np.float32(1e30), queries * np.float32(1e-30), queries * 0):
        assert compute_recall(index.search(scaled, recall=1), rows, scaled, metric, 10) == 1
        assert compute_recall(index.search(scaled, effort=effort), rows, scaled, metric, 10) >= 0.94


@pytest.mark.parametrize(("metric", "method"), list_pairings(["cosine"]))
def test_zero_rows_are_at_cosine_distance_one_and_hide_no_neighbor(metric, method):
    rows = make_embeddings(10_000)
    rows[::100] = 0
    index = build_index(rows, metric, method)
    assert get_planned_method(index) == get_expected_plan(method)
    nonzero = np.arange(1, 10_000, 20)
    assert (search_each(index, rows[nonzero], 10)[0][:, 0] == nonzero).mean() >= 0.99
    assert index.search(rows[0], 5).distances.tolist() == [1] * 5
    all_results = index.search(rows[1], 10_000)
    assert (all_results.distances[all_results.ids % 100 == 0] == 1).all()


def test_a_zero_row_is_nearer_than_a_row_at_an_obtuse_angle():
    assert build_index([[-1, 0.1], [0, 0], [-1, 3]], "cosine").search([1, 0], 1).ids.tolist() == [1]


@pytest.mark.parametrize(("metric", "method"), [*list_pairings(["euclidean"]), ("cosine", "graph")])
def test_thousands_of_duplicates_are_found_and_hide_no_neighbor(method, metric):
    distinct, queries = make_rows_and_queries(10_006, 400)
    duplicated = distinct[:6]
    rows = np.vstack([distinct[6:], np.repeat(duplicated, 5000, 0)])
    rows = np.random.default_rng(0).permutation(rows)
    index = build_index(rows, metric, method)
    for k in (10, 100):
        ids, distances = search_each(index, duplicated, k)
        assert (distances == 0).all()
        assert (np.diff(np.sort(ids)) > 0).all()
    is_scanned = method == "forest"  # its calibrated cost exceeds a scan's
    assert_method_meets_target(index, rows, queries, method, is_scanned)


@every_method
def test_an_index_of_one_repeated_row_returns_distinct_ids(method):
    ids, distances = build_index(np.ones((3000, 8)), method=method).search(np.ones(8), 50)
    assert len(set(ids)) == 50
    assert not distances.any()


@pytest.mark.parametrize("method", ["auto", "graph"])
def test_tied_values_in_one_dimension_get_exact_results(method):
    rng = np.random.default_rng(0)
    rows = np.where(
        rng.random((300_000, 1)) < 0.98,
        rng.integers(0, 9, (300_000, 1)),
        rng.random((300_000, 1)) * 9,
    )
    rows, queries = rows.astype(np.float32), np.float32([[0], [3], [4.5], [7.001], [-5]])
    index = build_index(rows, method=method, recall=0.95 if method == "auto" else 1)
    assert get_planned_method(index) == ("kdtree" if method == "auto" else "scan")
    assert measure_recall(index, rows, queries) == 1


@pytest.mark.parametrize(("metric", "method"), list_pairings(["dot"]))
def test_dot_with_very_different_norms_meets_the_target(metric, method):
    rows, queries = make_rows_and_queries(10_000)
    rows = (rows * np.geomspace(0.01, 100, len(rows))[:, None]).astype(np.float32)
    index = build_index(rows, metric, method)
    is_scanned = method == "lsh"  # calibration falls short
    assert_method_meets_target(index, rows, queries, method, is_scanned)


class ClusterCase(NamedTuple):
    method: str
    cluster_count: int
    separation: int
    expected_plan: str


CLUSTER_CASES = [
    ClusterCase("auto", 10, 10, "graph"),
    ClusterCase("auto", 10, 1000, "scan"),  # the graph's codes are too coarse for these clusters
    ClusterCase("hnsw", 10, 1000, "hnsw"),
    ClusterCase("auto", 400, 10, "graph"),
    *(ClusterCase(method, 400, 10, method) for method in ("hnsw", "forest", "lsh")),
]


@pytest.fixture(scope="module", params=CLUSTER_CASES, ids=lambda case: "-".join(map(str, case[:3])))
def clusters(request):
    """Distant clusters of 20,000 rows in all, and their recalls on 4,000 queries in all."""
    case, rng = request.param, np.random.default_rng(0)
    centers = case.separation * rng.standard_normal((case.cluster_count, 1, 48))
    offsets = make_embeddings(24_000).reshape(case.cluster_count, -1, 48)
    row_offsets, query_offsets = np.split(offsets, [20_000 // case.cluster_count], axis=1)
    rows = (centers + row_offsets).astype(np.float32)
    index = build_index(rows.reshape(-1, 48), method=case.method)

    def measure_recall(cluster, offsets):
        queries = (centers[cluster] + offsets).astype(np.float32)
        distances = compute_all_distances(rows[cluster], queries, "euclidean")
        expected = np.argpartition(distances, 10)[:, :10] + cluster * rows.shape[1]
        return (search_each(index, queries)[0][:, :, None] == expected[:, None]).any(axis=2).mean()

    recalls = [measure_recall(*each) for each in enumerate(query_offsets)]
    return SimpleNamespace(
        case=case,
        index=index,
        recalls=recalls,
        query_offsets=query_offsets,
        measure_recall=measure_recall,
    )


def test_distant_clusters_meet_the_target_on_average(clusters):
    assert get_planned_method(clusters.index) == clusters.case.expected_plan
    assert np.mean(clusters.recalls) >= 0.94


def test_every_distant_cluster_meets_the_target(clusters):
    """A cluster's own queries are a noisy sample, so the worst clusters get 3,600 new ones."""
    worst_recall = 1
    for cluster in np.argsort(clusters.recalls, kind="stable")[:5]:
        offsets = np.delete(clusters.query_offsets, cluster, axis=0).reshape(-1, 48)[:3600]
        worst_recall = min(worst_recall, clusters.measure_recall(cluster, offsets))
    assert worst_recall >= 0.94


@pytest.mark.parametrize("method", ["auto", "hnsw"])
def test_a_small_cluster_far_from_a_large_one_is_reached(method):
    rows, queries = make_rows_and_queries(40_000, 200)
    for cluster in range(20):
        shift = 20 * np.random.default_rng(cluster).standard_normal(48).astype(np.float32)
        rows[60 * cluster : 60 * (cluster + 1)] += shift
        queries[10 * cluster : 10 * (cluster + 1)] += shift
    expected_plan = "graph" if method == "auto" else method
    assert_meets_target(build_index(rows, method=method), rows, queries, expected_plan)


def test_isotropic_gaussian_data_meets_the_target():
    points = np.random.default_rng(0).standard_normal((10_400, 128), np.float32)
    rows, queries = np.split(points, [10_000])
    assert_meets_target(build_index(rows), rows, queries, "graph")
