"""The lean layout of the graph. Each recall test checks that the graph answers, and not a scan."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from reference import (
    METRICS,
    assert_same,
    build_index,
    compute_recall,
    make_embeddings,
    make_rows_and_queries,
    measure_recall,
    search_each,
)

import leveret as lv
from leveret.index.ground_truth import QuerySet, iter_reference_search
from leveret.index.ladder import run_to_completion
from leveret.kernels.memory import is_on_disk
from leveret.serialization.records import from_tree, to_tree

ROWS, QUERIES = make_rows_and_queries(12_000, 600, dim=384)
LEAN = {"degree": 32, "layout": "lean"}


def build_lean_index(rows, metric="euclidean", **options):
    """Build within the size of the lean graph and a margin for updates."""
    memory = len(rows) * (rows.shape[1] // 2 + 330) + 200 * rows.shape[1]
    index = build_index(rows, metric, "graph", memory=memory, **options)
    assert index.describe()["settings"] == LEAN
    return index


def measure_live_recall(index, rows, live, queries, **options):
    ids, distances = search_each(index, queries, **options)
    assert np.isin(ids, live).all()
    return compute_recall(
        (live.searchsorted(ids), distances), rows[live], queries, index.metric, 10
    )


@pytest.fixture(scope="module", params=METRICS)
def index(request):
    return build_index(ROWS, request.param, memory=int(0.3 * ROWS.nbytes))


def test_three_tenths_of_the_vectors_select_the_lean_graph(index):
    description = index.describe()
    assert (description["method"], description["settings"]) == ("graph", LEAN)
    assert description["vectors"] == "disk"
    assert description["bytes"]["total"] <= 0.3 * ROWS.nbytes


@pytest.mark.parametrize(("k", "target"), [(1, 0.9), (10, 0.95), (10, 0.99), (60, 0.9)])
def test_recall_meets_its_target(index, k, target):
    assert index.describe(k, target)["search_plan"]["method"] == "graph"
    assert measure_recall(index, ROWS, QUERIES, k, recall=target) >= target - 0.015


def test_results_do_not_depend_on_the_batch_or_on_a_round_trip(index, tmp_path):
    expected = search_each(index, QUERIES[:131], effort=40)
    index.save(tmp_path / "index")
    for subject in (index, lv.load(tmp_path / "index", mmap=True)):
        assert_same(subject.search(QUERIES[:131], effort=40), expected)
    assert measure_recall(index, ROWS, QUERIES[:5], recall=1) == 1


@pytest.mark.parametrize("step", [2, 50])
def test_filters_meet_the_target(index, step):
    allowed = np.arange(0, len(ROWS), step)
    allow = index.filter(allowed)
    assert measure_live_recall(index, ROWS, allowed, QUERIES[:200], allow=allow) >= 0.94
    assert measure_live_recall(index, ROWS, allowed, QUERIES[:50], allow=allow, effort=300) >= 0.9


def test_the_reference_of_an_audit_is_nearly_exact(index):
    data, queries = index._snapshot.data, QUERIES[:40]
    steps = iter_reference_search(
        QuerySet.from_queries(queries, 1), data.rows, data.search_index, 10, 1e6
    )
    exact = index.search(queries, recall=1).distances
    assert np.isclose(run_to_completion(steps).distances, exact, 1e-5).mean() >= 0.995


def test_queries_unlike_the_rows_meet_the_target(index):
    queries = np.random.default_rng(0).standard_normal((400, 384), np.float32)
    assert compute_recall(index.search(queries), ROWS, queries, index.metric, 10) >= 0.93


@pytest.mark.parametrize("dim", [96, 130, 400, 800, 1200])
def test_any_dimension_reaches_a_high_recall(dim):
    rows, queries = make_rows_and_queries(1500, 100, dim)
    index = build_index(rows, method="graph", memory=1500 * (dim * 3 // 4 + 260) + 200 * dim)
    assert index.describe()["settings"] == LEAN
    assert measure_recall(index, rows, queries, effort=1e5) >= 0.98


@pytest.mark.parametrize("metric", METRICS)
def test_recall_holds_through_adds_deletes_and_saves(metric):
    rows = ROWS[:5800].copy()
    index = build_lean_index(rows[:5000], metric)
    effort = index.describe()["search_plan"]["effort"]
    rows[5000:5020] = rows[100:120]
    for start, stop in [(5000, 5100), (5100, 5500), (5500, 5790), (5790, 5800)]:
        index.add(rows[start:stop])
    assert index._snapshot.data.built_row_count == 5000  # so the rows were inserted
    deleted = np.r_[0:5800:12, 101, 5002]
    index.delete(deleted)
    live, queries = (
        np.setdiff1d(np.arange(5800), deleted),
        np.vstack([QUERIES[:300], rows[5000:5300]]),
    )
    for subject in (index, pickle.loads(pickle.dumps(index))):
        assert subject.describe()["settings"] == LEAN
        assert subject.describe()["bytes"]["total"] <= subject.describe()["memory"]
        assert measure_live_recall(subject, rows, live, queries, effort=effort) >= 0.94


def test_duplicates_share_a_node_and_are_all_found():
    rows = ROWS[:3000].copy()
    rows[[500, 1500, 2500]] = rows[7]
    index = build_lean_index(rows)
    index.add(np.vstack([rows[7], ROWS[3000:3100]]))
    assert index._snapshot.data.search_index.graph.next_duplicate[2500] == 3000
    index.delete(7)
    assert sorted(index.search(rows[7], 4, effort=30).ids) == [500, 1500, 2500, 3000]


def test_no_code_of_a_deleted_row_is_stored():
    index = build_lean_index(ROWS[:5000])
    graph = index._snapshot.data.search_index.graph
    deleted = np.r_[graph.router.entry_points.targets[:5].ravel(), 0:5000:50]
    nodes = graph.nodes
    patterns = [*nodes.record_matrix[deleted, 128:], *nodes.sign_matrix[deleted, :28]]
    index.delete(nodes.rows[deleted])
    payload = pickle.dumps(index)
    assert not any(pattern.tobytes() in payload for pattern in patterns)
    router = pickle.loads(payload)._snapshot.data.search_index.graph.router
    assert not np.array_equal(
        router.entry_points.data[128:896], graph.router.entry_points.data[128:896]
    )
    assert not np.array_equal(router.centroids.data, graph.router.centroids.data)


@pytest.mark.parametrize("part", ["row", "repeated row", "edge", "routed point", "group"])
def test_an_index_out_of_range_is_rejected(index, part):
    data = pickle.loads(pickle.dumps(index))._snapshot.data
    graph = data.search_index.graph
    array = {
        "edge": graph.adjacency.targets,
        "routed point": graph.router.entry_points.targets,
        "group": graph.router.centroids.targets,
    }.get(part, graph.nodes.rows)
    array[-1] = array[0] if part == "repeated row" else len(ROWS)
    with pytest.raises(ValueError, match="inconsistent"):
        from_tree(type(data), to_tree(replace(data)))


def test_a_build_with_its_tables_on_disk_gives_the_same_graph(monkeypatch):
    expected = build_lean_index(ROWS[:3000]).search(QUERIES, effort=10)
    monkeypatch.setattr("leveret.index.build._MAX_TEMPORARY_CODE_BYTES", 0)
    index = build_lean_index(ROWS[:3000])
    assert not is_on_disk(index._snapshot.data.search_index.graph.nodes.records)
    assert_same(index.search(QUERIES, effort=10), expected)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_auto_is_lean_for_wide_rows_unless_they_are_tightly_clustered(is_clustered):
    rng = np.random.default_rng(0)
    points = make_embeddings(8300, 512) + 0.7 * rng.standard_normal((8300, 512), np.float32)
    if is_clustered:
        points = points[rng.integers(0, 700, 8300)] + 0.1 * points
    index = build_index(points[:8000], "cosine")
    index.add(points[8000:8200])
    description = index.describe()
    assert description["settings"] == ({"degree": 32} if is_clustered else LEAN)
    assert description["bytes"]["codes"] > 8200 * 512  # so that exact scans stay fast
    assert measure_recall(index, points[:8200], points[8200:], effort=1000) >= 0.95
