"""A saved or pickled index contains no data of a deleted row, and keeps its recall."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    CODECS,
    assert_same,
    build_index,
    compute_all_distances,
    compute_recall,
    convert_for_metric,
    make_embeddings,
    make_rows_and_queries,
    search_each,
)

import leveret as lv
from leveret.kernels.bitset import find_unset_rows
from leveret.methods.ivf.layout import ROW
from leveret.methods.voting.forest import LEFT, NODE_FIELDS
from leveret.serialization.records import map_arrays, to_tree

PAIRINGS = [
    ("cosine", "flat", 48),
    ("hamming", "flat", 128),
    ("euclidean", "graph", 48),
    ("dot", "graph", 48),
    ("euclidean", "ivf", 48),
    ("cosine", "hnsw", 48),
    ("manhattan", "hnsw", 48),
    ("dot", "forest", 48),
    ("cosine", "lsh", 48),
    ("euclidean", "kdtree", 4),
    ("euclidean", "voronoi", 2),
]


def round_trip_pickle(index):
    return pickle.loads(pickle.dumps(index))


def get_data(index):
    return index._snapshot.data


def dump_live_state(index):
    return map_arrays(to_tree(get_data(index)), lambda _, array: array.tobytes())


def compute_centroid_distance(index, points):
    """Return the least distance from `points` to a centroid of an IVF index."""
    data = get_data(index)
    centroids = data.search_index.inverted_lists.centroids.decode()
    centroids = data.rows.transform.invert(centroids, points.shape[1])
    return compute_all_distances(centroids, points, "euclidean").min()


def measure_recall(index, rows, live, queries, **options):
    """Return the recall over `rows[live]`, where `live` are the ascending ids of the live rows."""
    ids, distances = search_each(index, queries, **options)
    assert np.isin(ids, live).all()
    return compute_recall(
        (live.searchsorted(ids), distances), rows[live], queries, index.metric, 10
    )


@pytest.mark.parametrize(("metric", "method", "dim"), PAIRINGS)
def test_no_id_vector_or_code_of_a_deleted_row_is_stored(metric, method, dim, tmp_path):
    rows = convert_for_metric(metric, make_embeddings(1021, dim))
    ids = np.array([f"user{n}@example.com" for n in range(1020)], object)
    index = build_index(rows[:1000], metric, method, ids[:1000])
    index.add(rows[1000:1020], ids[1000:])  # These stay pending.
    index.add(rows[1020], ids[5])
    deleted = np.r_[0:1000:9, 1003, 1019]
    index.delete(ids[deleted])
    stored = get_data(index).rows
    patterns = [key.encode() for key in ids[deleted]]
    for row in [*deleted, 5]:
        patterns.append(stored.vectors.matrix[row].tobytes())
        if method in ("kdtree", "voronoi"):  # A leaf holds each coordinate separately.
            patterns += [coordinate.tobytes() for coordinate in rows[row]]
        if row >= stored.first_coded_row and stored.transform.width:
            code = stored.codes.matrix[row - stored.first_coded_row]
            patterns += [code[:dim].tobytes(), code[stored.transform.width :].tobytes()]

    before = dump_live_state(index)
    index.save(tmp_path / "index")
    for payload in ((tmp_path / "index").read_bytes(), pickle.dumps(index)):
        assert [pattern for pattern in patterns if pattern in payload] == []
    assert dump_live_state(index) == before

    loaded, live = lv.load(tmp_path / "index", mmap=True), np.delete(ids, deleted)
    assert loaded.describe()["method"] == method
    assert sorted(loaded.search(rows[0], 2000).ids) == sorted(live)
    np.testing.assert_array_equal(loaded.get(live), index.get(live))
    assert not any(key in loaded for key in [*ids[deleted], ""])
    assert loaded.search(rows[0], allow=[ids[0], ids[1], ""]).ids.tolist() == [ids[1]]


@pytest.mark.parametrize("by_region", [False, True], ids=["random", "region"])
@pytest.mark.parametrize(("metric", "method", "dim"), PAIRINGS)
def test_recall_holds_through_saves_deletes_and_adds(metric, method, dim, by_region):
    points, queries = make_rows_and_queries(3200, 200, dim)
    rows, queries = convert_for_metric(metric, points), convert_for_metric(metric, queries)
    deleted = (np.argsort(points[:3000, 0]) if by_region else np.arange(3000))[:490]
    index = build_index(rows[:3000], metric, method)
    calibration = get_data(index).calibration
    # At the calibrated effort, since the planner may prefer to scan so few rows.
    options = {"effort": calibration.estimate_effort(10, 0.95)[0]} if calibration else {}
    min_recall = 0.95 if calibration else 1
    for batch in np.array_split(deleted, 3):
        index.delete(batch)
        index = round_trip_pickle(index)
    live = np.delete(np.arange(3000), deleted)
    assert measure_recall(index, rows, live, queries, **options) >= min_recall
    assert index.describe()["method"] == method

    # Copies of donors, new rows, and rows under ids that were deleted.
    rows[3000:3100] = rows[live[:100]]
    added = np.r_[3000:3200, deleted[:50]]
    index.add(rows[added], added)
    live, queries = np.union1d(live, added), np.vstack([queries, rows[added[:100]]])
    assert measure_recall(round_trip_pickle(index), rows, live, queries, **options) >= min_recall


@pytest.mark.parametrize("dim", [48, 256], ids=["identity", "projected"])
def test_every_edge_code_describes_the_stored_rows(dim):
    index = build_index(make_embeddings(4100 if dim > 128 else 1000, dim), method="graph")
    index.delete(range(0, len(index), 7))
    data = get_data(round_trip_pickle(index))
    graph = data.search_index.graph
    assert bool(len(graph.projection.matrix)) == (dim > 128)
    points = graph.projection.project(data.rows.codes, 1).decode()
    for edges, sources in ((graph.edges, points), (graph.entry_points, 0 * points)):
        blocks = edges.data.reshape(len(edges), edges.blocks_per_node, -1, 16)[:1000, :, 8:]
        signs = np.unpackbits(blocks.swapaxes(2, 3), axis=3, bitorder="little").astype(bool)
        differences = points[edges.targets[:1000]] - sources[: len(signs), None, None]
        assert not (np.where(signs, -differences, differences) > 1e-5).any()


@pytest.mark.parametrize("method", ["forest", "lsh"])
def test_no_bucket_split_or_held_out_row_is_a_deleted_row(method):
    index = build_index(make_embeddings(1000), "cosine", method)
    index.delete(range(0, 1000, 7))
    search_index = get_data(round_trip_pickle(index)).search_index
    assert np.all(search_index.buckets.members % 7) and np.all(search_index.holdout_rows % 7)
    if method == "forest":
        assert np.all(search_index.partitioner.nodes.reshape(-1, NODE_FIELDS)[:, :LEFT] % 7)
    counts = np.delete(np.bincount(search_index.buckets.members), range(0, 1000, 7))
    assert len(set(counts)) == 1


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_no_entry_or_centroid_of_a_list_encodes_a_deleted_row(codec):
    rows = make_embeddings(1100, 16)
    outliers = np.arange(1, 1100, 110)
    rows[outliers] = 20 * np.eye(16)[:10]  # Each may get a list of its own.
    keeps_vectors = CODECS.index(codec) % 3 == 0
    index = build_index(rows, method=lv.IVF(200, codec), keep_vectors=keeps_vectors)
    index.add(rows[:2] + 1)
    deleted = np.r_[outliers, 0:1100:10, 1101]
    index.delete(deleted)

    loaded = round_trip_pickle(index)
    assert compute_centroid_distance(index, rows[outliers]) < 1
    assert compute_centroid_distance(loaded, rows[outliers]) > 1
    entries = get_data(loaded).search_index.inverted_lists.entries
    assert not entries.get_codes(np.flatnonzero(np.isin(entries.fields[:, ROW], deleted))).any()
    assert (rows[1] + 1).tobytes() not in pickle.dumps(index)
    live = np.delete(np.arange(1100), deleted[:-1])
    error, loaded_error = (np.linalg.norm(i.get(live) - rows[live]) for i in (index, loaded))
    assert loaded_error <= 1.5 * error + 1e-3 * np.linalg.norm(rows[live])
    assert dump_live_state(round_trip_pickle(loaded)) == dump_live_state(loaded)
    assert sorted(loaded.search(rows[0], len(loaded), effort=1e6).ids) == [*live, 1100]


def test_no_pq_codeword_is_left_that_only_a_deleted_row_used():
    index = build_index(make_embeddings(260, 16), method=lv.Flat(lv.PQ(1, bits=8)))
    entries = get_data(index).search_index.inverted_lists.entries
    codes = entries.get_codes(np.argsort(entries.fields[:, ROW]))[:, 0]
    deleted = np.flatnonzero(np.bincount(codes)[codes] == 1)[:20]
    index.delete(deleted)
    stored = get_data(
        round_trip_pickle(index)
    ).search_index.inverted_lists.entries.codebook.centroids
    assert len(deleted) == 20
    assert not np.isin(entries.codebook.centroids.reshape(16, -1)[:, codes[deleted]], stored).any()


@pytest.mark.parametrize("method", ["graph", "hnsw"])
def test_live_duplicates_of_a_deleted_row_are_found_once_each(method):
    rows = make_embeddings(1000)
    rows[[500, 600, 700]], rows[[501, 601]] = rows[0], rows[1]
    index = build_index(rows, method=method)
    index.delete([0, 600, 1, 501, 601])
    assert rows[1].tobytes() not in pickle.dumps(index)
    index = round_trip_pickle(index)
    index.add(np.vstack([rows[:1], make_embeddings(100, seed=1)]))
    assert sorted(index.search(rows[0], 3, effort=30).ids) == [500, 700, 1000]
    index.delete([500, 700, 1000])
    assert rows[0].tobytes() not in pickle.dumps(index)


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("is_lattice", [False, True], ids=["random", "lattice"])
@pytest.mark.parametrize("method", ["kdtree", "voronoi"])
def test_exact_methods_stay_exact(method, is_lattice, dim):
    rng = np.random.default_rng(dim)
    rows, queries = rng.random((2, 700, dim), np.float32) * 12
    rows = rows.round() if is_lattice else rows
    index, live = build_index(rows[:640], method=method), np.arange(700)
    index.add(rows[640:])
    for count in (1, 2, 40, 60):
        order = np.argsort(compute_all_distances(rows[live], queries[count], "euclidean")[0])
        deleted = rng.permutation(live)[:count] if count == 40 else live[order[:count]]
        index.delete(deleted)
        index, live = round_trip_pickle(index), np.setdiff1d(live, deleted)
        test_queries = np.vstack([queries[:30], rows[deleted]])
        assert measure_recall(index, rows, live, test_queries, effort=1) == 1


def test_the_center_of_a_flat_index_does_not_reveal_a_deleted_row():
    rows = make_embeddings(12)
    index = build_index(rows)
    index.delete(3)
    transform = get_data(round_trip_pickle(index)).rows.transform
    recovered = 12 * transform.center[:48] - np.delete(rows, 3, axis=0).sum(axis=0)
    assert np.abs(recovered - rows[3]).max() > 0.1

    index = build_index(rows[:1])
    index.delete(0)
    assert rows[0].astype(float).tobytes() not in pickle.dumps(index)
    index = round_trip_pickle(index)
    index.add(rows)
    assert index.search(rows[4], 1).ids.tolist() == [5]


def test_a_deleted_integer_id_is_not_stored():
    ids = 0x1234_5678_9ABC + np.arange(30)
    index = build_index(make_embeddings(30), ids=ids)
    index.delete(ids[[0, 7, 28, 29]])
    payload = pickle.dumps(index)
    assert [key.tobytes() in payload for key in ids] == [key in index for key in ids]
    index = pickle.loads(payload)
    assert (np.diff(index._snapshot.ids.values) >= 0).all()  # A collection's filters need that.
    index.add(make_embeddings(1))
    assert ids[-1] + 1 in index


@given(
    st.sampled_from([["", " ", "  ", "a", "\0"], [0, 1, -1, 2**63 - 1, -(2**63)], [30, 31, 32, 0]]),
    st.lists(st.tuples(st.booleans(), st.integers(0, 3)), max_size=12),
)
def test_a_placeholder_never_hides_a_live_id(keys, steps):
    key_type = type(keys[0])
    expected = {key_type(key): float(key) for key in range(1, 30)}
    index = build_index(np.array(list(expected.values()))[:, None], ids=list(expected))
    for step, (is_add, key_index) in enumerate(steps):
        key = keys[key_index]
        if is_add:
            index.add([-step], key)
            expected[key] = -step
        else:
            assert index.delete(key) == (expected.pop(key, None) is not None)
        index = round_trip_pickle(index)
        assert [key in index for key in keys] == [key in expected for key in keys]
        assert index.get(list(expected)).ravel().tolist() == list(expected.values())
        assert set(index.search([0], 100, allow=keys).ids) == set(keys) & set(expected)


def test_a_save_copies_nothing_unless_rows_were_deleted():
    index = build_index(
        make_embeddings(1000), method="graph", audit="off"
    )  # so no curve is deferred
    stored, live = index._snapshot.to_tree()["contents"], to_tree(get_data(index))
    assert map_arrays(stored, lambda _, a: id(a)) == map_arrays(live, lambda _, a: id(a))


def test_the_copies_of_an_index_with_a_memory_budget_are_on_disk():
    index = build_index(make_embeddings(4000, 128), method="ivf", memory="1MB")
    index.delete(7)
    assert index.describe()["vectors"] == "disk"
    tree = index._snapshot.to_tree()["contents"]
    arrays = tree["rows"]["vectors"]["octets"], tree["structure"]["lists"]["entries"]["heads"]
    assert all(type(array.base).__name__ == "_FileArena" for array in arrays)


@pytest.mark.parametrize(
    "path",
    sorted((Path(__file__).parents[1] / "stored").glob("index-[12]-*.lev")),
    ids=lambda p: p.stem,
)
def test_the_tombstones_of_a_released_file_are_erased(path):
    index = lv.load(path, mmap=True)
    rows, ids = get_data(index).rows, index._snapshot.ids.values
    live = find_unset_rows(rows.tombstones, len(rows))
    index.delete(ids[live[:3]])
    loaded, query = round_trip_pickle(index), index.get(ids[live[3]])
    assert sorted(loaded.search(query, len(index), effort=1e6).ids) == sorted(ids[live[3:]])
    if rows.has_vectors:
        stored = get_data(loaded).rows.vectors.matrix
        assert set(map(bytes, stored)) == set(map(bytes, rows.vectors.matrix[live[3:]]))
        assert_same(loaded.search(query, 1, recall=1), index.search(query, 1, recall=1))


@pytest.mark.parametrize("method", ["flat", "graph", "kdtree"])
def test_a_deleted_float64_row_is_not_stored(method):
    rows = 5e6 + np.random.default_rng(0).random((600, 4))
    index, live = build_index(rows, method=method), np.flatnonzero(np.arange(600) % 7)
    index.delete(range(0, 600, 7))
    payload = pickle.dumps(index)
    assert [row.tobytes() in payload for row in rows] == [key in index for key in range(600)]
    assert measure_recall(pickle.loads(payload), rows, live, rows[:30], recall=1) == 1


def test_conditions_hold_in_a_collection_whose_snapshot_has_deleted_rows(tmp_path):
    rows = make_embeddings(2600, 8)
    with lv.Collection(tmp_path, "euclidean") as collection:
        collection.add(rows[:2500], metadata=[{"group": n % 100} for n in range(2500)])
        collection.delete([*range(250), 1099, 2498, 2499])
    with lv.Collection(tmp_path) as collection:
        collection.add(rows[2500:], metadata=[{"group": n} for n in range(100)])
        ids = collection.search(rows[0], 100, where={"group": 99}).ids
    assert sorted(ids) == [n for n in range(299, 2600, 100) if n not in (1099, 2499)]


def test_compaction_leaves_no_centroid_that_copies_a_deleted_row():
    rows, outliers = make_embeddings(1100, 16), np.arange(1, 1100, 110)
    rows[outliers] = 20 * np.eye(16)[:10]
    index = build_index(rows, method=lv.IVF(200), keep_vectors=False)
    index.delete(np.r_[outliers, 0:1100:4])
    loaded = round_trip_pickle(index)
    assert len(get_data(loaded).rows) == len(index)
    assert compute_centroid_distance(loaded, rows[outliers]) > 1


def test_the_center_of_an_lsh_index_does_not_reveal_a_deleted_row():
    rows = np.random.default_rng(0).normal(size=(1000, 32)).astype(np.float32)
    index = lv.Index("euclidean", "lsh")
    index.add(rows)
    index.delete(3)
    center = get_data(round_trip_pickle(index)).rows.transform.center[:32]
    recovered = len(rows) * center - np.delete(rows, 3, axis=0).sum(axis=0, dtype=np.float64)
    assert np.linalg.norm(recovered - rows[3]) > 3 * np.linalg.norm(rows[3])
