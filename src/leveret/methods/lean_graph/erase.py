"""Replace the codes of a lean graph's deleted nodes with those of their donors."""

from dataclasses import replace

import numpy as np
from numpy import int32

from leveret.kernels.memory import allocate_on_disk
from leveret.kernels.threads import iter_ranges
from leveret.methods.erasure import Erasure, select_graph_donors
from leveret.methods.lean_graph.build import find_row_nodes
from leveret.methods.lean_graph.index import LeanGraphIndex
from leveret.methods.lean_graph.linker import LeanLinker
from leveret.methods.lean_graph.nodes import Nodes
from leveret.metrics import DOT
from leveret.store.int8_codes import Codes
from leveret.store.rows import Rows

_CHUNK_BYTES = 1 << 22  # bounds the temporary copies


def select_lean_donors(search_index: LeanGraphIndex, erasure: Erasure) -> None:
    """Do `select_graph_donors` on the edges and codes, which it first puts in row order on disk."""
    graph, nodes = search_index.graph, search_index.graph.nodes
    neighbors = allocate_on_disk(len(nodes) * nodes.degree, int32).reshape(len(nodes), -1)
    codes, row_nodes = Codes.allocate(len(nodes), nodes.width, True), find_row_nodes(nodes.rows)
    for start, stop in iter_ranges(0, len(nodes), _CHUNK_BYTES // nodes.record_bytes + 1):
        chunk = row_nodes[start:stop]
        neighbors[start:stop] = nodes.rows[graph.adjacency.get_neighbors(chunk)]
        codes.matrix[start:stop] = nodes.decode(chunk, erasure.rows.transform.metric != DOT).matrix
    erasure = replace(erasure, rows=replace(erasure.rows, codes=codes))
    select_graph_donors(erasure, neighbors, graph.next_duplicate, graph.holdout_rows)


def erase_from_lean_graph(
    search_index: LeanGraphIndex, rows: Rows, erasure: Erasure
) -> LeanGraphIndex:
    """Return an erased copy of `search_index`. Deleted `rows` must have their donors' vectors."""
    graph, old = search_index.graph, search_index.graph.nodes
    signs, records = map(erasure.copy_array, (old.signs, old.records))
    nodes, is_deleted = replace(old, signs=signs, records=records), erasure.is_deleted[old.rows]
    deleted, start_byte = np.flatnonzero(is_deleted), 4 * old.degree
    for start, stop in iter_ranges(0, len(deleted), _CHUNK_BYTES // old.record_bytes + 1):
        chunk = deleted[start:stop]
        codes = rows.transform.apply(rows.vectors.select(old.rows[chunk]))[0]
        donors = Nodes.allocate(len(chunk), old.width, old.degree)
        donors.encode(0, codes, np.arange(len(chunk), dtype=int32), rows.transform.metric != DOT)
        donors.rows[:] = old.rows[chunk]
        nodes.sign_matrix[chunk] = donors.sign_matrix
        nodes.record_matrix[chunk, start_byte:] = donors.record_matrix[:, start_byte:]
    graph = replace(graph, nodes=nodes, holdout_rows=erasure.filter_live(graph.holdout_rows))
    linker = LeanLinker(rows, graph, np.random.default_rng(0), erasure.threads)
    linker.rewrite_entry_points(is_deleted)
    return replace(search_index, graph=linker.graph, effort_scale=erasure.compute_effort_scale(1))
