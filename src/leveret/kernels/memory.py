"""Arrays that are aligned to cache lines, use huge pages when large, and can grow in place."""

import contextlib
import mmap
import os
import tempfile
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

CACHE_LINE = 64
# Newly mapped pages are slower to touch than the heap's, so they must be huge or save a later copy.
_MIN_MAPPED_BYTES, _MIN_GROWABLE_BYTES = 1 << 21, 1 << 17
_COPY_CHUNK_BYTES = 64 << 20  # copied between checks for Ctrl-C


class _Arena(mmap.mmap):
    """The private mapping behind one array. Pages that were never written use no memory."""

    used_bytes = 0  # the size of the longest array that was grown in it


class _FileArena(mmap.mmap):
    owner_pid: int  # the process that may append: a fork shares these pages


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def allocate(length: int, dtype: DTypeLike, extra_capacity: int = 0) -> NDArray[Any]:
    """Return a 1-D array of zeros, to which `grow_array` can add `extra_capacity` elements."""
    itemsize = np.dtype(dtype).itemsize
    if length * itemsize < (_MIN_GROWABLE_BYTES if extra_capacity else _MIN_MAPPED_BYTES):
        raw = np.zeros(length * itemsize + CACHE_LINE, np.uint8)
        return np.ndarray(length, dtype, raw, offset=-raw.ctypes.data % CACHE_LINE)
    try:
        arena = _Arena(-1, (length + extra_capacity) * itemsize, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate {length * itemsize:,} bytes") from error
    # A random read then rarely misses the TLB as well as the cache.
    with contextlib.suppress(AttributeError, OSError):
        arena.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(length, dtype, arena)


def allocate_on_disk(length: int, dtype: DTypeLike, extra_capacity: int = 0) -> NDArray[Any]:
    """Allocate as `allocate` does, in an unnamed temporary file whose pages the OS may evict."""
    size = max((length + extra_capacity) * np.dtype(dtype).itemsize, 1)
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # or a full disk would kill the process at a write
            os.posix_fallocate(file.fileno(), 0, size)
        arena = _FileArena(file.fileno(), size)
    arena.owner_pid = os.getpid()
    return np.ndarray(length, dtype, arena)


def copy_array(
    array: NDArray[Any], length: int, extra_capacity: int = 0, on_disk: bool = False
) -> NDArray[Any]:
    """Return a new array of `length` elements that starts with those of `array`."""
    copy = (allocate_on_disk if on_disk else allocate)(length, array.dtype, extra_capacity)
    step = _COPY_CHUNK_BYTES // array.itemsize
    for start in range(0, len(array), step):
        chunk = array[start : start + step]
        copy[start : start + len(chunk)] = chunk
    return copy


def is_on_disk(array: NDArray[Any]) -> bool:
    """Return True if `array` is a view of a mapped file."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return isinstance(owner, mmap.mmap) and not isinstance(owner, _Arena)


def has_grown(array: NDArray[Any]) -> bool:
    """Return True if a longer array shares the memory of `array`."""
    return isinstance(array.base, _Arena) and array.base.used_bytes > array.nbytes


def grow_array(array: NDArray[Any], length: int, on_disk: bool = False) -> NDArray[Any]:
    """Return `array` extended to `length` with undefined elements, in amortised O(1) each.

    The result may share memory with `array`, whose readers are unaffected as long as only the new
    elements are written.
    """
    arena: Any = array.base
    if on_disk:
        is_extensible = isinstance(arena, _FileArena) and arena.owner_pid == os.getpid()
    else:
        is_extensible = isinstance(arena, _Arena)
    if is_extensible and len(arena) >= length * array.itemsize:
        arena.used_bytes = length * array.itemsize
        return np.ndarray(length, array.dtype, arena)
    return copy_array(array, length, len(array) // 2, on_disk)
