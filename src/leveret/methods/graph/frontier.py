"""The priority queue of a traversal: the steps that it may take next, smallest value first.

Most entries are never popped, so the queue is unordered. Entries are appended a register at a time,
and one scan for the minimum of each lane yields several steps at once. A key is the float32 value
with the entry's index in its low 14 bits, so that scan takes one instruction a register. The
caller keeps the size.
"""

import math

from numpy import float32, int32

from leveret.kernels.jit import inline
from leveret.kernels.memory import allocate
from leveret.kernels.simd import (
    LANES,
    FloatLanes,
    Floats,
    IntLanes,
    Ints,
    Mask,
    Struct,
    compress,
    count_true,
    from_bits,
    iota,
    load,
    minimum,
    splat,
    store,
    to_bits,
    where,
)

CAPACITY = 1 << 14  # each doubling costs the keys one bit of precision
MAX_DISTANCE = float32(3e38)
_REMOVED = float32(math.inf)
_INDEX_MASK = CAPACITY - 1
_KEY_EPSILON = float32(1e-30)  # a key of 0 would be subnormal, and some processes flush those
_UNROLLED_LANES = 4 * LANES  # four independent minima hide the instruction's latency


class Frontier(Struct):
    keys: Floats
    steps: Ints
    min_keys: Floats  # the output of `select_min_keys`

    @staticmethod
    def create() -> "Frontier":
        size = CAPACITY + _UNROLLED_LANES
        return Frontier(allocate(size, float32), allocate(size, int32), allocate(LANES, float32))


@inline
def push_step(frontier: Frontier, size: int, value: float32, step: int) -> None:
    """Write an entry at index `size`. It counts only if the caller then increments its size."""
    frontier.keys[size] = from_bits(to_bits(value + _KEY_EPSILON) & ~_INDEX_MASK | size)
    frontier.steps[size] = step


@inline
def push_steps(
    frontier: Frontier, size: int, mask: Mask, values: FloatLanes, steps: IntLanes
) -> int:
    """Append the lanes in `mask`, and return the new size."""
    keys = to_bits(compress(mask, values + _KEY_EPSILON)) & ~_INDEX_MASK | iota() + size
    store(frontier.keys, size, from_bits(keys))
    store(frontier.steps, size, compress(mask, steps))
    return size + count_true(mask)


@inline
def compact_frontier(frontier: Frontier, size: int, threshold: float32) -> int:
    """Keep the first `CAPACITY / 4` entries below `threshold`, and return the new size."""
    new_size = 0
    for i in range(0, size, LANES):
        keys = where(iota() < size - i, load(frontier.keys, i), _REMOVED)
        new_size = push_steps(frontier, new_size, keys < threshold, keys, load(frontier.steps, i))
    return minimum(new_size, CAPACITY // 4)


@inline
def select_min_keys(frontier: Frontier, size: int, max_count: int, threshold: float32) -> int:
    """Write the `max_count` least lane minima below `threshold` to `min_keys`, and count them."""
    keys = frontier.keys
    a = b = c = d = splat(float32, _REMOVED)
    for i in range(size, size + _UNROLLED_LANES, LANES):
        store(keys, i, a)
    for i in range(0, size, _UNROLLED_LANES):
        a, b = minimum(a, load(keys, i)), minimum(b, load(keys, i + LANES))
        c, d = minimum(c, load(keys, i + 2 * LANES)), minimum(d, load(keys, i + 3 * LANES))
    minima = minimum(minimum(a, b), minimum(c, d))
    store(frontier.min_keys, 0, minima)
    ranks = splat(int32, 0)
    for lane in range(LANES):
        ranks += where(frontier.min_keys[lane] < minima, splat(int32, 1), 0)
    mask = (ranks < max_count) & (minima < threshold)
    store(frontier.min_keys, 0, compress(mask, minima))
    return count_true(mask)


@inline
def pop_step(frontier: Frontier, key: float32) -> int:
    """Remove the entry with this `key`, and return its step."""
    index = to_bits(key) & _INDEX_MASK
    frontier.keys[index] = _REMOVED
    return frontier.steps[index]
