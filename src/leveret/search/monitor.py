"""Watch a stream of queries from compiled code, and call for Python only when it must act.

The monitor keeps a moving average of the queries' features, and tests its Mahalanobis distance
from an expected mean (a multivariate EWMA chart). Threads update it without a lock: a lost update
only drops one query from the average.
"""

from numpy import float32

from leveret.kernels.jit import inline, kernel
from leveret.kernels.simd import (
    LANES,
    Floats,
    Longs,
    Struct,
    fma,
    load,
    minimum,
    reduce_sum,
    splat,
    store,
)
from leveret.search.features import DIFFICULTY, FEATURE_COUNT

WINDOW_SIZE = 64  # the time constant of the average; a longer one detects less, and later
EFFECTIVE_SIZE = 2 * WINDOW_SIZE - 1  # of a plain average with the same variance
MAX_BATCH_WEIGHT = 256  # a larger batch would reveal differences that are too small to matter
_TEST_INTERVAL = 8  # queries; a test reads the whole whitening matrix

# Indices of `counters`. Python is called once SEEN reaches CALL_AT, and resets WINDOW_COUNT.
SEEN, CALL_AT, WINDOW_COUNT, HAS_SHIFTED, POLICY_VERSION = range(5)
# Indices of `limits`. The average of n has shifted at a squared distance of BIAS + NOISE / n.
MAX_DIFFICULTY, BIAS, NOISE = range(3)


class Monitor(Struct):
    is_tracking: int  # 0 to test only each query's difficulty
    whitening: Floats  # [feature][feature]
    expected: Floats
    average: Floats
    counters: Longs
    limits: Floats


@inline
def _has_shifted(monitor: Monitor, average: Floats, count: int) -> bool:
    squares = splat(float32, 0)
    for column in range(0, FEATURE_COUNT, LANES):
        sums = splat(float32, 0)
        for i in range(FEATURE_COUNT):
            difference = average[i] - monitor.expected[i]
            sums = fma(load(monitor.whitening, i * FEATURE_COUNT + column), difference, sums)
        squares = fma(sums, sums, squares)
    return bool(reduce_sum(squares) > monitor.limits[BIAS] + monitor.limits[NOISE] / float32(count))


@inline
def _track_query(monitor: Monitor, features: Floats, start: int) -> None:
    counters, average = monitor.counters, monitor.average
    count = counters[WINDOW_COUNT] + 1
    counters[WINDOW_COUNT], counters[SEEN] = count, counters[SEEN] + 1
    weight = float32(1) / float32(minimum(count, WINDOW_SIZE))
    for i in range(0, FEATURE_COUNT, LANES):
        old = load(average, i)
        store(average, i, fma(load(features, start + i) - old, weight, old))
    if count % _TEST_INTERVAL == 0:
        counters[HAS_SHIFTED] |= _has_shifted(monitor, average, minimum(count, EFFECTIVE_SIZE))


@kernel
def review_queries(monitor: Monitor, policy_version: int, flag: Longs, features: Floats) -> bool:
    """Track the rows of `features`. If Python must act, set `flag[0]` and return False."""
    counters, is_routine = monitor.counters, True
    for start in range(0, len(features), FEATURE_COUNT):
        is_routine &= features[start + DIFFICULTY] <= monitor.limits[MAX_DIFFICULTY]
        if monitor.is_tracking:
            _track_query(monitor, features, start)
    is_routine &= counters[SEEN] < counters[CALL_AT] and not counters[HAS_SHIFTED]
    is_routine &= counters[POLICY_VERSION] == policy_version
    flag[0] = not is_routine
    return is_routine


@kernel
def review_batch(monitor: Monitor, query_count: int, features: Floats, mean: Floats) -> bool:
    """Write the `mean` of `features`, and restart the average from it. Return False to act."""
    counters, row_count = monitor.counters, len(features) // FEATURE_COUNT
    for i in range(0, FEATURE_COUNT, LANES):
        sums = splat(float32, 0)
        for start in range(i, len(features), FEATURE_COUNT):
            sums += load(features, start)
        store(mean, i, sums / float32(row_count))
        store(monitor.average, i, load(mean, i))
    counters[WINDOW_COUNT], counters[SEEN] = query_count, counters[SEEN] + query_count
    has_shifted = _has_shifted(monitor, mean, minimum(query_count, MAX_BATCH_WEIGHT))
    return bool(counters[SEEN] < counters[CALL_AT] and not has_shifted)
