"""Objects that a release pickled still load, whole.

Running this file writes the sample of the current version if it is missing. Never write one again.
"""

import copy
import gzip
import pickle
import shutil

import numpy as np
import pytest
from test_stored import (
    DELETED,
    METADATA,
    NAMES,
    ROWS,
    STORED,
    VECTORS,
    assert_stored_calibration_holds,
)

import leveret as lv
from leveret import cluster
from leveret.serialization.schema import VERSION
from leveret.text.indexing import Report
from leveret.text.store import Passage

PICKLES, LATEST_SAMPLE = STORED / "pickles-1", STORED / f"pickles-{VERSION}.pickle.gz"
SMALL, QUERIES = VECTORS[:60], VECTORS[60:70]
SMALL_IDS, SMALL_DELETED_COUNT = np.arange(100, 160), 5
CODECS = {
    "rabitq": lv.RaBitQ(6),
    "turboquant": lv.TurboQuant(4, unbiased=True),
    "pq": lv.PQ(6),
    "opq": lv.PQ(6, rotate=True),
    "scalar": lv.Scalar(8),
}
SETTINGS = [
    lv.Minkowski(3),
    lv.Flat(),
    lv.Flat(lv.Scalar(4)),
    lv.IVF(8, lv.RaBitQ(5, exact=True)),
    lv.Graph(48),
    lv.HNSW(8, 50),
    lv.Forest(4),
    lv.LSH(4, 6),
    lv.KDTree(),
    lv.Voronoi(),
    *CODECS.values(),
]
ERROR_TYPES = [
    lv.LeveretError,
    lv.InputError,
    lv.UnknownIdError,
    lv.BusyError,
    lv.FormatError,
    lv.MissingExtraError,
    lv.DeviceError,
    cluster.ClusterError,
]
FOX = "the quick brown fox jumps over the lazy dog"
TEXTS = {"fox": FOX, "Fox": FOX.upper() + "!", "café": "un café 数据", "set": {1, "a", b"b"}}


def load_sample(name):
    return pickle.loads(gzip.decompress((PICKLES / f"{name}.pickle.gz").read_bytes()))


def compute_distances(queries, rows):
    return np.linalg.norm(queries[:, None] - rows, axis=2)


def make_small_index():
    index = lv.Index("euclidean", "flat")
    index.add(SMALL, SMALL_IDS)
    index.delete(SMALL_IDS[:SMALL_DELETED_COUNT])
    return index


def make_minhash_index():
    index = lv.MinHashIndex()
    index.add(["a deleted text", *TEXTS.values()], ["deleted", *TEXTS])
    index.delete("deleted")
    return index


def make_results():
    partial = cluster.PartialNeighbors(*make_small_index().search(SMALL[10], 3))
    partial.missing = (1,)
    with lv.Collection(None, "euclidean", method="flat") as collection:
        collection.add(SMALL, NAMES[:60], METADATA[:60])
        return {
            "neighbors": make_small_index().search(QUERIES, 3),
            "partial": partial,
            "hits": collection.search(SMALL[10], 3),
            "records": collection.get(NAMES[:2]),
            "dataset": lv.Dataset(SMALL[:2], SMALL_IDS[:2], METADATA[:2]),
            "passage": Passage(0.5, "manual.pdf", FOX, page=3),
            "report": Report(1, 2, 3, 4, {"a.pdf": "encrypted"}, ["b.png"]),
        }


def make_errors():
    return [
        *(error_type("message") for error_type in ERROR_TYPES),
        lv.RecallError("message", 0.75),
        cluster.ShardUnavailableError("message", (1, 2)),
    ]


def test_a_pickled_empty_index_keeps_its_settings():
    index = load_sample("index-empty")
    description = index.describe()
    assert (len(index), index.metric, description["recall"]) == (0, "dot", 0.9)
    assert (description["method"], description["memory"]) == ("flat", 10**6)
    index.add(np.eye(3), ["a", "b", "c"])
    assert index.search([0, 1, 0], 1).ids.tolist() == ["b"]


def test_a_pickled_flat_index_is_exact_and_keeps_its_deletions():
    index, live_ids = load_sample("index-flat"), SMALL_IDS[SMALL_DELETED_COUNT:]
    distances = compute_distances(SMALL[:10], SMALL[SMALL_DELETED_COUNT:])
    for candidate in (index, copy.deepcopy(index)):
        neighbors = candidate.search(SMALL[:10], 3)
        assert (len(candidate), 100 in candidate) == (len(live_ids), False)
        np.testing.assert_array_equal(neighbors.ids, live_ids[distances.argsort()[:, :3]])
        np.testing.assert_allclose(neighbors.distances, np.sort(distances)[:, :3], 1e-5)
    index.add(QUERIES[0])
    assert index.search(QUERIES[0], 1).ids.tolist() == [160]


@pytest.mark.parametrize(
    ("name", "metric", "max_error"),
    [("graph", "cosine", 0), ("hnsw", "minkowski:3", 0), ("rabitq", "euclidean", 10)],
)
def test_a_pickled_approximate_index_keeps_its_rows_and_recall(name, metric, max_error):
    index = load_sample(f"index-{name}")
    assert (index.metric, len(index), NAMES[0] in index) == (metric, ROWS - DELETED, False)
    assert np.abs(index.get(NAMES[DELETED:]) - VECTORS[DELETED:]).max() <= max_error
    assert index.metric == metric
    assert_stored_calibration_holds(index)
    index.add(VECTORS[0], "new")
    assert index.search(VECTORS[0], 1, effort=40).ids.tolist() == ["new"]


