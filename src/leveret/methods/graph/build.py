"""Build a graph with codes on its edges."""

import numpy as np

from leveret.kernels.tables import BLOCK_ROWS
from leveret.kernels.threads import run_parallel
from leveret.methods.graph.data import GraphData
from leveret.methods.graph.edge_linker import EdgeLinker
from leveret.methods.graph.edges import Edges
from leveret.methods.graph.entry_points import Router
from leveret.methods.graph.neighbors import build_topology
from leveret.methods.graph.projection import Projection
from leveret.store.rows import Rows

_CHUNK_BYTES = 1 << 21  # of edges, between checks for Ctrl-C


def build_graph(rows: Rows, degree: int, rng: np.random.Generator, threads: int) -> GraphData:
    projection = Projection.fit(rows.codes, rng)
    projections, bits = projection.project(rows.codes, threads), projection.bits
    topology = build_topology(rows, projections, degree, rng, threads)
    edges, nodes = Edges.allocate(len(rows), degree // BLOCK_ROWS, bits), topology.linked_rows
    graph = GraphData(
        Edges.allocate(0, 1, bits), Router.create_empty(bits), projection,
        topology.next_duplicate, topology.holdout_rows, edges,
    )  # fmt: skip
    linker = EdgeLinker(rows, graph, rng, threads, projections)

    def write_chunk(start: int, stop: int) -> None:
        linker.write_neighbors(nodes[start:stop], topology.neighbors[nodes[start:stop]])

    run_parallel(write_chunk, len(nodes), _CHUNK_BYTES // edges.node_bytes + 1, threads, "Encoding")
    linker.create_entry_points(nodes, topology.hubs)
    return linker.graph
