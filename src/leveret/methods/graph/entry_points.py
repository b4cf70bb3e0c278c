"""The nodes at which a traversal may start, encoded as edges from the origin.

Every query scores a graph's own entry points. A large graph also has a `Router`, with many more of
them in groups, of which a query scores only the nearest. That replaces the first rounds of the
descent, for which a graph that was built from leaves has few long edges.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import float32, int32

from leveret.codecs.kmeans.centroids import Centroids
from leveret.codecs.kmeans.lloyd import train_kmeans
from leveret.kernels.memory import round_up
from leveret.kernels.simd import Ints
from leveret.kernels.tables import BLOCK_ROWS
from leveret.methods.graph.edges import ORIGIN, EdgeEncoder, Edges, write_edges
from leveret.methods.graph.projection import Projection
from leveret.store.int8_codes import Codes

MIN_ROUTED_NODES = 4096  # fewer need no router
_NODES_PER_POINT, _POINTS_PER_GROUP, _MAX_GROUPS = 16, 48, 384
_KMEANS_SCHEDULE = (16, 32, 64, 64)


class EntryEncoder(NamedTuple):
    """Encodes entry points. `select_codes` returns the 8-bit codes of some nodes."""

    select_codes: Callable[[Ints], Codes]
    projection: Projection
    is_squared: bool
    threads: int

    def encode_nodes(self, nodes: Ints) -> Edges:
        """Return blocks of `nodes`, the last of which is padded by repeating the first nodes."""
        nodes = np.resize(nodes, round_up(len(nodes), BLOCK_ROWS))
        return self.encode_points(self.select_codes(nodes), nodes)

    def encode_points(self, codes: Codes, ids: Ints) -> Edges:
        """Return blocks of `codes` under these `ids`. The lanes after the last are unused."""
        block_count, bits = -(-len(ids) // BLOCK_ROWS), self.projection.bits
        edges, targets = Edges.allocate(block_count, 1, bits), np.arange(len(ids), dtype=int32)
        padding = np.full(-len(ids) % BLOCK_ROWS, -1, int32)
        projections = self.projection.project(codes, self.threads)
        encoder = EdgeEncoder(
            edges.adjacency, projections, self.is_squared, np.empty(bits, float32)
        )
        blocks, sources = np.arange(block_count, dtype=int32), np.full(block_count, ORIGIN, int32)
        write_edges(encoder, blocks, np.r_[ids, padding], sources, np.r_[targets, padding])
        return edges


@dataclass(frozen=True, eq=False)
class Router:
    """Entry points in groups. Group g is the blocks from `starts[g]` up to `starts[g + 1]`."""

    centroids: Edges  # whose ids are group numbers
    starts: Ints
    entry_points: Edges

    @staticmethod
    def create_empty(bits: int) -> "Router":
        return Router(Edges.allocate(0, 1, bits), np.zeros(1, int32), Edges.allocate(0, 1, bits))

    @staticmethod
    def train(nodes: Ints, encoder: EntryEncoder, rng: np.random.Generator) -> "Router":
        """Return a router of the entry points `nodes`, which k-means groups."""
        nodes = rng.permutation(nodes)
        codes, count = encoder.select_codes(nodes), len(nodes) // _POINTS_PER_GROUP + 1
        centroids = train_kmeans(codes, count, rng, encoder.threads, _KMEANS_SCHEDULE)
        labels = Centroids.from_codes(centroids).assign(codes, encoder.threads).ravel()
        groups = np.split(nodes[np.argsort(labels, kind="stable")], np.bincount(labels).cumsum())
        groups = [np.resize(g, round_up(len(g), BLOCK_ROWS)) for g in groups if len(g)]
        starts = np.cumsum([0, *map(len, groups)]) // BLOCK_ROWS
        return Router.encode(np.concatenate(groups), starts.astype(int32), encoder)

    @staticmethod
    def encode(nodes: Ints, starts: Ints, encoder: EntryEncoder) -> "Router":
        """Return the router of `nodes`, which are in groups that begin at the blocks `starts`."""
        codes, bounds = encoder.select_codes(nodes), BLOCK_ROWS * starts
        means = [codes.decode(slice(*bounds[g : g + 2])).mean(0) for g in range(len(starts) - 1)]
        groups = np.arange(len(means), dtype=int32)
        centroids = encoder.encode_points(Codes.from_points(np.array(means)), groups)
        return Router(centroids, starts, encoder.encode_points(codes, nodes))

    @property
    def nbytes(self) -> int:
        return self.centroids.data.nbytes + self.starts.nbytes + self.entry_points.data.nbytes

    def is_valid(self) -> bool:
        starts = self.starts
        return (
            self.centroids.blocks_per_node == self.entry_points.blocks_per_node == 1
            and (starts[0], starts[-1]) == (0, len(self.entry_points))
            and bool((starts[1:] > starts[:-1]).all())
            and bool((self.centroids.targets.view(np.uint32) < len(starts) - 1).all())
        )

    def is_compatible(self, bits: int) -> bool:
        return not len(self.centroids) or self.centroids.bits == self.entry_points.bits == bits


def count_routed_points(node_count: int) -> int:
    if node_count < MIN_ROUTED_NODES:
        return 0
    return min(node_count // _NODES_PER_POINT, _POINTS_PER_GROUP * _MAX_GROUPS - 1)


def count_max_router_blocks(node_count: int) -> int:
    """Return an upper bound that includes the centroids, and the padding of each group."""
    point_count = count_routed_points(node_count)
    group_count = -(-point_count // _POINTS_PER_GROUP)
    return (point_count + group_count) // BLOCK_ROWS + group_count + 3 * (point_count > 0)
