"""Request all the candidates of a batch from disk at once, before they are re-ranked.

Page faults would read them one at a time. A request is a system call for each row, which costs more
than re-ranking a cached row. So requests start once a slow re-ranking proves to have read from
disk, and stop once they no longer cause any reads.
"""

import ctypes
import mmap
import time
from collections.abc import Callable
from functools import cache

import numpy as np

from leveret.kernels.jit import kernel
from leveret.kernels.memory import is_on_disk
from leveret.kernels.simd import Longs, Struct
from leveret.kernels.simd.calls import call_native
from leveret.scan.candidates import ROW_MASK, CandidateLists, prune_candidates
from leveret.store.vectors import Vectors

_SLOW_NANOSECONDS = 2000  # for each row; a faster re-ranking is not worth a system call to check
_COLD_CALLS = 8  # that make requests after one that read from disk
_RUSAGE_SELF = 0
# Indices of `state`, which starts with a `struct timespec` or a `struct rusage` of 18 words.
_SECONDS, _NANOSECONDS, _MAJOR_FAULTS, _INPUT_BLOCKS = 0, 1, 9, 11
_START, _ROW_COUNT, _READ_COUNT, _REMAINING_CALLS = range(18, 22)


class _Readahead(Struct):
    candidate_lists: CandidateLists
    first_address: int
    row_bytes: int
    page_bytes: int
    madvise: int  # this, `getrusage` and `clock_gettime` are addresses of C functions
    advice: int
    getrusage: int
    clock_gettime: int
    clock_id: int
    state: Longs
    state_address: int


@cache
def _find_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value or 0


def add_readahead(
    rerank: Callable[[], bool], lists: CandidateLists, vectors: Vectors
) -> list[Callable[[], bool | None]]:
    """Return the calls that run `rerank`, with readahead if `vectors` are mapped from a file."""
    if not (hasattr(mmap, "MADV_WILLNEED") and len(vectors) and is_on_disk(vectors.data)):
        return [rerank]
    state = np.zeros(_REMAINING_CALLS + 1, np.int64)
    state[_REMAINING_CALLS] = 1
    readahead = _Readahead(
        lists, vectors.data.ctypes.data, vectors.pitch * vectors.itemsize, mmap.PAGESIZE,
        _find_function("madvise"), mmap.MADV_WILLNEED, _find_function("getrusage"),
        _find_function("clock_gettime"), time.CLOCK_MONOTONIC, state, state.ctypes.data,
    )  # fmt: skip
    return [_request_rows.bind(readahead), rerank, _detect_reads.bind(readahead)]


@kernel
def _request_rows(readahead: _Readahead) -> None:
    lists, state = readahead.candidate_lists, readahead.state
    call_native(readahead.clock_gettime, readahead.clock_id, readahead.state_address, 0)
    state[_START], state[_ROW_COUNT] = state[_SECONDS] * 10**9 + state[_NANOSECONDS], 0
    for slot in range(len(lists.lengths)):
        keys = prune_candidates(lists, slot)
        state[_ROW_COUNT] += len(keys)
        for i in range(len(keys) * (state[_REMAINING_CALLS] > 0)):
            address = readahead.first_address + (keys[i] & ROW_MASK) * readahead.row_bytes
            offset = address & readahead.page_bytes - 1
            size = offset + readahead.row_bytes
            call_native(readahead.madvise, address - offset, size, readahead.advice)


@kernel
def _detect_reads(readahead: _Readahead) -> None:
    state = readahead.state
    call_native(readahead.clock_gettime, readahead.clock_id, readahead.state_address, 0)
    elapsed = state[_SECONDS] * 10**9 + state[_NANOSECONDS] - state[_START]
    state[_REMAINING_CALLS] -= 1
    if state[_REMAINING_CALLS] >= 0 or elapsed > _SLOW_NANOSECONDS * state[_ROW_COUNT]:
        call_native(readahead.getrusage, _RUSAGE_SELF, readahead.state_address, 0)
        read_count = state[_MAJOR_FAULTS] + state[_INPUT_BLOCKS]
        if read_count != state[_READ_COUNT]:
            state[_READ_COUNT], state[_REMAINING_CALLS] = read_count, _COLD_CALLS