def test_a_pickled_index_of_bits_keeps_its_rows():
    index, bits = load_sample("index-bits"), VECTORS > 125
    np.testing.assert_array_equal(index.get(range(ROWS)), bits, strict=True)
    assert not index.search(bits[:50], 1).distances.any()


@pytest.mark.parametrize("source", ["pickle", "file"])
def test_a_stored_minhash_index_keeps_its_items_and_deletions(source):
    is_pickle = source == "pickle"
    index = load_sample("minhash") if is_pickle else lv.MinHashIndex.load(STORED / "minhash-2.lev")
    assert [neighbors.ids[0] for neighbors in index.search(list(TEXTS.values()))] == list(TEXTS)
    assert (len(index), index.duplicates()) == (len(TEXTS), [["fox", "Fox"]])
    assert index.search("a deleted text").ids.tolist() == []


def test_a_pickled_collection_reopens_its_directory(tmp_path, monkeypatch):
    shutil.copytree(STORED / "collection-1", tmp_path / "collection")
    monkeypatch.chdir(tmp_path)
    with load_sample("collection") as collection:
        assert len(collection) == ROWS - DELETED
        assert collection.get(NAMES[20]).metadata == METADATA[20]


def test_pickled_results_keep_their_types_and_fields():
    stored, expected = load_sample("results"), make_results()
    assert list(map(type, stored.values())) == list(map(type, expected.values()))
    for name in ("neighbors", "partial", "hits"):
        np.testing.assert_array_equal(stored[name].ids, expected[name].ids)
        np.testing.assert_allclose(stored[name].distances, expected[name].distances, 1e-5)
    for name in ("records", "dataset"):
        np.testing.assert_equal(stored[name]._asdict(), expected[name]._asdict())
    assert (stored["hits"].metadata[0], stored["partial"].missing) == (METADATA[10], (1,))
    assert (stored["passage"], stored["report"]) == (expected["passage"], expected["report"])
    assert repr(stored["report"]) == repr(expected["report"])


def test_a_pickled_diagnosis_prints():
    diagnosis = load_sample("diagnosis")
    assert (diagnosis.rows, diagnosis.duplicates, len(diagnosis.norms)) == (22, 2, 22)
    assert "22 of width 12" in str(diagnosis)


def test_pickled_settings_equal_new_ones():
    stored = load_sample("settings")
    assert (stored, repr(stored), set(stored)) == (SETTINGS, repr(SETTINGS), set(SETTINGS))


@pytest.mark.parametrize("name", CODECS)
def test_a_pickled_fitted_codec_reads_its_stored_codes(name):
    quantizer, codes, decoded = load_sample("fitted-codecs")[name]
    assert (quantizer.codec, quantizer.code_bytes) == (CODECS[name], codes.shape[1])
    np.testing.assert_allclose(quantizer.decode(codes), decoded, atol=0.01)
    assert np.abs(quantizer.decode(quantizer.encode(SMALL)) - decoded).mean() < 0.5
    nearest_rows = quantizer.estimate(SMALL, codes, "euclidean").argmin(axis=1)
    assert (nearest_rows == np.arange(len(SMALL))).mean() >= 0.9


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
def test_a_pickled_transformer_gives_the_exact_graph():
    pytest.importorskip("sklearn")
    graph, distances = (
        load_sample("transformer").transform(QUERIES),
        compute_distances(QUERIES, SMALL),
    )
    np.testing.assert_array_equal(graph.indices.reshape(-1, 4), distances.argsort()[:, :4])
    np.testing.assert_allclose(graph.data.reshape(-1, 4), np.sort(distances)[:, :4], 1e-5)


def test_pickled_errors_keep_their_types_and_attributes():
    stored = load_sample("errors")
    assert list(map(type, stored)) == list(map(type, make_errors()))
    assert set(map(str, stored)) == {"message"}
    assert (stored[-2].best, stored[-1].shards) == (0.75, (1, 2))


@pytest.mark.parametrize("version", range(3, VERSION + 1))
def test_versioned_pickles_load(version):
    sample = (STORED / f"pickles-{version}.pickle.gz").read_bytes()
    index, texts, quantizer, codes = pickle.loads(gzip.decompress(sample))
    assert index.search(SMALL[10], 1).ids.tolist() == [SMALL_IDS[10]]
    assert (len(index), texts.duplicates()) == (len(SMALL) - SMALL_DELETED_COUNT, [["fox", "Fox"]])
    assert np.abs(quantizer.decode(codes) - SMALL).max() < 1


if __name__ == "__main__" and not LATEST_SAMPLE.exists():
    scalar = lv.Scalar(8).fit(VECTORS)
    objects = make_small_index(), make_minhash_index(), scalar, scalar.encode(SMALL)
    LATEST_SAMPLE.write_bytes(gzip.compress(pickle.dumps(objects), mtime=0))
