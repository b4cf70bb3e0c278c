"""Files that were stored by a release still open, whole.

Running this file writes the samples that are missing. Never write one again.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import leveret as lv
from leveret.index.calibration import ALGORITHM_VERSION, EFFORT, LOWER_BOUND, K

STORED = Path(__file__).with_name("stored")
ROWS, DIM, DELETED, LATE = 1100, 12, 7, 20
CODED = {"keep_vectors": False, "recall": 0.7}
INDEXES = {
    "flat": ("dot", "flat", {}),
    "graph": ("cosine", lv.Graph(16), {}),
    "rabitq": ("euclidean", lv.IVF(16, lv.RaBitQ(6)), CODED),
    "turboquant": ("cosine", lv.Flat(lv.TurboQuant(3, unbiased=True)), {}),
    "opq": ("euclidean", lv.IVF(8, lv.PQ(6, rotate=True)), {"memory": "1GB"}),
    "scalar": ("dot", lv.IVF(8, lv.Scalar(8)), {}),
    "hnsw": ("minkowski:3", lv.HNSW(8), {}),
    "forest": ("manhattan", lv.Forest(4), {}),
    "lsh": ("cosine", lv.LSH(4), {}),
    "kdtree": ("chebyshev", "kdtree", {}),
}
# From arithmetic, since a random generator's stream may change with NumPy's version.
VECTORS = (np.arange(ROWS * DIM) ** 3 % 65_521 % 251).reshape(ROWS, DIM).astype(np.float32)
OTHER_ROWS = {
    "voronoi": ("euclidean", "voronoi", VECTORS[:, :2]),
    "bits": ("jaccard", "flat", VECTORS > 125),
}
MAP_POINTS = VECTORS[:, :2].astype(np.float64) / 1000 + [690_000, 5_330_000]
WIDE_ROWS = (np.arange(4200 * 96) ** 3 % 1_000_003 % 251).reshape(-1, 96).astype(np.float32)
TEXTS = ["the quick brown fox", "a lazy dog sleeps", "The quick brown fox"]
NAMES = [f"数据 {row}" for row in range(ROWS)]
METADATA = [{"row": row, "tags": ["even" if row % 2 == 0 else "odd"]} for row in range(ROWS)]


def store_index(path, metric, method, options):
    """With deleted rows, rows that wait to be merged, and sample queries."""
    index = lv.Index(metric, method, **options)
    index.add(VECTORS[:-LATE], NAMES[:-LATE])
    index.calibrate(VECTORS[:200, ::-1])
    index.add(VECTORS[-LATE:], NAMES[-LATE:])
    index.delete(NAMES[:DELETED])
    index.save(path)


def store_collection(path):
    """With a snapshot, and changes since."""
    with lv.Collection(path, "euclidean", method=lv.Graph(16), recall=0.9) as collection:
        for part in (slice(-LATE), slice(-LATE, None)):
            collection.add(VECTORS[part], NAMES[part], METADATA[part])
        collection.delete(NAMES[:DELETED])


def assert_stored_calibration_holds(index):
    """Check the planned search, and the method at each effort that the stored curve has for k=10.

    The samples are so small that the planner may scan them, and a curve may end below the target.
    """
    description, queries = index.describe(), VECTORS[-200:, ::-1]
    exact = lv.Index(index.metric, "flat")
    exact.add(VECTORS[DELETED:], NAMES[DELETED:])
    true_ids = exact.search(queries).ids

    def measure_recall(effort):
        ids = index.search(queries, effort=effort).ids
        return (ids[:, :, None] == true_ids[:, None]).any(axis=1).mean()

    assert measure_recall(None) >= description["recall"] - 0.01
    assert measure_recall(3000 if description["method"] in ("forest", "lsh") else 40) >= 0.9
    snapshot = (
        index._snapshot if isinstance(index, lv.Index) else index._storage.get_current_snapshot()[1]
    )
    if calibration := snapshot.data.calibration:
        assert calibration.algorithm_version == ALGORITHM_VERSION
        assert calibration.rule is not None
        points = calibration.table.reshape(-1, 5)
        assert 10 in points[:, K]
        for point in points[points[:, K] == 10]:
            assert measure_recall(point[EFFORT]) >= point[LOWER_BOUND] - 0.01


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("name", INDEXES)
def test_an_index_file_of_version_1_opens(name, mmap):
    metric, _, options = INDEXES[name]
    index = lv.load(STORED / f"index-1-{name}.lev", mmap)
    assert (index.metric, len(index), NAMES[0] in index) == (metric, ROWS - DELETED, False)
    assert index.describe()["recall"] == options.get("recall", 0.95)
    error = np.abs(index.get(NAMES[DELETED:]) - VECTORS[DELETED:]).max()
    assert error <= (10 if options is CODED else 0)
    assert_stored_calibration_holds(index)
    index.add(VECTORS[:200] + 1, [f"new {row}" for row in range(200)])
    assert len(index) == ROWS - DELETED + 200


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_graph_of_any_version_opens_with_a_current_calibration(tmp_path, version):
    index = lv.load(STORED / f"index-{version}-graph.lev")
    assert index._snapshot.auditor.mode == ("report" if version == 4 else "adapt")
    assert (index.get(NAMES[DELETED:]) == VECTORS[DELETED:]).all()
    assert_stored_calibration_holds(index)
    index.add(VECTORS[:200] + 1, [f"new {row}" for row in range(200)])
    index.save(tmp_path / "index")
    assert len(lv.load(tmp_path / "index")) == ROWS - DELETED + 200


@pytest.mark.parametrize("mmap", [False, True])
def test_a_lean_graph_with_a_router_of_version_5_opens(mmap):
    index, live = lv.load(STORED / "index-5-lean.lev", mmap), np.arange(DELETED, len(WIDE_ROWS))
    assert index.describe()["settings"] == {"degree": 16, "layout": "lean"}
    assert len(index._snapshot.data.search_index.graph.router.entry_points) > 0
    assert (index.get(live) == WIDE_ROWS[live]).all()
    assert (index.search(WIDE_ROWS[live], 1, effort=500).ids[:, 0] == live).mean() >= 0.95
    index.add(WIDE_ROWS[:100] + 1)
    assert index.describe()["maintenance_plan"]["pending_rows"] == 0
    # Uniform rows at degree 16 are so hard that an insert's own search misses some of them.
    assert (index.search(WIDE_ROWS[:100] + 1, 1, effort=500).ids >= len(WIDE_ROWS)).mean() >= 0.7


@pytest.mark.parametrize("name", OTHER_ROWS)
def test_an_index_of_points_or_bits_of_version_1_opens(name):
    metric, _, rows = OTHER_ROWS[name]
    index, exact = lv.load(STORED / f"index-1-{name}.lev"), lv.Index(metric, "flat")
    exact.add(rows)
    np.testing.assert_array_equal(index.get(range(ROWS)), rows, strict=True)
    np.testing.assert_allclose(index.search(rows).distances, exact.search(rows).distances, 1e-6)


def test_an_index_of_float64_rows_of_version_3_opens():
    index, live_points = lv.load(STORED / "index-3-float64.lev"), MAP_POINTS[1:-1]
    np.testing.assert_array_equal(index.get(range(1, ROWS - 1)), live_points, strict=True)
    assert (len(index), index.search(live_points, 1).distances.max()) == (ROWS - 2, 0)


@pytest.mark.parametrize("version", [3, 4, 5])
def test_a_minhash_file_opens(version):
    assert lv.MinHashIndex.load(STORED / f"minhash-{version}.lev").duplicates() == [["a", "c"]]


@pytest.mark.parametrize("has_snapshot", [True, False])
def test_a_collection_of_version_1_opens(tmp_path, caplog, has_snapshot):
    path = shutil.copytree(STORED / "collection-1", tmp_path / "copy")
    if not has_snapshot:
        next(path.glob("*.lev")).unlink()
    with lv.Collection(path) as collection:
        ids, vectors, metadata = collection.get()
        assert (ids.tolist(), metadata) == (NAMES[DELETED:], METADATA[DELETED:])
        assert (vectors == VECTORS[DELETED:]).all()
        assert collection.count({"tags": "odd", "row": {"$lt": 20}}) == 7
        assert collection.describe()["recall"] == 0.9
        assert_stored_calibration_holds(collection)
    assert ("rebuilding" in caplog.text) != has_snapshot


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    for name, settings in INDEXES.items():
        if not (file := STORED / f"index-1-{name}.lev").exists():
            store_index(file, *settings)
    if not (file := STORED / "index-3-graph.lev").exists():
        store_index(file, *INDEXES["graph"])
    if not (file := STORED / "index-4-graph.lev").exists():
        store_index(file, "cosine", lv.Graph(16), {"audit": "report"})
    if not (file := STORED / "index-5-lean.lev").exists():
        (index := lv.Index("euclidean", lv.Graph(16), memory="1MB")).add(WIDE_ROWS)
        index.delete(range(DELETED))
        index.save(file)
    if not (file := STORED / "minhash-5.lev").exists():
        (texts := lv.MinHashIndex()).add(TEXTS, ["a", "b", "c"])
        texts.save(file)
    if not (file := STORED / "index-3-float64.lev").exists():
        (index := lv.Index("euclidean")).add(MAP_POINTS)
        index.delete([0, ROWS - 1])
        index.save(file)
    if not (file := STORED / "minhash-3.lev").exists():
        (texts := lv.MinHashIndex()).add(TEXTS, ["a", "b", "c"])
        texts.save(file)
    for name, (metric, method, rows) in OTHER_ROWS.items():
        if not (file := STORED / f"index-1-{name}.lev").exists():
            (index := lv.Index(metric, method)).add(rows)
            index.save(file)
    if not (STORED / "collection-1").exists():
        store_collection(STORED / "collection-1")
