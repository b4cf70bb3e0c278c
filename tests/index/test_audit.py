"""The recall target on queries that are unlike the rows: the stopping rule and the audit."""

import gc
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    assert_same,
    build_index,
    compute_overlap,
    compute_recall,
    convert_for_metric,
    make_embeddings,
    search_each,
)

import leveret as lv
from leveret.index import query_stream
from leveret.index.audit import describe_audit
from leveret.index.ground_truth import QuerySet, iter_reference_search
from leveret.index.ladder import make_policy, run_to_completion
from leveret.index.request import SearchRequest
from leveret.index.stopping_rule import MAX_LEVEL

ROW_COUNT, DIM, MIN_RECALL = 20_000, 64, 0.935


def make_topics(count, topics, seed=0):
    """Return rows in clusters that overlap, as those of text embeddings do."""
    rng, points = np.random.default_rng(seed), np.empty((count, DIM), np.float32)
    for topic, indices in zip(
        topics, np.array_split(rng.permutation(count), len(topics)), strict=True
    ):
        center = 0.7 * np.random.default_rng([1, topic]).standard_normal(DIM)
        points[indices] = center + make_embeddings(len(indices), DIM, topic)
    return points


ROWS, HELD_OUT = np.split(make_topics(ROW_COUNT + 2000, range(100)), [ROW_COUNT])
SOURCES = ROWS[np.random.default_rng(2).integers(ROW_COUNT, size=(8, 800))]
FAMILIES = {
    "mean of 8": SOURCES.mean(axis=0),
    "a - b + c": SOURCES[0] - SOURCES[1] + SOURCES[2],
    "noise": np.random.default_rng(3).standard_normal((800, DIM), np.float32),
}
MEANS = FAMILIES["mean of 8"]


@cache
def pickle_index(metric, method, **options):
    return pickle.dumps(build_index(convert_for_metric(metric, ROWS), metric, method, **options))


def load_index(metric="euclidean", method="graph", **options):
    """Return an index that has not been searched."""
    return pickle.loads(pickle_index(metric, method, **options))


def get_recall(result, queries, metric="euclidean", rows=ROWS):
    if metric != "euclidean":
        return compute_recall(result, rows, queries, metric, result[0].shape[1])
    rows, queries, k = rows - np.float64(rows[1]), queries - np.float64(rows[1]), result[0].shape[1]
    scores = (rows * rows).sum(axis=1) - 2 * queries @ rows.T  # much quicker than subtraction
    kth = np.partition(scores, k - 1)[:, k - 1 : k]
    return (np.take_along_axis(scores, result[0], 1) <= kth).mean()


def get_level(index, k=10):
    return index._snapshot.get_plan(SearchRequest(k)).default_searcher._stream.policy.level


def measure_calibrated_effort(index, queries, rows=ROWS):
    """Return the recall at the effort that suffices for held-out rows."""
    result = index.search(queries, effort=index.describe()["search_plan"]["effort"])
    return get_recall(result, queries, index.metric, rows)


@pytest.mark.parametrize(
    ("metric", "method", "family"),
    [
        *(("euclidean", "graph", family) for family in FAMILIES),
        ("cosine", "graph", "mean of 8"),
        ("dot", "graph", "noise"),
        *(("euclidean", method, "a - b + c") for method in ("hnsw", "forest", "lsh")),
        ("euclidean", "ivf", "mean of 8"),
        ("manhattan", "hnsw", "mean of 8"),
        ("hamming", "hnsw", "noise"),
    ],
)
def test_single_calls_and_a_batch_meet_the_target_with_no_history(metric, method, family):
    rows, queries = (convert_for_metric(metric, x) for x in (ROWS, FAMILIES[family]))
    index = load_index(metric, method)
    assert measure_calibrated_effort(index, queries, rows) < 0.92
    assert get_recall(search_each(index, queries), queries, metric, rows) >= MIN_RECALL
    batch_result = load_index(metric, method).search(queries[:200])
    assert get_recall(batch_result, queries[:200], metric, rows) >= MIN_RECALL


@pytest.mark.parametrize(("k", "target"), [(1, 0.95), (2, 0.9), (50, 0.99)])
def test_other_targets_and_small_batches_are_met(k, target):
    index = load_index()
    results = [index.search(batch, k, recall=target) for batch in np.split(MEANS, 160)]
    assert get_recall(list(map(np.vstack, zip(*results, strict=True))), MEANS) >= target - 0.015


@pytest.mark.parametrize("other", [HELD_OUT[:800], FAMILIES["a - b + c"]])
def test_each_of_two_alternating_families_meets_the_target(other):
    ids, distances = search_each(load_index(), np.stack([MEANS, other], 1).reshape(-1, DIM))
    assert get_recall((ids[::2], distances[::2]), MEANS) >= MIN_RECALL
    assert get_recall((ids[1::2], distances[1::2]), other) >= MIN_RECALL


