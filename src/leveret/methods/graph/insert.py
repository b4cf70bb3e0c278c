"""Insert rows into a finished graph, in time that does not grow with its size.

Each new row selects its neighbours from a search and from the other new rows, and its shortest
edges are offered in reverse. A small insert rewrites edges *in place*, while older snapshots are
being searched: they ignore targets beyond their node count, and a half-written edge only gives
them one poor estimate.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy import int32

from leveret.kernels.jit import kernel
from leveret.kernels.simd import LANES, Ints, find_first_set, load, slice_span, to_bitmask
from leveret.methods.base import split_holdout
from leveret.methods.graph.edges import UNCHANGED
from leveret.methods.graph.leaves import LeafPlan, find_candidates
from leveret.methods.graph.linker import Linker
from leveret.methods.graph_toolkit.duplicates import (
    extend_duplicates,
    find_distinct_rows,
    find_duplicates,
)
from leveret.methods.graph_toolkit.reverse_edges import ReverseEdges

_REVERSE_EDGE_FRACTION = 1 / 2  # of a new row's edges; each costs a pruning of its target
_PEER_COUNT = 16  # candidates from among the new rows


def insert_rows(linker: Linker[Any]) -> None:
    """Link the rows beyond the end of `linker.graph`, which must have codes."""
    rows, first_row = linker.rows, len(linker.graph)
    codes = rows.codes.slice_rows(first_row - rows.first_coded_row, len(rows.codes))
    new_chains = find_duplicates(codes.matrix, linker.threads)
    indices = find_distinct_rows(new_chains, len(codes))  # row numbers less `first_row`
    nodes, neighbors = first_row + indices, np.full((len(codes), linker.degree), -1, int32)
    linker.append_nodes()
    linker.search_and_prune(nodes, neighbors, first_row)

    originals, graph = _find_equal_neighbors(linker, nodes, neighbors[indices]), linker.graph
    is_new = originals < 0
    duplicates = linker.get_rows(originals[~is_new]), nodes[~is_new]
    next_duplicate = extend_duplicates(graph.next_duplicate, len(rows), new_chains, *duplicates)
    nodes, indices = nodes[is_new], indices[is_new]
    holdout_rows = split_holdout(nodes, graph.holdout_rows, first_row, linker.rng)[0]
    holdout_rows = linker.rng.permutation(np.concatenate([graph.holdout_rows, holdout_rows]))
    linker.graph = replace(graph, next_duplicate=next_duplicate, holdout_rows=holdout_rows)
    if not len(nodes):
        return
    plan = LeafPlan.create(len(nodes), _PEER_COUNT, linker.is_squared)
    shuffled = linker.rng.permutation(indices)
    peers = np.full((len(codes), plan.candidate_count), -1, int32)
    find_candidates(codes, shuffled, plan, peers, linker.is_squared, linker.threads)
    peers[peers >= 0] += first_row
    linker.prepare_nodes(np.concatenate([nodes, neighbors[indices].ravel()]))

    def prune_chunk(chunk: Ints) -> None:
        offsets = chunk - first_row
        neighbors[offsets] = linker.create_pruner().prune(chunk, neighbors[offsets], peers[offsets])
        linker.write_neighbors(chunk, neighbors[offsets])

    linker.run_chunks("Linking", nodes, prune_chunk)
    _add_reverse_edges(linker, nodes, neighbors[indices])
    linker.add_missing_entry_points(nodes)


def _find_equal_neighbors(linker: Linker[Any], nodes: Ints, neighbors: Ints) -> Ints:
    """Return each node's neighbour with an identical code, or −1.

    Under dot it need not be the first neighbour, so it is looked up by its norm.
    """
    has_equal_norm = linker.get_norms_sq(neighbors) == linker.get_norms_sq(nodes)[:, None]
    matches = neighbors[np.arange(len(nodes)), has_equal_norm.argmax(axis=1)]
    matches[~has_equal_norm.any(axis=1)] = -1
    indices = np.flatnonzero(matches >= 0)
    left, right = (linker.select_codes(array[indices]).matrix for array in (nodes, matches))
    matches[indices[(left != right).any(axis=1)]] = -1
    return matches


def _add_reverse_edges(linker: Linker[Any], nodes: Ints, neighbors: Ints) -> None:
    # In order of rank, so that a target with too many sources keeps the shortest edges.
    targets = neighbors[:, : int(_REVERSE_EDGE_FRACTION * linker.degree)].T.ravel()
    edges = ReverseEdges.from_edges(np.resize(nodes, len(targets)), targets)

    def prune_chunk(indices: Ints) -> None:
        chunk, sources = edges.targets[indices], edges.get_sources(indices, linker.degree)
        changes = linker.graph.adjacency.get_neighbors(chunk)
        pruned = linker.create_pruner().prune(chunk, changes.copy(), sources)
        _diff_neighbors(linker.degree, changes, pruned)
        is_changed = (changes != UNCHANGED).any(axis=1)
        linker.write_neighbors(chunk[is_changed], changes[is_changed])

    linker.run_chunks("Linking back", np.arange(len(edges.targets), dtype=int32), prune_chunk)


@kernel
def _diff_neighbors(degree: int, old_lists: Ints, new_lists: Ints) -> None:
    """Replace each old neighbour by `UNCHANGED` if its new list has it, or else by an added one."""
    for start in range(0, len(old_lists), degree):
        old, new = slice_span(old_lists, start, degree), slice_span(new_lists, start, degree)
        for i in range(degree):
            for offset in range(0, degree, LANES):
                matches = to_bitmask(load(new, offset) == old[i])
                if matches and old[i] != UNCHANGED:
                    old[i], new[offset + find_first_set(matches)] = UNCHANGED, UNCHANGED
        free_index = 0
        for i in range(degree):
            if new[i] != UNCHANGED:
                while old[free_index] == UNCHANGED:
                    free_index += 1
                old[free_index], free_index = new[i], free_index + 1
