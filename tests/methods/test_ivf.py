"""Codecs under Flat and IVF, with and without their vectors."""

import numpy as np
import pytest
from plan_checks import assert_meets_target, get_planned_method
from reference import (
    CODECS,
    METRICS,
    assert_same,
    build_index,
    compute_all_distances,
    compute_overlap,
    make_embeddings,
    make_rows_and_queries,
    measure_recall,
    search_each,
)

import leveret as lv

ROWS, QUERIES = make_rows_and_queries(12_000, 2500, dim=70)


def pair_codecs_with(options, shift):
    """Pair each codec with one of `options`. Over all values of `shift`, every pair occurs."""
    return [(codec, options[(n + shift) % len(options)]) for n, codec in enumerate(CODECS)]


def get_max_recall(index, k=10):
    with pytest.raises(lv.RecallError, match="can guarantee a recall of") as error:
        index.search(np.ones(index.dim), k, recall=1)
    return error.value.best


@pytest.mark.parametrize(
    ("codec", "metric", "method_class"),
    [(*case, lv.Flat) for case in pair_codecs_with(METRICS, 0)]
    + [(*case, lv.IVF) for case in pair_codecs_with(METRICS, 1)],
    ids=repr,
)
def test_every_codec_meets_the_target_with_true_distances(codec, method_class, metric):
    index = build_index(ROWS[:5000], metric, method_class(codec=codec))
    effort = 4 if method_class is lv.Flat else 100
    assert measure_recall(index, ROWS[:5000], QUERIES[:100], effort=effort) >= 0.98
    assert_meets_target(index, ROWS[:5000], QUERIES[:1000], method_class.__name__.lower())


@pytest.mark.parametrize(("codec", "metric"), pair_codecs_with(METRICS, 2), ids=repr)
def test_with_no_vectors_the_reported_maximum_recall_is_met(codec, metric):
    index = build_index(ROWS, metric, lv.IVF(codec=codec), keep_vectors=False)
    best = get_max_recall(index)
    assert get_planned_method(index, recall=best) == "ivf"
    results = index.search(QUERIES, recall=best)
    assert best - 0.01 <= compute_overlap(results.ids, ROWS, QUERIES, metric) <= best + 0.1
    true_distances = compute_all_distances(ROWS, QUERIES, metric)
    errors = results.distances - np.take_along_axis(true_distances, results.ids, 1)
    assert np.abs(errors).mean() < 2 * (1.01 - best) * true_distances.std()
    assert (np.diff(results.distances) >= 0).all()


def test_ivf_reads_a_small_part_of_the_index_and_barely_exceeds_the_target():
    index = build_index(ROWS, method="ivf")
    _, cost = index._snapshot.data.calibration.estimate_effort(10, 0.95)
    assert get_planned_method(index) == "ivf"
    assert cost < index.describe()["bytes"]["codes"] / 10
    assert 0.94 <= measure_recall(index, ROWS, QUERIES) <= 0.975


def test_a_row_takes_its_bits_and_sixteen_bytes():
    rows = make_embeddings(20_000, 256)
    sizes = build_index(rows, method=lv.Flat(lv.RaBitQ(3)), keep_vectors=False).describe()["bytes"]
    assert sizes["total"] / len(rows) == pytest.approx(3 * 256 / 8 + 16, abs=0.5)


@pytest.mark.parametrize("k", [1, 50, 3000, 12_000])
def test_with_no_vectors_any_k_gives_distinct_rows_at_any_effort(k):
    index = build_index(ROWS, keep_vectors=False)
    for options in ({"effort": 0.01}, {}):
        ids = index.search(QUERIES[:300], k, **options).ids
        assert ids.shape == (300, k)
        assert (np.diff(np.sort(ids)) > 0).all()
    assert compute_overlap(ids, ROWS, QUERIES[:300], "euclidean") >= 0.94


