"""`warm_up`, and the recall curves that are measured on first use."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from reference import assert_same, build_index, make_rows_and_queries, measure_recall

import leveret as lv

ROWS, QUERIES = make_rows_and_queries(5000, 600)
# After warm_up, a kernel that is not loaded yet raises an error.
EXERCISE = """
import pickle, sys
import numpy as np
import leveret as lv
from leveret.kernels.jit import Kernel
from reference import convert_for_metric, make_embeddings

metric, dim, options = eval(sys.argv[1])
index = lv.Index(metric, **options)
index.warm_up()
Kernel._compile = lambda kernel: sys.exit(f"compiled {kernel._source.__qualname__}")
rows = convert_for_metric(metric, make_embeddings(8400, dim))
for part in (slice(100), slice(100, 8100), slice(8100, None)):
    index.add(rows[part], [str(row) for row in range(8400)[part]])
    for queries in (rows[0], rows[:70], rows[:3].astype(float)):
        index.search(queries, 3), index.search(queries, recall=1), index.within(queries, 0.01)
    index.search(rows[0], allow=["1", "2"]), index.search(rows[:9], allow=index.filter(["1"]))
index.delete(["1", "7"]), index.get("2"), index.duplicates(0.0), index.describe()
print(len(pickle.loads(pickle.dumps(index))))
"""


def get_measured_ks(index):
    calibration = index._snapshot.data.calibration
    return calibration.ks | set(calibration.deferred.measured if calibration.deferred else ())


@pytest.mark.parametrize(
    "arguments",
    [("cosine", 192, {"memory": "3MB"}), ("euclidean", 3, {}), ("jaccard", 64, {"method": "hnsw"})],
    ids=lambda arguments: arguments[0],
)
def test_no_call_compiles_after_a_warm_up(arguments):
    command = [sys.executable, "-c", EXERCISE, repr(arguments)]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert process.stdout == "8398\n", process.stderr


def test_a_warm_up_covers_the_lean_graph_that_auto_selects_with_no_budget():
    code = """
import numpy as np, leveret as lv
from leveret.kernels.jit import Kernel
index = lv.Index("cosine")
index.warm_up()
del Kernel._compile
index.add(np.random.default_rng(0).standard_normal((8000, 512), np.float32))
print(index.search(index.get(0), 1, effort=9).ids.shape)
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stdout == "(1,)\n", process.stderr


@pytest.mark.parametrize("method", ["graph", "ivf"])
def test_a_curve_is_measured_on_first_use_and_equals_an_eager_one(method):
    index, eager = (build_index(ROWS, method=method, audit=mode) for mode in ("adapt", "off"))
    (
        index.search(QUERIES[0]),
        index.search(QUERIES[0], 50, effort=9),
        index.search(QUERIES[0], 1, recall=1),
    )
    assert (get_measured_ks(index), get_measured_ks(eager)) == ({10}, {1, 3, 10, 30, 100})
    assert measure_recall(index, ROWS, QUERIES, 50) >= 0.94
    assert get_measured_ks(index) == {10, 30, 100}
    index.warm_up()
    assert get_measured_ks(index) == get_measured_ks(eager)
    assert index.describe()["recall_curve"] == eager.describe()["recall_curve"]


def test_a_stored_index_has_every_curve():
    index = build_index(ROWS, method="graph")
    loaded = pickle.loads(pickle.dumps(index))
    assert loaded._snapshot.data.calibration.ks == {1, 3, 10, 30, 100}
    assert_same(loaded.search(QUERIES[0], 2), index.search(QUERIES[0], 2))


def test_a_recalibration_measures_the_ks_that_are_in_use():
    index = build_index(ROWS[:4000], method="graph")
    index.search(QUERIES[0], 1)
    for start in range(4000, 5000, 500):
        index.add(ROWS[start : start + 500])
    assert index._snapshot.data.calibration.ks == {1, 10}
    assert measure_recall(index, ROWS, QUERIES, 30) >= 0.94


def test_threads_share_one_measurement(monkeypatch):
    from leveret.index import deferred_curves

    index, calls, measure = (
        build_index(ROWS, method="graph"),
        [],
        deferred_curves.measure_more_curves,
    )
    monkeypatch.setattr(
        deferred_curves,
        "measure_more_curves",
        lambda *args: calls.append(args[-1]) or measure(*args),
    )
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda row: index.search(ROWS[row], 1).ids[0], range(8)))
    assert (calls, results) == ([{1}], list(range(8)))


def test_a_collection_warms_up_and_stays_usable():
    with lv.Collection(None, "cosine", method="flat") as collection:
        collection.warm_up()
        collection.add(ROWS[:10])
        assert collection.search(ROWS[3], 1).ids.tolist() == [3]
