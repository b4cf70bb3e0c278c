"""The `SearchIndex` class of each method. `IVF`, and `Flat` with a codec, build an `IVFIndex`."""

from leveret.methods.graph.index import GraphIndex
from leveret.methods.hnsw.index import HNSWIndex
from leveret.methods.ivf.index import IVFIndex
from leveret.methods.lean_graph.index import LeanGraphIndex
from leveret.methods.settings import HNSW, LSH, Forest, Graph, KDTree, Method, Voronoi
from leveret.methods.spatial.index import SpatialIndex
from leveret.methods.voting.index import VotingIndex

AnySearchIndex = GraphIndex | LeanGraphIndex | IVFIndex | HNSWIndex | VotingIndex | SpatialIndex
# Each has `build(method, rows, rng, threads)` and `estimate_max_bytes(method, row_count, dim)`.
INDEX_CLASSES: dict[type[Method], type[GraphIndex | HNSWIndex | VotingIndex | SpatialIndex]] = {
    Graph: GraphIndex,
    HNSW: HNSWIndex,
    Forest: VotingIndex,
    LSH: VotingIndex,
    KDTree: SpatialIndex,
    Voronoi: SpatialIndex,
}
