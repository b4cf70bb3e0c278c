"""The `memory` budget, and vectors that are kept on disk."""

import os
import pickle
import re
import tracemalloc

import numpy as np
import pytest
from reference import (
    assert_same,
    build_index,
    compute_overlap,
    make_rows_and_queries,
    measure_recall,
)

import leveret as lv
from leveret.kernels.memory import allocate

ROWS, QUERIES = make_rows_and_queries(20_000, 1500, dim=256)


def has_file_backed_vectors(index):
    buffer = index._snapshot.data.rows.vectors.data.base
    return type(buffer).__name__ in ("_FileArena", "memoryview")


@pytest.mark.parametrize(
    ("memory", "method", "vectors", "codec"),
    [
        ("1GB", "graph", "memory", None),
        ("28MB", "graph", "memory", None),
        ("24.5MB", "ivf", "memory", "RaBitQ(bits=4"),
        ("8MB", "graph", "disk", None),
        ("4.5MB", "ivf", "disk", "RaBitQ(bits=4"),
        ("2MB", "ivf", "disk", "RaBitQ(bits=2"),
    ],
)
def test_a_budget_selects_the_method_and_meets_the_recall_target(memory, method, vectors, codec):
    index = build_index(ROWS, "cosine", memory=memory)
    description = index.describe()
    assert (description["method"], description["vectors"]) == (method, vectors)
    assert description["bytes"]["total"] <= description["memory"]
    assert has_file_backed_vectors(index) == (vectors == "disk")
    assert ("layout" in description["settings"]) == (memory in ("28MB", "8MB"))
    if codec:
        assert description["settings"]["codec"].startswith(codec)
        assert f"fits in {memory}" in description["reason"]
    assert description["search_plan"]["method"] == method
    assert measure_recall(index, ROWS, QUERIES) >= 0.94
    assert index.describe(recall=1)["search_plan"]["method"] == "scan"
    assert measure_recall(index, ROWS, QUERIES[:5], recall=1) == 1


@pytest.mark.parametrize("keep_vectors", [True, False])
@pytest.mark.parametrize(
    "ids", [None, [f"row {i}" for i in range(len(ROWS))]], ids=["default", "string"]
)
def test_an_insufficient_budget_reports_the_minimum(keep_vectors, ids):
    index = lv.Index("dot", memory="100kB", keep_vectors=keep_vectors)
    with pytest.raises(lv.InputError, match="do not fit in 100kB") as error:
        index.add(ROWS, ids)
    assert len(index) == 0
    min_budget = re.search(r"memory='(.*)'", str(error.value))[1]
    keys = ids or range(len(ROWS))

    def build_and_update(memory):
        index = build_index(ROWS, "dot", ids=ids, memory=memory, keep_vectors=keep_vectors)
        assert index.delete(keys[0]) == 1
        index.add(ROWS[:2] * 2, keys[:2])
        return index

    index = build_and_update(min_budget)
    assert len(index._snapshot.data.rows) == len(ROWS) + 2  # so nothing was rebuilt
    description = index.describe()
    assert 0.8 < description["bytes"]["total"] / description["memory"] <= 1
    with pytest.raises(lv.InputError, match="do not fit"):
        build_and_update(description["memory"] * 0.97)
    index.add(ROWS, keys)
    assert index.describe()["bytes"]["total"] <= description["memory"]


def test_a_delete_succeeds_within_a_budget_that_has_no_capacity_for_stored_ids():
    rows = ROWS[:, :16]
    with pytest.raises(lv.InputError) as error:
        build_index(rows, memory=1000)
    min_budget = re.search(r"memory='(.*)'", str(error.value))[1]
    budget = lv.Index("dot", memory=min_budget).describe()["memory"] - 16 * len(rows)
    index = build_index(rows, memory=budget)
    for start in range(0, 12_000, 4000):
        assert index.delete(range(start, start + 4000)) == 4000
        assert index.describe()["bytes"]["total"] <= budget
    assert index.search(rows[:50]).ids.min() >= 12_000


@pytest.mark.parametrize("keep_vectors", [True, False])
def test_a_growing_index_stays_within_its_budget(keep_vectors):
    index = lv.Index("cosine", recall=0.8, memory="3.4MB", keep_vectors=keep_vectors)
    configs = set()
    for start in range(0, len(ROWS), 110):
        index.add(ROWS[start : start + 110])
        description = index.describe()
        assert description["bytes"]["total"] <= 3.4e6
        configs.add((description["vectors"], description["settings"].get("codec")))
    assert len(configs) >= 3
    assert index.describe(query_count=len(QUERIES))["search_plan"]["method"] == "ivf"
    assert compute_overlap(index.search(QUERIES).ids, ROWS, QUERIES, "cosine") >= 0.79


def test_vectors_stay_on_disk_after_a_load_a_pickle_and_an_add(tmp_path):
    index = build_index(ROWS[:19_000], memory="8MB")
    index.save(tmp_path / "index")
    for restored in (lv.load(tmp_path / "index"), pickle.loads(pickle.dumps(index))):
        assert has_file_backed_vectors(restored)
        assert_same(restored.search(QUERIES), index.search(QUERIES))
        restored.add(ROWS[19_000:])
        assert has_file_backed_vectors(restored)
        np.testing.assert_array_equal(restored.get(range(20_000)), ROWS)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_cannot_overwrite_the_vectors_on_disk():
    index = build_index(ROWS[:19_000], memory="8MB")
    read_fd, write_fd = os.pipe()
    index.add(ROWS[19_000])  # the file now has extra capacity
    if not (child_pid := os.fork()):
        os.read(read_fd, 1)
        index.add(ROWS[0])
        os._exit(0)
    index.add(ROWS[19_001])
    os.write(write_fd, b"x")
    os.waitpid(child_pid, 0)
    np.testing.assert_array_equal(index.get(19_001), ROWS[19_001])


@pytest.mark.parametrize("dim", [256, 250])
def test_a_mapped_file_is_encoded_without_a_copy_in_memory(tmp_path, monkeypatch, dim):
    np.save(tmp_path / "rows.npy", np.tile(ROWS[:, :dim], (5, 1)))
    rows, sizes = np.load(tmp_path / "rows.npy", mmap_mode="r"), []
    monkeypatch.setattr("leveret.store.vectors.MAX_TEMPORARY_BYTES", 1 << 20)
    monkeypatch.setattr(
        "leveret.store.vectors.allocate", lambda n, dtype: sizes.append(n) or allocate(n, dtype)
    )
    build_index(rows[:2000], keep_vectors=False)
    tracemalloc.start()
    index = build_index(rows, keep_vectors=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + max(sizes) < rows.nbytes / 2
    assert index.search(rows[77], 1, effort=10).ids[0] % len(ROWS) == 77


@pytest.mark.parametrize(
    ("memory", "expected_bytes"),
    [("2GB", 2 * 10**9), ("1.5 GiB", 3 << 29), ("200mb", 2 * 10**8), ("64", 64), (1e6, 10**6)],
)
def test_memory_sizes_are_parsed(memory, expected_bytes):
    assert lv.Index("dot", memory=memory).describe()["memory"] == expected_bytes


@pytest.mark.parametrize("memory", ["", "lots", "-1GB", "2 GBs", 0, True, float("nan"), [1]])
def test_an_invalid_memory_size_is_rejected(memory):
    with pytest.raises(lv.InputError, match="memory must be"):
        lv.Index("dot", memory=memory)
