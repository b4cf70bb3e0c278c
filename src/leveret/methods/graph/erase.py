"""Re-encode the edges from and to deleted nodes, whose sign bits describe the deleted vectors."""

from dataclasses import replace

import numpy as np
from numpy import int32

from leveret.kernels.simd import Ints
from leveret.kernels.threads import iter_ranges
from leveret.methods.erasure import Erasure
from leveret.methods.graph.edge_linker import EdgeLinker
from leveret.methods.graph.edges import UNCHANGED
from leveret.methods.graph.index import GraphIndex
from leveret.methods.graph_toolkit.duplicates import find_distinct_rows
from leveret.store.rows import Rows

_CHUNK_NODES = 1 << 14  # bounds the temporary [node][edge] arrays


def erase_from_graph(search_index: GraphIndex, rows: Rows, erasure: Erasure) -> GraphIndex:
    """Return an erased copy of `search_index`. Deleted `rows` must have their donors' codes."""
    graph = search_index.graph
    edges = replace(graph.edges, data=erasure.copy_array(graph.edges.data))
    graph = replace(graph, edges=edges, holdout_rows=erasure.filter_live(graph.holdout_rows))
    linker = EdgeLinker(rows, graph, np.random.default_rng(0), erasure.threads)
    _rewrite_edges(linker, erasure)
    linker.rewrite_entry_points(erasure.is_deleted)
    edges.clear_unused_signs()
    return replace(search_index, graph=linker.graph, effort_scale=erasure.compute_effort_scale(1))


def _rewrite_edges(linker: EdgeLinker, erasure: Erasure) -> None:
    graph = linker.graph

    def get_stale_targets(nodes: Ints) -> Ints:
        targets = graph.adjacency.get_neighbors(nodes)
        is_stale = erasure.is_deleted[targets] | erasure.is_deleted[nodes, None]
        return np.where(is_stale & (targets != nodes[:, None]), targets, UNCHANGED)

    all_nodes = find_distinct_rows(graph.next_duplicate, len(graph))
    is_source, is_target = np.zeros((2, len(graph)), bool)
    for start, stop in iter_ranges(0, len(all_nodes), _CHUNK_NODES):
        targets = get_stale_targets(all_nodes[start:stop])
        is_source[all_nodes[start:stop]] = (targets != UNCHANGED).any(axis=1)
        is_target[targets[targets != UNCHANGED]] = True
    linker.prepare_nodes(np.flatnonzero(is_source | is_target).astype(int32))

    def rewrite_chunk(nodes: Ints) -> None:
        linker.write_neighbors(nodes, get_stale_targets(nodes))

    linker.run_chunks("Erasing", np.flatnonzero(is_source).astype(int32), rewrite_chunk)
