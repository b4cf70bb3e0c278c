"""Search at the effort that each query needs, by the stopping rule and a stream's policy."""

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leveret.index.ladder import SCAN_LEVEL, Ladder, Policy
from leveret.index.query_profile import MIN_SAMPLE_COUNT
from leveret.index.query_stream import QueryStream
from leveret.kernels.simd import Floats, Longs
from leveret.search.features import DIFFICULTY, FEATURE_COUNT
from leveret.search.monitor import POLICY_VERSION, review_batch, review_queries
from leveret.search.searcher import AnySearcher, Reviewer

_PILOT_SIZE = 32  # queries that identify a batch's profile before it is searched
_MIN_PILOTED_COUNT = 512  # a smaller batch does not repay searching them twice
_MIN_GROUP_SIZE = 32  # fewer queries do not repay the scratch that each new batch size needs
_MAX_FEATURE_ROWS = 4096  # a sample of a larger batch describes it as well
_STALE_VERSION = -1  # makes the monitor call for Python after every query


class _Pass(NamedTuple):
    """The results of searching a batch at one level."""

    level: float
    found: Longs
    distances: Floats
    costs: Longs
    difficulties: Floats
    features: Floats  # of every query, or of a sample of a large batch


class AdaptiveSearcher:
    """A searcher that meets a recall target for any queries. It is thread-safe.

    Results come from `ladder`. Audits use `audit_ladder`, which has the k of the target and
    returns row numbers.
    """

    search_one: Callable[[NDArray[Any]], tuple[Longs, Floats]]

    def __init__(self, ladder: Ladder, audit_ladder: Ladder, stream: QueryStream) -> None:
        self._ladder, self._audit_ladder, self._stream = ladder, audit_ladder, stream
        base = ladder.searcher
        self.rows, self.k, self.labels = base.rows, base.k, base.labels
        self.search_index, self.effort = base.search_index, base.effort
        self._reference = weakref.ref(self)  # a cycle would keep the rows until a collection
        self._review_queries = review_queries.bind(stream.monitor)
        self._unused_flag = np.empty(1, np.int64)
        self._bound: tuple[float, int] | None = None
        if self.rows.device is None:
            self._bind_search_one()
        else:
            self.search_one = partial(_search_as_batch, self._reference)

    def make_candidate_searcher(self, k: int, uses_index: bool) -> AnySearcher:
        ladder = self._ladder
        searcher = ladder.searcher.make_candidate_searcher(k, uses_index)
        if not uses_index:
            return searcher
        ladder = Ladder(searcher, ladder.effort_growth, ladder.costs)
        return AdaptiveSearcher(ladder, self._audit_ladder, self._stream)

    def finish_audits(self) -> None:
        self._stream.finish_audits(self._audit_ladder)

    def search_batch(self, queries: Any, threads: int) -> tuple[Longs, Floats, Longs]:
        """Return each query's labels, distances and the cost of its first search."""
        if len(queries) < MIN_SAMPLE_COUNT:
            return self._search_small_batch(queries, threads)
        ladder, stream, count = self._ladder, self._stream, len(queries)
        policy, mean = stream.policy, np.empty(FEATURE_COUNT, np.float32)
        if stream.has_known_profiles and (
            count >= _MIN_PILOTED_COUNT or ladder.prefers_scan(policy, count)
        ):
            pilot = self._search_at(0, queries[:_PILOT_SIZE], 1)
            policy = stream.guess_policy(pilot.features.mean(axis=0), _PILOT_SIZE)
        if ladder.prefers_scan(policy, count):
            return ladder.get_searcher(SCAN_LEVEL).search_batch(queries, threads)
        result = self._search_at(policy.level, queries, threads)
        if stream.monitor.is_tracking:
            is_routine = review_batch(stream.monitor, count, result.features, mean)
            if not is_routine or policy != stream.policy:
                get_queries = partial(ladder.searcher.copy_queries, queries)
                policy = stream.review_batch(self._audit_ladder, get_queries, count, mean, threads)
        return self._search_again(queries, result, policy, threads)

    def _search_small_batch(self, queries: Any, threads: int) -> tuple[Longs, Floats, Longs]:
        """Search queries that are too few to audit, as part of the stream of single queries."""
        stream, count = self._stream, len(queries)
        level, version = self._select_first_search(count)
        result = self._search_at(level, queries, threads)
        if self._review_queries(version, self._unused_flag, result.features):
            return result.found, result.distances, result.costs
        get_queries = partial(self._ladder.searcher.copy_queries, queries)
        stream.review_queries(self._audit_ladder, get_queries, count)
        return self._search_again(queries, result, stream.policy, threads)

    def _select_first_search(self, count: int) -> tuple[float, int]:
        """Return the level and the policy version. Before a scan, it only serves the monitor."""
        version, policy = self._stream.monitor.counters.item(POLICY_VERSION), self._stream.policy
        if self._ladder.prefers_scan(policy, count):
            return 0, _STALE_VERSION
        return policy.level, version

    def _search_at(self, level: float, queries: Any, threads: int) -> _Pass:
        count, searcher = len(queries), self._ladder.get_batch_searcher(level, len(queries))
        stride = count // _MAX_FEATURE_ROWS + 1
        features = np.empty((-(-count // stride), FEATURE_COUNT), np.float32)
        difficulties = features[:, DIFFICULTY] if stride == 1 else np.empty(count, np.float32)

        def record_block(start: int, block: Floats) -> None:
            if stride > 1:
                difficulties[start : start + len(block)] = block[:, DIFFICULTY]
                start, block = -(-start // stride), block[-start % stride :: stride]
            features[start : start + len(block)] = block

        results = searcher.search_batch(queries, threads, None, record_block)
        # A query that the batch's scan has answered must not be searched again.
        difficulties = np.where(results[2] > searcher.max_bytes, -np.inf, difficulties)
        return _Pass(level, *results, difficulties, features)

    def _search_again(
        self, queries: Any, result: _Pass, policy: Policy, threads: int
    ) -> tuple[Longs, Floats, Longs]:
        """Return `result` with new results for the queries that `policy` assigns a higher level."""
        ladder, (first_level, found, distances, costs, difficulties, _) = self._ladder, result
        if ladder.prefers_scan(policy, len(found)):
            return ladder.get_searcher(SCAN_LEVEL).search_batch(queries, threads)
        threshold = policy.threshold if policy.level <= first_level else -math.inf
        pending = (difficulties > threshold).nonzero()[0]
        if len(pending) < _MIN_GROUP_SIZE and self.rows.device is None:
            for i in pending.tolist():
                level = policy.assign_level(difficulties.item(i))
                if searcher := ladder.select_searcher(level, first_level, costs.item(i)):
                    found[i], distances[i] = searcher.search_one(queries[i])
            return found, distances, costs
        levels = policy.assign_levels(difficulties[pending])
        pending, levels = pending[levels > first_level], levels[levels > first_level]
        levels = ladder.select_scans(levels, first_level, costs[pending])
        for level in set(levels.tolist()):
            batch = pending[levels == level]
            searcher = ladder.get_batch_searcher(level, len(batch))
            subset = queries if len(batch) == len(queries) else queries[batch]
            found[batch], distances[batch], _ = searcher.search_batch(subset, threads)
        return found, distances, costs

    def _bind_search_one(self) -> None:
        """Point `search_one` at the searcher of the current policy, so that it costs no call."""
        level, version = self._select_first_search(1)
        if self._bound != (level, version):
            respond = partial(_respond, self._reference, level)
            reviewer = Reviewer(self._stream.monitor, version, respond)
            searcher = replace(self._ladder.get_searcher(level), reviewer=reviewer)
            self._bound, self.search_one = (level, version), searcher.search_one

    def _respond(
        self, first_level: float, query: NDArray[Any], features: Floats, costs: Longs
    ) -> tuple[Longs, Floats] | None:
        ladder, stream = self._ladder, self._stream
        stream.review_queries(self._audit_ladder, partial(ladder.searcher.copy_queries, query), 1)
        self._bind_search_one()
        if ladder.prefers_scan(policy := stream.policy, 1):
            return ladder.get_searcher(SCAN_LEVEL).search_one(query)
        level = policy.assign_level(features.item(DIFFICULTY))
        searcher = ladder.select_searcher(level, first_level, costs.item())
        return searcher.search_one(query) if searcher else None


def _respond(reference: "weakref.ref[AdaptiveSearcher]", *arguments: Any) -> Any:
    return (searcher := reference()) and searcher._respond(*arguments)


def _search_as_batch(reference: Any, query: NDArray[Any]) -> tuple[Longs, Floats]:
    found, distances, _ = reference().search_batch(query.reshape(1, -1), 1)
    return (found[0], distances[0]) if query.ndim == 1 else (found, distances)
