"""Group rows that are connected by distances of at most a radius, without listing every close pair.

A row with few neighbours is searched, which gives all its edges. A row with many becomes a *pivot*:
its unprocessed neighbours join it as *members* and are never searched. The only edges that this
misses are between members of two pivots. The triangle inequality rules out most of those, and the
rest are checked only while the two pivots are in different groups.
"""

from typing import Any, NamedTuple

import numpy as np

from leveret.index.audit import Auditor
from leveret.index.filters import IdFilter
from leveret.index.radius import RangeResults
from leveret.index.request import SearchRequest
from leveret.index.snapshot import IndexSnapshot
from leveret.kernels.bitset import find_unset_rows
from leveret.kernels.simd import Doubles, Longs
from leveret.kernels.threads import iter_ranges, run_parallel
from leveret.metrics import COSINE, DOT
from leveret.store.ids import Ids

_BATCH_SIZE = 512  # trades overhead per call against searching rows that a pivot would absorb
_MAX_BATCH_K = 250  # a row that fills over half of this many results becomes a pivot
_RELATIVE_MARGIN, _CHORD_MARGIN = 1e-4, 1e-6  # cover the rounding of float32 distances


class _Pivot(NamedTuple):
    row: int
    members: Longs
    offsets: Doubles  # how much nearer than the pivot each member can be to any row


