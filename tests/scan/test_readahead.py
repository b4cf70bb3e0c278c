"""The requests for vectors on disk, with the C functions replaced by Python callbacks."""

import ctypes
import mmap

import numpy as np
import pytest
from reference import assert_same, build_index, make_rows_and_queries

from leveret.scan import readahead

pytestmark = pytest.mark.skipif(not hasattr(mmap, "MADV_WILLNEED"), reason="needs madvise")
ROWS, QUERIES = make_rows_and_queries(3000, 40, dim=256)
Callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 3)


class FakeSystem:
    """A clock on which every re-ranking is slow, and a disk whose reads the test counts."""

    def __init__(self, monkeypatch):
        self.requests, self.read_count, self.seconds = [], 0, 0
        self.functions = {
            name: Callback(getattr(self, name))
            for name in ("madvise", "getrusage", "clock_gettime")
        }
        monkeypatch.setattr(readahead, "_find_function", self.find_function)

    def find_function(self, name):
        return ctypes.cast(self.functions[name], ctypes.c_void_p).value

    def madvise(self, address, size, advice):
        self.requests.append((address, size, advice))
        return 0

    def getrusage(self, _, address, __):
        (ctypes.c_int64 * 18).from_address(address)[9] = self.read_count
        return 0

    def clock_gettime(self, _, address, __):
        self.seconds += 1
        (ctypes.c_int64 * 2).from_address(address)[:] = self.seconds, 0
        return 0


@pytest.mark.parametrize("method", ["graph", "ivf"])
def test_rows_are_requested_only_while_searches_read_from_disk(monkeypatch, method):
    expected = build_index(ROWS, method=method, memory="1.2MB").search(QUERIES[0], effort=20)
    index = build_index(ROWS, method=method, memory="1.2MB")
    system, vectors = FakeSystem(monkeypatch), index._snapshot.data.rows.vectors.matrix
    for query in QUERIES:
        system.requests.clear()
        index.search(query, effort=20)
    assert system.requests == []

    system.read_count += 1
    index.search(QUERIES[1], effort=20)
    result = index.search(QUERIES[0], effort=20)
    assert_same(result, expected)
    starts, sizes, advice = np.array(system.requests).T
    assert (advice == mmap.MADV_WILLNEED).all() and not (starts % mmap.PAGESIZE).any()
    for row in vectors[0].ctypes.data + result.ids * vectors.strides[0]:
        assert ((starts <= row) & (row + vectors.strides[0] <= starts + sizes)).any()


def test_vectors_in_memory_are_never_requested(monkeypatch):
    system = FakeSystem(monkeypatch)
    build_index(ROWS, method="graph").search(QUERIES, effort=20)
    assert (system.requests, system.seconds) == ([], 0)
