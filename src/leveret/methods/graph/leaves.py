"""Neighbour candidates from overlapping leaves, with no graph (as in PiPNN, arXiv 2602.21247).

Each row joins the groups of its nearest few random leaders. Each group is split into leaves in the
same way, and one product of a leaf with itself finds every member's nearest few in it. A small set
is also split at random, into leaves that cross every boundary between groups.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import int32

from leveret.kernels.simd import Ints, Longs
from leveret.kernels.threads import run_parallel
from leveret.methods.graph.nearest import MAX_CANDIDATES, NearestFinder
from leveret.store.int8_codes import NORM_SQ, STEP, Codes

_LEAF_ROWS = 384  # on average; trades the products of a leaf against the cost of gathering it
_MIN_GROUPS_PER_ROW, _MAX_GROUPS_PER_ROW, _LEAVES_PER_GROUP = 3, 7, 3
_RANDOM_FRACTION = 1 / 4  # of the candidates, where there are random leaves
# With more, the edges are too long to repay their slots. Under dot they still find large norms.
_MAX_RANDOM_LEAVES = 32
_MAX_GROUP_BYTES = 1 << 25  # a larger group is split at random, which bounds a thread's scratch
_CHUNK_BYTES = 1 << 21  # of codes that are assigned to groups at a time


class LeafPlan(NamedTuple):
    """How many groups a row joins, how many leaves in each, and what it takes from each leaf."""

    group_count: int
    leaf_count: int
    neighbor_count: int
    random_count: int  # from its random leaf

    @staticmethod
    def create(row_count: int, candidate_count: int, is_squared: bool) -> "LeafPlan":
        """Return a plan for about `candidate_count` candidates. Few rows need few leaves."""
        if row_count <= MAX_CANDIDATES:
            return LeafPlan(1, 1, candidate_count, 0)
        group_count = round(math.log2(row_count / 2000))
        group_count = min(max(group_count, _MIN_GROUPS_PER_ROW), _MAX_GROUPS_PER_ROW)
        has_random_leaves = row_count <= _MAX_RANDOM_LEAVES * MAX_CANDIDATES or not is_squared
        random_count = int(_RANDOM_FRACTION * candidate_count) * has_random_leaves
        neighbor_count = (candidate_count - random_count) / (group_count * _LEAVES_PER_GROUP)
        return LeafPlan(group_count, _LEAVES_PER_GROUP, max(round(neighbor_count), 2), random_count)

    @property
    def candidate_count(self) -> int:
        return self.group_count * self.leaf_count * self.neighbor_count + self.random_count


def _recode_leaders(finder: NearestFinder, rows: Ints) -> Codes:
    leaders = finder.recode(rows)
    if not finder.is_squared:  # normalise, or the leaders of largest norm would take every row
        leaders.headers[:, STEP] /= np.sqrt(leaders.headers[:, NORM_SQ] + 1e-30)
    return leaders


def _iter_groups(labels: Ints, max_size: int) -> Iterator[Longs]:
    """Yield the ascending flat indices of each label, in parts of at most `max_size`."""
    order = np.argsort(labels.ravel().astype(np.int16), kind="stable")
    for group in np.split(order, np.bincount(labels.ravel()).cumsum()[:-1]):
        part_count = -(-len(group) // max_size)
        yield from (group[part::part_count] for part in range(part_count))


def find_candidates(
    codes: Codes, rows: Ints, plan: LeafPlan, out: Ints, is_squared: bool, threads: int
) -> Ints:
    """Write `plan.candidate_count` candidates to each of `out[rows]`, or leave some as they are.

    `rows` must be shuffled: the first become leaders. Return them in cluster order.
    """
    random_out, near_out = np.split(out, [plan.random_count], axis=1)
    if plan.random_count:
        _search_random_leaves(codes, rows, random_out, is_squared, threads)
    return _search_near_leaves(codes, rows, plan, near_out, is_squared, threads)


def _search_random_leaves(
    codes: Codes, rows: Ints, out: Ints, is_squared: bool, threads: int
) -> None:
    leaf_count, k = max(-(-len(rows) // MAX_CANDIDATES), 3), out.shape[1]

    def search_leaf(index: int, _: int) -> None:
        members = rows[index::leaf_count].copy()
        finder = NearestFinder.create(codes, is_squared, k + 1)
        nearest = finder.find_neighbors(finder.recode(members), np.arange(len(members)), k)
        out[members] = members[nearest]

    run_parallel(search_leaf, leaf_count, 1, threads, "Finding far neighbours")


def _search_near_leaves(
    codes: Codes, rows: Ints, plan: LeafPlan, out: Ints, is_squared: bool, threads: int
) -> Ints:
    group_count, leaf_count, k, _ = plan
    leader_count = min(math.isqrt(len(rows)) // 2, MAX_CANDIDATES) if group_count > 1 else 1
    out = out.reshape((len(out), group_count, leaf_count, k), copy=False)
    leaders = _recode_leaders(NearestFinder.create(codes, is_squared, 1), rows[:leader_count])
    labels = np.empty((len(rows), group_count), int32)

    def assign_chunk(start: int, stop: int) -> None:
        finder = NearestFinder.create(codes, is_squared, group_count)
        members = finder.recode(rows[start:stop])
        labels[start:stop] = finder.find_nearest(members, leaders, group_count)

    run_parallel(assign_chunk, len(rows), _CHUNK_BYTES // codes.stride + 1, threads, "Grouping")
    groups = list(_iter_groups(labels, max(_MAX_GROUP_BYTES // codes.stride, MAX_CANDIDATES)))
    ordered_groups: list[Ints] = [rows[:0]] * len(groups)

    def search_group(index: int, _: int) -> None:
        indices, ranks = np.divmod(groups[index], group_count)
        members, finder = rows[indices], NearestFinder.create(codes, is_squared, k + leaf_count)
        finder.center_on(members)
        member_codes = finder.recode(members)
        count = min(len(members) * leaf_count // _LEAF_ROWS + 1, MAX_CANDIDATES)
        count = count if count > leaf_count > 1 else 1
        leaf_leaders, fanout = _recode_leaders(finder, members[:count]), min(count, leaf_count)
        leaf_labels = finder.find_nearest(member_codes, leaf_leaders, fanout)
        order = np.argsort(leaf_labels[:, 0].astype(np.int16), kind="stable")
        ordered_groups[index] = members[order[ranks[order] == 0]]
        candidates = np.full((len(members), leaf_count, k), -1, int32)
        for leaf in _iter_groups(leaf_labels, MAX_CANDIDATES):
            indices, leaf_ranks = np.divmod(leaf, fanout)
            nearest = finder.find_neighbors(member_codes, indices, k)
            candidates[indices, leaf_ranks, : nearest.shape[1]] = members[indices][nearest]
        out[members, ranks] = candidates

    run_parallel(search_group, len(groups), 1, threads, "Finding neighbours")
    return np.concatenate(ordered_groups)