def find_groups(snapshot: IndexSnapshot, radius: float, request: SearchRequest) -> list[Longs]:
    """Return the connected components of two or more live rows, sorted by their first row."""
    if not snapshot.live_count or (data := snapshot.data) is None:
        return []
    rows = find_unset_rows(data.rows.tombstones, len(data.rows))
    contents = snapshot.settings, snapshot.vector_format, data, Ids(len(data.rows))
    snapshot = IndexSnapshot(*contents, auditor=Auditor("off"))  # these queries are the rows
    finder = _GroupFinder(snapshot, rows, radius, request)
    finder.search_rows()
    finder.connect_pivots()
    labels = finder.update_labels()
    rows = rows[np.bincount(labels[rows])[labels[rows]] > 1]
    rows = rows[np.argsort(labels[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1) if len(rows) else []
    return sorted(groups, key=lambda group: group[0])


class _GroupFinder:
    """The state of one grouping of the live `rows` of a snapshot whose ids are row numbers."""

    def __init__(
        self, snapshot: IndexSnapshot, rows: Longs, radius: float, request: SearchRequest
    ) -> None:
        self._snapshot, self._rows, self._request = snapshot, rows, request
        self._metric, row_count = snapshot.settings.metric.kind, snapshot.ids.count
        with np.errstate(over="ignore"):
            self._radius = float(np.float32(radius))  # as `range_search` compares it
        self._labels = np.arange(row_count)
        self._is_processed = np.zeros(row_count, bool)
        self._edges: list[Longs] = []  # not yet applied to `_labels`
        self._edge_count = 0
        self._pivots: list[_Pivot] = []
        self._max_norm: float | None = None

    def search_rows(self) -> None:
        """Search every row that no pivot has absorbed, and record its edges."""
        # In random order a batch seldom holds many copies of one row, each costly to search.
        order = np.random.default_rng(0).permutation(self._rows)

        def search_batch(start: int, stop: int) -> None:
            batch = order[start:stop][~self._is_processed[order[start:stop]]]
            if len(batch):
                self._search_batch(batch)

        for stop in (8, 64):  # small batches find the largest groups cheaply
            search_batch(0, stop)
        run_parallel(search_batch, len(order), _BATCH_SIZE, 1, "Finding duplicates")

    def connect_pivots(self) -> None:
        """Add the edges between members that join two groups."""
        if len(self._pivots) < 2:
            return
        pivot_labels = self.update_labels()[[pivot.row for pivot in self._pivots]]
        pivot_indices = np.full(len(self._labels), -1)
        for index, pivot in enumerate(self._pivots):
            pivot_indices[pivot.members] = index
        for index, pivot in enumerate(self._pivots):
            # A pair of pivots is checked once, from the earlier one.
            if not pivot.offsets.any() or (pivot_labels[index:] == pivot_labels[index]).all():
                continue
            bound = self._from_metric(self._compute_bounds(pivot.offsets.max()))
            _, candidates, distances = self._find_within(np.array([pivot.row]), bound)
            is_later = pivot_indices[candidates] > index
            candidates, distances = candidates[is_later], distances[is_later]
            for start, stop in iter_ranges(0, len(candidates), _BATCH_SIZE):
                batch = candidates[start:stop]
                batch = batch[pivot_labels[pivot_indices[batch]] != pivot_labels[index]]
                if len(joined := self._select_joined(pivot, batch, float(distances[start]))):
                    self._add_edges(np.full(len(joined), pivot.row), joined)
                    is_merged = np.isin(pivot_labels, pivot_labels[pivot_indices[joined]])
                    pivot_labels[is_merged] = pivot_labels[index]

    def update_labels(self) -> Longs:
        """Return each row's component, given every edge so far."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        labels = self._labels
        if self._edge_count:
            sources, targets = labels[np.hstack(self._edges)]
            graph = coo_array((np.ones(len(sources), bool), (sources, targets)), (len(labels),) * 2)
            labels[:] = connected_components(graph, directed=False)[1][labels]
        self._edges, self._edge_count = [], 0
        return labels

    def _search_batch(self, batch: Longs) -> None:
        starts, neighbors, distances = self._find_within(batch, self._radius, _MAX_BATCH_K)
        counts = np.diff(starts)
        is_complete = counts <= _MAX_BATCH_K // 2
        self._add_edges(batch.repeat(counts), neighbors)
        self._is_processed[batch[is_complete]] = True
        if self._metric != DOT:  # an exact copy has the same neighbours
            self._is_processed[neighbors[(distances == 0) & is_complete.repeat(counts)]] = True
        for row in batch[~is_complete].tolist():
            if not self._is_processed[row]:
                self._add_pivot(row)

    def _add_pivot(self, row: int) -> None:
        _, neighbors, distances = self._find_within(np.array([row]), self._radius)
        self._add_edges(np.full(len(neighbors), row), neighbors)
        self._is_processed[row] = True
        is_new = ~self._is_processed[neighbors]
        members = neighbors[is_new]
        self._is_processed[members] = True
        if not len(members):
            return
        if self._metric == DOT:  # |⟨a, x⟩ − ⟨p, x⟩| ≤ ‖a − p‖ ‖x‖
            if self._max_norm is None:
                self._max_norm = float(self._compute_norms(self._rows, 0).max())
            vector = self._snapshot.get_vectors(np.array([row]))
            offsets = self._compute_norms(members, vector) * self._max_norm
        else:
            offsets = self._to_metric(distances[is_new].astype(np.float64))
        self._pivots.append(_Pivot(row, members, offsets))

    def _select_joined(self, pivot: _Pivot, candidates: Longs, min_distance: float) -> Longs:
        """Return the `candidates`, all `min_distance` or more from `pivot`, near a member."""
        bounds = self._compute_bounds(pivot.offsets)
        members = pivot.members[bounds >= self._to_metric(min_distance)]
        if not len(members) or not len(candidates):
            return candidates[:0]
        request = self._request._replace(k=1, allow=IdFilter(members, is_single_use=True))
        _, distances = self._snapshot.search_parsed(self._snapshot.get_vectors(candidates), request)
        return candidates[distances[:, 0] <= self._radius]

    def _find_within(self, rows: Longs, radius: float, max_k: float = np.inf) -> RangeResults:
        queries = self._snapshot.get_vectors(rows)
        return self._snapshot.range_search(queries, radius, self._request, max_k)

    def _add_edges(self, sources: Longs, targets: Longs) -> None:
        edges = np.vstack([sources, targets])[:, self._labels[sources] != self._labels[targets]]
        self._edges.append(edges)
        self._edge_count += edges.shape[1]
        if self._edge_count > len(self._labels):
            self.update_labels()

    def _compute_norms(self, rows: Longs, origin: Any) -> Doubles:
        norms = np.empty(len(rows))
        for start, stop in iter_ranges(0, len(rows), _BATCH_SIZE):
            vectors = self._snapshot.get_vectors(rows[start:stop]).astype(np.float64)
            norms[start:stop] = np.linalg.norm(vectors - origin, axis=1)
        return norms

    def _to_metric(self, distance: Any) -> Any:
        """Convert cosine distance to chord length, which obeys the triangle inequality."""
        return np.sqrt(2 * distance) if self._metric == COSINE else distance

    def _from_metric(self, distance: float) -> float:
        return distance * distance / 2 if self._metric == COSINE else distance

    def _compute_bounds(self, offsets: Any) -> Any:
        """Return how far from a pivot a neighbour of the members at `offsets` can be."""
        bound = self._to_metric(self._radius) + offsets
        if self._metric == COSINE:
            return bound * (1 + _RELATIVE_MARGIN) + _CHORD_MARGIN
        return bound + _RELATIVE_MARGIN * (abs(bound) + abs(self._radius))
