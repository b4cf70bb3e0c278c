"""Build a lean graph from the 8-bit codes of all the rows, which it does not need afterwards."""

import numpy as np
from numpy import int32

from leveret.kernels.memory import is_on_disk
from leveret.kernels.simd import Ints
from leveret.kernels.threads import run_parallel
from leveret.methods.graph.edges import Edges
from leveret.methods.graph.entry_points import Router
from leveret.methods.graph.neighbors import Topology, build_topology
from leveret.methods.graph.projection import Projection
from leveret.methods.lean_graph.data import LeanGraphData
from leveret.methods.lean_graph.linker import LeanLinker
from leveret.methods.lean_graph.nodes import Nodes
from leveret.metrics import DOT
from leveret.store.rows import Rows

_CHUNK_BYTES = 1 << 21  # of codes, between checks for Ctrl-C


def build_lean_graph(
    rows: Rows, degree: int, rng: np.random.Generator, threads: int
) -> LeanGraphData:
    """Return the graph of `rows`. If their codes are on disk, so are the build's lasting tables."""
    width, on_disk = rows.codes.width, is_on_disk(rows.codes.data)
    projections = Projection.fit(rows.codes, rng).project(rows.codes, threads, on_disk)
    topology = build_topology(rows, projections, degree, rng, threads, on_disk)
    del projections
    nodes, hubs = _encode_nodes(rows, topology, threads)
    graph = LeanGraphData(
        Edges.allocate(0, 1, width), Router.create_empty(width), Projection.create_identity(width),
        topology.next_duplicate, topology.holdout_rows, nodes,
    )  # fmt: skip
    linked_count = len(topology.linked_rows)
    del topology
    linker = LeanLinker(rows, graph, rng, threads)
    linker.create_entry_points(np.arange(linked_count, dtype=int32), hubs)
    return linker.graph


def find_row_nodes(node_rows: Ints) -> Ints:
    """Return each row's node, given each node's row."""
    row_nodes = np.empty(len(node_rows), int32)
    row_nodes[node_rows] = np.arange(len(node_rows), dtype=int32)
    return row_nodes


def _encode_nodes(rows: Rows, topology: Topology, threads: int) -> tuple[Nodes, Ints]:
    """Return the nodes of the linked rows and then of their duplicates, and those of the hubs."""
    duplicates, degree = topology.next_duplicate, topology.neighbors.shape[1]
    node_rows = np.concatenate([topology.linked_rows, duplicates[duplicates > 0]])
    row_nodes = find_row_nodes(node_rows)
    nodes = Nodes.allocate(len(rows), rows.codes.width, degree)

    def write_chunk(start: int, stop: int) -> None:
        chunk = node_rows[start:stop]
        nodes.encode(start, rows.codes, chunk, rows.transform.metric != DOT)
        nodes.rows[start:stop], neighbors = chunk, topology.neighbors[chunk]
        targets = row_nodes[np.where(neighbors < 0, chunk[:, None], neighbors)]
        nodes.record_matrix.view(int32)[start:stop, :degree] = targets

    run_parallel(write_chunk, len(rows), _CHUNK_BYTES // nodes.width + 1, threads, "Encoding")
    return nodes, row_nodes[topology.hubs]