@pytest.mark.parametrize("metric", METRICS)
def test_get_returns_decoded_rows_and_keeps_no_reference_to_the_input(metric):
    rows = make_embeddings(3010, 64)
    buffer = rows.copy()
    index = build_index(buffer[:3000], metric, keep_vectors=False)
    index.add(buffer[3000:])
    buffer[:] = 0
    decoded = index.get(range(3010))
    if metric == "cosine":
        decoded, rows = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (decoded, rows))
    np.testing.assert_allclose(decoded, rows, atol=0.03)


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_an_index_with_no_vectors_grows_its_lists_and_meets_its_target(order):
    rows, queries = make_rows_and_queries(40_000, 1000)
    rows = rows[np.argsort(rows[:, 0])] if order == "sorted" else rows
    index = build_index(rows[0], method=lv.IVF(codec=lv.RaBitQ(6)), keep_vectors=False, recall=0.9)
    for start in range(1, len(rows), 700):
        index.add(rows[start : start + 700])
    description = index.describe()
    assert get_planned_method(index) == "ivf"
    assert description["settings"]["lists"] > 600
    assert description["bytes"]["total"] < 80 * len(rows)
    assert compute_overlap(index.search(queries).ids, rows, queries, "euclidean") >= 0.89


def test_with_no_vectors_replaced_rows_are_dropped_and_ids_are_preserved():
    rng, rows = np.random.default_rng(0), ROWS[:3000].copy()
    ids = np.array([f"r{i}" for i in range(3000)], object)
    index = build_index(rows, ids=ids, keep_vectors=False)
    fresh_bytes = index.describe()["bytes"]["total"]
    for start in range(3000, 12_000, 300):
        replaced = rng.choice(3000, 300, replace=False)
        rows[replaced] = ROWS[start : start + 300]
        index.add(rows[replaced], ids[replaced])
        assert index.describe()["bytes"]["total"] < 1.6 * fresh_bytes
    assert (index.search(rows, 1, effort=100).ids[:, 0] == ids).all()


def test_with_no_vectors_duplicates_and_zero_rows_are_found():
    rows = np.vstack([ROWS, np.repeat(ROWS[:3], 3000, axis=0), np.zeros((200, 70))])
    index = build_index(rows, "cosine", keep_vectors=False)
    assert np.abs(index.search(ROWS[:3], 100).distances).max() < 1e-3
    assert index.search(np.zeros(70), 5).distances == pytest.approx([1] * 5, abs=0.02)
    results = index.search(ROWS[5], len(rows))
    assert results.distances[results.ids >= 21_000] == pytest.approx([1] * 200, abs=0.02)


def test_with_no_vectors_calibrating_on_out_of_distribution_queries_restores_the_target():
    sample, queries = np.split(np.random.default_rng(0).standard_normal((2000, 70), np.float32), 2)
    index = build_index(ROWS, "cosine", keep_vectors=False, recall=0.9)
    index.calibrate(sample)
    assert compute_overlap(index.search(queries).ids, ROWS, queries, "cosine") >= 0.89


@pytest.mark.parametrize(("codec", "mmap"), pair_codecs_with([False, True], 0), ids=repr)
def test_every_codec_can_be_saved_loaded_and_extended(codec, mmap, tmp_path):
    index = build_index(ROWS[:2000], "dot", lv.IVF(20, codec), keep_vectors=False)
    index.add(ROWS[2000:2010])
    index.save(tmp_path / "index")
    loaded = lv.load(tmp_path / "index", mmap)
    assert loaded.describe() | {"audit": None} == index.describe() | {"audit": None}
    for each in (index, loaded):
        each.add(ROWS[2010:2500])
    assert_same(search_each(loaded, QUERIES[:30], effort=4), index.search(QUERIES[:30], effort=4))


def test_incompatible_settings_are_rejected():
    with pytest.raises(lv.InputError, match="not with graph"):
        lv.Index("dot", "graph", keep_vectors=False)
    with pytest.raises(lv.InputError, match="needs keep_vectors=True"):
        lv.Index("dot", recall=1, keep_vectors=False)
    with pytest.raises(lv.InputError, match="cannot be cut into 99"):
        build_index(ROWS[:5], method=lv.IVF(codec=lv.PQ(99)))


def test_auto_selects_ivf_where_its_measured_cost_is_lower_and_keeps_it():
    rng = np.random.default_rng(0)
    points = 0.4 * rng.standard_normal((200, 1, 128)) + rng.standard_normal((200, 108, 128))
    rows, queries = np.split(rng.permutation(points.reshape(-1, 128)).astype(np.float32), [21_300])
    index = build_index(rows[:21_000], recall=0.99)
    index.add(rows[21_000:])
    assert index.describe()["method"] == "ivf"
    assert "measured" in index.describe()["reason"]
    assert_meets_target(index, rows, queries, "ivf", target=0.99)