def test_the_effort_falls_again_and_a_known_family_is_not_audited_again():
    index, expected = load_index(), search_each(load_index(), HELD_OUT[-200:])
    search_each(index, MEANS)
    raised_level, audit = get_level(index), index.describe()["audit"]
    assert raised_level > 0
    search_each(index, HELD_OUT[:400])
    assert get_level(index) == 0
    assert_same(search_each(index, HELD_OUT[-200:]), expected)
    search_each(index, MEANS[:200])
    assert get_level(index) == raised_level
    assert index.describe()["audit"]["query_count"] <= audit["query_count"] + 32


@pytest.mark.parametrize("k", [1, 2, 10, 20])
def test_queries_like_the_rows_keep_the_calibrated_effort(k):
    index = load_index()
    search_each(index, HELD_OUT, k)
    index.search(HELD_OUT, k)
    assert get_level(index, k) == 0
    assert len(index._snapshot.auditor.log.get_recalls()) <= 32


@pytest.mark.parametrize("audit", ["report", "off"])
def test_without_adapting_results_have_no_history_and_the_rule_still_protects_them(audit):
    index = load_index(audit=audit)
    expected = search_each(index, MEANS)
    assert get_recall(expected, MEANS) >= 0.9 > measure_calibrated_effort(index, MEANS) + 0.05
    index.search(FAMILIES["noise"])
    assert_same([array[::-1] for array in search_each(index, MEANS[::-1])], expected)
    assert (index.describe()["audit"]["query_count"] > 0) == (audit == "report")


@pytest.mark.parametrize("audit", ["adapt", "report"])
@pytest.mark.parametrize("queries", [HELD_OUT, FAMILIES["a - b + c"]])
def test_the_reported_interval_covers_the_true_recall(audit, queries):
    index = load_index(audit=audit)
    assert index.describe()["audit"] == {"query_count": 0, "recall": None, "interval": None}
    recall, report = get_recall(search_each(index, queries), queries), index.describe()["audit"]
    low, high = report["interval"]
    assert report["query_count"] >= 32
    assert low <= report["recall"] <= high < low + 0.15
    assert low - 0.01 <= recall <= high + 0.01
    assert json.loads(json.dumps(report))["interval"] == [low, high]


def test_one_call_runs_only_a_part_of_an_audit(monkeypatch):
    def record_step(*arguments):
        steps = original(*arguments)
        try:
            while True:
                step_costs[-1] += (cost := next(steps))
                yield cost
        except StopIteration as stop:
            return stop.value

    index, step_costs, original = load_index(), [], query_stream._iter_audit
    monkeypatch.setattr(query_stream, "_iter_audit", record_step)
    monkeypatch.setattr(query_stream, "_STEP_COST", 200_000)
    for query in MEANS[:300]:
        step_costs.append(0)
        index.search(query)
    assert index.describe()["audit"]["query_count"] >= 32
    assert max(step_costs[:-1]) < sum(step_costs) / 20


def test_queries_on_a_new_topic_or_a_deleted_region_meet_the_target():
    new_rows, new_queries = np.split(make_topics(2800, [100, 101]), [2000])
    index, rows = load_index(), np.vstack([ROWS, new_rows])
    for batch in np.split(new_rows, 40):
        index.add(batch)
    assert get_recall(search_each(index, new_queries), new_queries, rows=rows) >= MIN_RECALL
    deleted = np.flatnonzero(np.arange(2000) % 50) + ROW_COUNT
    index.delete(deleted)
    rows[deleted] = 1e3
    assert get_recall(search_each(index, new_queries), new_queries, rows=rows) >= MIN_RECALL


def test_filters_float64_queries_and_within_meet_the_target():
    index, rows = load_index(), np.where(np.arange(ROW_COUNT)[:, None] % 3, ROWS, 1e3)
    allow = index.filter(np.flatnonzero(np.arange(ROW_COUNT) % 3))
    assert get_recall(search_each(index, MEANS, allow=allow), MEANS, rows=rows) >= MIN_RECALL
    assert index.describe()["audit"]["query_count"] >= 64
    queries = MEANS.astype(np.float64) + 1e-9
    assert get_recall(search_each(index, queries), queries) >= MIN_RECALL
    radius = np.median(index.search(MEANS, 3, recall=1).distances)
    found, expected = (index.within(MEANS, radius, recall=recall) for recall in (None, 1))
    assert sum(len(hits.ids) for hits in found) >= MIN_RECALL * sum(len(h.ids) for h in expected)


