"""A graph's neighbour ids, apart from any codes that are stored beside them.

Node n has `blocks_per_node` consecutive blocks, from byte n × `node_bytes`:

    bytes 0 to 63              16 × int32 neighbour ids; an unused edge leads back to n
    bytes 64 to `block_bytes`  a payload that only the scorer reads, and that may be empty

Any bytes between its last block and the next node belong to the scorer too.

Entry points have the same form: each "node" is one block of 16 of them.
"""

from numpy import int32

from leveret.kernels.jit import inline
from leveret.kernels.memory import CACHE_LINE
from leveret.kernels.simd import Bytes, IntLanes, Ints, Struct, load, prefetch, slice_span
from leveret.kernels.tables import BLOCK_ROWS


class Adjacency(Struct):
    """A view of the neighbour ids in `data`."""

    node_count: int
    blocks_per_node: int
    block_bytes: int
    node_bytes: int
    data: Bytes

    @property
    def degree(self) -> int:
        return self.blocks_per_node * BLOCK_ROWS

    @property
    def targets(self) -> Ints:
        """A writable view of the ids, as [node][block][lane]."""
        shape = self.node_count, self.blocks_per_node, self.block_bytes // 4
        nodes = self.data[: self.node_count * self.node_bytes].view(int32)
        blocks = nodes.reshape(-1, self.node_bytes // 4)[:, : shape[1] * shape[2]]
        return blocks.reshape(shape, copy=False)[:, :, :BLOCK_ROWS]

    def get_neighbors(self, nodes: Ints) -> Ints:
        """Return a copy of the neighbours of `nodes`, as [node][edge]."""
        return self.targets[nodes].reshape(len(nodes), self.degree)


@inline
def get_block(adjacency: Adjacency, node: int, block_index: int) -> Bytes:
    size = adjacency.block_bytes
    return slice_span(adjacency.data, node * adjacency.node_bytes + block_index * size, size)


@inline
def load_neighbors(block: Bytes) -> IntLanes:
    return load(block, 0)


@inline
def prefetch_node(adjacency: Adjacency, node: int) -> None:
    size = adjacency.node_bytes
    for offset in range(node * size & -CACHE_LINE, (node + 1) * size, CACHE_LINE):
        prefetch(adjacency.data, offset)
