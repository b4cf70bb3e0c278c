"""The steps that building a graph, inserting into it and erasing from it share, in any layout.

No step reads what another thread is writing, so the graph does not depend on the thread count.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy import int32
from numpy.typing import NDArray

from leveret.kernels.bitset import EMPTY, add_rows, has_rows
from leveret.kernels.jit import BoundKernel
from leveret.kernels.memory import copy_array, grow_array
from leveret.kernels.simd import Bytes, Floats, Ints
from leveret.kernels.tables import BLOCK_ROWS
from leveret.kernels.threads import iter_ranges, run_parallel
from leveret.methods.graph.data import BaseGraph
from leveret.methods.graph.entry_points import EntryEncoder, Router, count_max_router_blocks
from leveret.methods.graph.traversal_state import TraversalArgs, TraversalParams
from leveret.methods.graph_toolkit.reachability import is_well_connected
from leveret.metrics import DOT
from leveret.scan.candidates import MIN_ERROR_SCALE, CandidateLists, begin_queries
from leveret.store.int8_codes import Codes
from leveret.store.rows import Rows

_CHUNK_SIZE = 1024  # nodes for a job, which allocates its own scratch
_BATCH_SIZE = 32  # nodes for a kernel call, so that their codes are still cached for the next
# Every query scores all the entry points. Without a router, more of them shorten its descent.
_BASE_ENTRY_POINTS, _MIN_ROWS_PER_ENTRY_POINT = 384, 64
# Far candidates matter as much as near ones: a long list beats a thorough search for a short one.
_CANDIDATE_COUNT, _INSERT_EFFORT = 128, 100
_SAMPLE_COUNT, _CHECK_EFFORT = 8, 16  # a connected graph pays for one cheap search of 1 node in 8
_MAX_CHECKED_NODES = 1 << 13  # enough to detect the share of unreachable nodes that matters
_REPAIR_EFFORT = 3  # clustered rows meet the recall target at a low effort, which must reach them
_REPAIR_ROUNDS = 8  # each can double the entry points
_UNREACHABLE_RATIO = 4  # of squared distances: twice as far as the node's fourth neighbour
_MAX_IN_PLACE_FRACTION = 1 / 32  # of the rows; a larger insert writes a copy, and can be abandoned


class NodePruner(Protocol):
    def prune(self, nodes: Ints, neighbors: Ints, candidates: Ints, /) -> Ints: ...


def _get_max_entry_points(row_count: int) -> int:
    return _BASE_ENTRY_POINTS + row_count // _MIN_ROWS_PER_ENTRY_POINT


def count_max_entry_blocks(row_count: int) -> int:
    """Return the most blocks that the entry points and the router may take."""
    return _get_max_entry_points(row_count) // BLOCK_ROWS + 2 + count_max_router_blocks(row_count)


def grow_nodes(data: Bytes, size: int) -> Bytes:
    """Return `data` extended to `size`: in place for a small insert, or else as a copy."""
    if size - len(data) <= _MAX_IN_PLACE_FRACTION * size:
        return grow_array(data, size)
    return copy_array(data, size, size // 2)


class Linker[G: BaseGraph](ABC):
    """A writer of the edges and entry points of `graph`. It refers to nodes, not to rows."""

    def __init__(self, rows: Rows, graph: G, rng: np.random.Generator, threads: int) -> None:
        self.rows, self.graph, self.rng, self.threads = rows, graph, rng, threads
        self.holdout_bitset = add_rows(EMPTY, graph.holdout_rows)  # of rows
        self.is_squared, self.degree = rows.transform.metric != DOT, graph.adjacency.degree

    @abstractmethod
    def get_rows(self, nodes: Ints) -> Ints: ...

    @abstractmethod
    def get_norms_sq(self, nodes: Ints) -> Floats: ...

    @abstractmethod
    def select_codes(self, nodes: Ints) -> Codes:
        """Return a copy of the 8-bit codes of `nodes`."""

    @abstractmethod
    def create_pruner(self) -> NodePruner: ...

    @abstractmethod
    def append_nodes(self) -> None:
        """Add a node with no edges, and with the row's number, for each row that has none."""

    @abstractmethod
    def prepare_nodes(self, nodes: Ints) -> None:
        """Declare both ends of every edge that is written next. Negative values are ignored."""

    @abstractmethod
    def write_neighbors(self, nodes: Ints, neighbors: Ints) -> None:
        """Write each node's row of `neighbors`: −1 for none, or `UNCHANGED`."""

    @abstractmethod
    def _bind_traversal(self, args: TraversalArgs, params: TraversalParams) -> BoundKernel[None]:
        """Return a traversal whose results are nodes."""

    @property
    def _entry_encoder(self) -> EntryEncoder:
        return EntryEncoder(self.select_codes, self.graph.projection, self.is_squared, self.threads)

    def run_chunks(self, label: str, nodes: Ints, job: Callable[[Ints], None]) -> None:
        chunk_size = min(_CHUNK_SIZE, max(-(-len(nodes) // self.threads), _BATCH_SIZE))
        run_parallel(lambda i, j: job(nodes[i:j]), len(nodes), chunk_size, self.threads, label)

    def search_and_prune(self, nodes: Ints, neighbors: Ints, first_node: int) -> None:
        """Search for each node, and reselect `neighbors[node - first_node]` from the results."""

        def prune_chunk(chunk: Ints) -> None:
            pruner = self.create_pruner()
            for batch, lists in self._iter_searches(chunk, _CANDIDATE_COUNT, _INSERT_EFFORT):
                indices, candidates = batch - first_node, lists.get_rows(len(batch))
                neighbors[indices] = pruner.prune(batch, neighbors[indices], candidates)

        self.run_chunks("Linking", nodes, prune_chunk)

    def create_entry_points(self, nodes: Ints, hubs: Ints) -> None:
        """Give a new graph a router of `hubs`, and the entry points to reach all linked `nodes`."""
        nodes = nodes[~has_rows(self.holdout_bitset, self.get_rows(nodes))]
        count = min(BLOCK_ROWS if len(hubs) else _BASE_ENTRY_POINTS, len(nodes) // 16 + 1)
        self._add_entry_points(self.rng.choice(nodes, count, replace=False))
        if len(hubs):
            router = Router.train(hubs, self._entry_encoder, self.rng)
            self.graph = replace(self.graph, router=router)
        self.add_missing_entry_points(nodes)

    def rewrite_entry_points(self, is_changed: NDArray[np.bool_]) -> None:
        """Encode the entry points again if any of them is a node whose code `is_changed`."""
        graph, encoder = self.graph, self._entry_encoder
        if is_changed[nodes := graph.entry_points.targets.ravel()].any():
            graph = replace(graph, entry_points=encoder.encode_nodes(nodes))
        if is_changed[nodes := graph.router.entry_points.targets.ravel()].any():
            graph = replace(graph, router=Router.encode(nodes, graph.router.starts, encoder))
        self.graph = graph

    def add_missing_entry_points(self, nodes: Ints) -> None:
        """Add entry points until searches reach `nodes`."""
        samples = np.array_split(self.rng.permutation(nodes), min(_SAMPLE_COUNT, len(nodes)))
        checked = samples[0][:_MAX_CHECKED_NODES]
        if not is_well_connected(self._make_reachable(checked, _CHECK_EFFORT), len(checked)):
            for sample in samples:
                self._make_reachable(sample, _REPAIR_EFFORT)

    def decode_endpoints(self, nodes: Ints) -> tuple[Floats, Floats]:
        """Return the points of `nodes` and of their neighbours, as [node][edge][coordinate]."""
        targets = self.select_codes(self.graph.adjacency.get_neighbors(nodes).ravel()).decode()
        sources = self.select_codes(nodes).decode()[:, None]
        return sources, targets.reshape(len(nodes), -1, targets.shape[1])

    def _add_entry_points(self, nodes: Ints) -> None:
        nodes = np.union1d(self.graph.entry_points.targets, nodes)
        self.graph = replace(self.graph, entry_points=self._entry_encoder.encode_nodes(nodes))

    def _make_reachable(self, nodes: Ints, effort: float) -> int:
        """Add entry points until searches at `effort` reach `nodes`, and return how many."""
        initial_count = self.graph.entry_points.targets.size
        for _ in range(_REPAIR_ROUNDS):
            nodes = self._find_unreachable(nodes, effort)
            count = self.graph.entry_points.targets.size
            available = _get_max_entry_points(len(self.rows)) - count
            if not len(nodes) or available <= 0:
                break
            # One entry point serves a whole cluster, so add a few and search again.
            max_count = max(count, _BASE_ENTRY_POINTS)
            self._add_entry_points(nodes[: min(len(nodes) // 4 + 8, max_count, available)])
        return self.graph.entry_points.targets.size - initial_count

    def _find_unreachable(self, nodes: Ints, effort: float) -> Ints:
        """Return the `nodes` whose own search at `effort` ends far from them."""
        is_far = np.zeros(len(self.rows), bool)

        def check_chunk(chunk: Ints) -> None:
            for batch, lists in self._iter_searches(chunk, 4, effort):
                missed = np.flatnonzero((lists.get_rows(len(batch)) != batch[:, None]).all(axis=1))
                if len(missed):
                    is_far[batch[missed]] = self._is_far(batch[missed], lists.cutoff[missed])

        self.run_chunks("Checking reach", nodes, check_chunk)
        return nodes[is_far[nodes]]

    def _is_far(self, nodes: Ints, cutoffs: Floats) -> NDArray[np.bool_]:
        """Return whether each node's fourth result is much farther than its fourth neighbour."""
        sources, targets = self.decode_endpoints(nodes)
        if self.is_squared:
            lengths_sq = np.sort(((targets - sources) ** 2).sum(axis=2))
            return cutoffs**2 > _UNREACHABLE_RATIO * lengths_sq[:, 3]
        products = (targets * sources).sum(axis=2)
        fourth = np.arange(len(nodes)), np.argsort(-products)[:, 3]
        # ‖a‖‖b‖ − ⟨a, b⟩ behaves like a squared distance.
        norms = np.linalg.norm(targets[fourth], axis=1) * np.linalg.norm(sources[:, 0], axis=1)
        return norms + cutoffs / 2 > _UNREACHABLE_RATIO * (norms - products[fourth])

    def _iter_searches(
        self, nodes: Ints, k: int, effort: float
    ) -> Iterator[tuple[Ints, CandidateLists]]:
        """Search for `nodes`, and yield each batch with its results, which omit duplicates."""
        graph = replace(self.graph, next_duplicate=self.graph.next_duplicate[:0])
        width, size = self.rows.transform.width, min(len(nodes), _BATCH_SIZE)
        lists = CandidateLists.create(size, width, k, 4 * k + 64, self.is_squared, MIN_ERROR_SCALE)
        leave_out_rows, bytes_read = np.full(size, -1, int32), np.zeros(size, np.int64)
        args = TraversalArgs.create(graph, lists, EMPTY, leave_out_rows, bytes_read)
        traverse = self._bind_traversal(args, TraversalParams(effort))
        codes, indices = self.select_codes(nodes), np.arange(len(nodes), dtype=int32)
        for start, stop in iter_ranges(0, len(nodes), size):
            begin_queries(lists, codes, np.resize(indices[start:stop], size))
            traverse()
            yield nodes[start:stop], lists