def test_float64_rows_with_string_ids_meet_the_target():
    rows, queries = ROWS[:10_000].astype(np.float64) + 1e9, MEANS.astype(np.float64) + 1e9
    index = build_index(rows, method="graph", ids=list(map(str, range(len(rows)))))
    ids, distances = search_each(index, queries)
    assert get_recall((ids.astype(int), distances), queries, rows=rows) >= MIN_RECALL


def test_with_no_vectors_the_effort_adapts_but_no_recall_is_reported():
    index, queries = load_index(method="ivf", keep_vectors=False, recall=0.9), MEANS
    efforts = index.describe()["search_plan"]["effort"], 1e6
    calibrated, best = (
        compute_overlap(index.search(queries, effort=e).ids, ROWS, queries, "euclidean")
        for e in efforts
    )
    recall = compute_overlap(search_each(index, queries)[0], ROWS, queries, "euclidean")
    assert recall >= 0.9 * best > calibrated
    assert index.describe()["audit"]["recall"] is None


def test_a_collection_audits_each_handle_across_writes(tmp_path):
    with lv.Collection(tmp_path, "euclidean") as collection:
        collection.add(ROWS)
        results = []
        for number, batch in enumerate(np.split(MEANS, 40)):
            collection.add(np.full(DIM, 1e3 + number))
            results.append(search_each(collection, batch))
        assert get_recall(list(map(np.vstack, zip(*results, strict=True))), MEANS) >= MIN_RECALL
        assert collection.describe()["audit"]["query_count"] >= 64
    with lv.Collection(tmp_path, audit="off") as collection:
        collection.search(MEANS)
        assert collection.describe()["audit"]["query_count"] == 0


def test_threads_share_one_audit():
    index = load_index()

    def search_part(number):
        part = np.split(MEANS, 8)[number]
        return index.search(part) if number % 4 == 3 else search_each(index, part)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(search_part, range(8)))
    assert get_recall(list(map(np.vstack, zip(*results, strict=True))), MEANS) >= MIN_RECALL


def test_an_interrupted_audit_is_discarded_and_later_ones_run(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    index = load_index()
    with monkeypatch.context() as patch:
        patch.setattr(query_stream, "iter_reference_search", interrupt)
        with pytest.raises(KeyboardInterrupt):
            search_each(index, MEANS)
    assert get_recall(search_each(index, MEANS), MEANS) >= MIN_RECALL
    assert index.describe()["audit"]["query_count"] >= 64


def test_an_unfinished_audit_does_not_keep_a_dropped_index_in_memory(monkeypatch):
    monkeypatch.setattr(query_stream, "_STEP_COST", 200_000)
    index = load_index()
    search_each(index, MEANS[:45])
    assert index._snapshot.get_plan(SearchRequest()).default_searcher._stream._audit
    rows = weakref.ref(index._snapshot.data.rows)
    gc.disable()
    try:
        del index
        assert rows() is None
    finally:
        gc.enable()


def test_the_mode_is_validated_and_saved_and_no_query_is(tmp_path):
    for mode in ("on", True, None):
        with pytest.raises(lv.InputError, match="`audit` must be"):
            lv.Index("cosine", audit=mode)
    index = load_index(audit="report")
    index.save(tmp_path / "before")
    index.search(MEANS)
    index.save(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    assert lv.load(tmp_path / "after")._snapshot.auditor.mode == "report"
    assert lv.load(tmp_path / "after", audit="off")._snapshot.auditor.mode == "off"


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize(("k", "step_cost"), [(1, 1e5), (7, 3e4), (40, 1e6), (10, 1e9)])
def test_a_scan_in_steps_is_exact(metric, k, step_cost):
    data = load_index(metric, "graph" if metric == "euclidean" else "hnsw")._snapshot.data
    rows, queries = (
        data.rows.restrict_to(np.arange(k, ROW_COUNT, k)),
        QuerySet.from_queries(MEANS[:5], 1),
    )
    steps = iter_reference_search(queries, rows, data.search_index, k, step_cost)
    expected = queries.search_exact(rows, k)[1]
    np.testing.assert_allclose(run_to_completion(steps).distances, expected, 2e-6)


@given(st.floats(0, MAX_LEVEL), st.floats(-3, 9), st.integers(1, MAX_LEVEL))
def test_a_harder_query_never_gets_a_lower_level(level, mean_difficulty, max_level):
    policy = make_policy(level, 1, 2, mean_difficulty, max_level)
    levels = policy.assign_levels(np.linspace(-20, 20, 81))
    assert levels[0] == level
    assert (np.diff(levels) >= 0).all()
    assert levels[-1] <= max(level, max_level)


def test_a_perfect_sample_leaves_an_interval():
    assert 0.9 < describe_audit([1.0] * 32)["interval"][0] < 0.95
