"""Edges as 1-bit RaBitQ codes (arXiv 2405.12497), which score a neighbour without reading its row.

For an edge r = t − n with signs u and s = ‖r‖² / ⟨r, u⟩, ⟨q − n, r⟩ ≈ s⟨q − n, u⟩. So

    estimate(t) ≈ estimate(n) + offset + scale × ⟨q, u⟩
    offset = ‖t‖² − ‖n‖² − 2⟨n, r⟩ + 2s⟨n, u⟩        scale = −2s

where the products are of projections. One lookup table of q serves every edge of the graph.

Under dot the norm of q is arbitrary, so its component along n replaces n. The offset is then
(⟨n, r⟩ − s⟨n, u⟩) / ‖n‖², and is multiplied by estimate(n).

A block of 16 edges has 128 + 2 × `bits` bytes. All but the ids are a block of `kernels.tables`:

    bytes 0 to 63     16 × int32 neighbour ids (see `adjacency`)
    bytes 64 to 127   16 × int32 factors: bfloat16 offset in the high half, scale in the low half
    bytes 128 on      signs: byte 16j + e is coordinates 8j to 8j + 7 of edge e, with 1 for r ≥ 0

An unused edge has an infinite offset.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy import float32, int32

from leveret.kernels.jit import inline, kernel
from leveret.kernels.memory import CACHE_LINE, allocate, copy_array
from leveret.kernels.simd import (
    LANES,
    Bytes,
    Floats,
    Ints,
    Struct,
    fabs,
    fma,
    from_bits,
    load,
    load_unsigned,
    maximum,
    reduce_sum,
    splat,
    store,
    to_bitmask,
    view_as,
    where,
)
from leveret.kernels.tables import BLOCK_ROWS, to_bfloat_bits
from leveret.methods.graph.adjacency import Adjacency, get_block
from leveret.store.int8_codes import NORM_SQ, STEP, Codes, get_header, prefetch_code

ORIGIN = -1  # as a source: the zero vector, whose edges lead to the entry points
UNCHANGED = -2  # as a target: keep the stored edge
FACTORS_OFFSET, _SIGNS_OFFSET = CACHE_LINE, 2 * CACHE_LINE
_BITS_MULTIPLE = 32  # the signs of a block fill whole cache lines
_UNUSED_FACTORS = 0x7F800000  # an infinite offset and a zero scale
_PREFETCH_DISTANCE = 4  # edges; more would overflow the miss buffers with wide codes


class Edges(Struct):
    """The stored blocks of a graph: neighbour ids and their codes, side by side."""

    bits: int
    blocks_per_node: int
    data: Bytes

    @staticmethod
    def allocate(node_count: int, blocks_per_node: int, bits: int) -> "Edges":
        size = node_count * blocks_per_node * get_block_bytes(bits)
        return Edges(bits, blocks_per_node, allocate(size, np.uint8))

    @property
    def node_bytes(self) -> int:
        return self.blocks_per_node * get_block_bytes(self.bits)

    def __len__(self) -> int:
        return len(self.data) // self.node_bytes

    @cached_property
    def adjacency(self) -> Adjacency:
        sizes = self.blocks_per_node, get_block_bytes(self.bits), self.node_bytes
        return Adjacency(len(self), *sizes, self.data)

    @property
    def targets(self) -> Ints:
        return self.adjacency.targets

    def _get_factors(self) -> Ints:
        """Return a writable view of the factors, as [block][lane]."""
        blocks = self.data.reshape(-1, get_block_bytes(self.bits))
        return blocks[:, FACTORS_OFFSET:_SIGNS_OFFSET].view(int32)

    def drop_dangling_edges(self) -> "Edges":
        """Return a copy in which each edge to a node beyond `len(self)` is unused."""
        edges = replace(self, data=copy_array(self.data, len(self.data)))
        nodes, blocks, lanes = np.nonzero(edges.targets >= len(self))
        edges.targets[nodes, blocks, lanes] = nodes
        edges._get_factors()[nodes * self.blocks_per_node + blocks, lanes] = _UNUSED_FACTORS
        edges.clear_unused_signs()
        return edges

    def clear_unused_signs(self) -> None:
        """Zero, in place, the sign bits that each unused edge retains from its last target."""
        blocks, lanes = np.nonzero(self._get_factors() == _UNUSED_FACTORS)
        by_lane = self.data.reshape(len(self) * self.blocks_per_node, -1, BLOCK_ROWS)
        by_lane[blocks, _SIGNS_OFFSET // BLOCK_ROWS :, lanes] = 0

    def is_valid(self) -> bool:
        return (
            min(self.bits, self.blocks_per_node) > 0
            and self.bits % _BITS_MULTIPLE == len(self.data) % self.node_bytes == 0
        )


def get_block_bytes(bits: int) -> int:
    return _SIGNS_OFFSET + 2 * bits


class EdgeEncoder(Struct):
    """What one thread needs to write edges."""

    adjacency: Adjacency  # the blocks to write
    projections: Codes
    is_squared: int  # 0 under dot
    source: Floats  # scratch for n, the decoded projection of the edges' source


@inline
def _decode_source(encoder: EdgeEncoder, source: int) -> float32:
    """Decode projection `source`, or `ORIGIN`, into `encoder.source`, and return ‖n‖²."""
    projections, row, weight = encoder.projections, maximum(source, 0), float32(source != ORIGIN)
    step = get_header(projections, row)[STEP] * weight
    for i in range(0, len(encoder.source), LANES):
        levels = load_unsigned(projections.data, row * projections.stride + i)
        store(encoder.source, i, (levels - 128) * step)
    return get_header(projections, row)[NORM_SQ] * weight


@inline
def _encode_edge(
    encoder: EdgeEncoder, block: Bytes, lane: int, target: int, norm_sq: float32
) -> int:
    """Write the signs of the edge to projection `target`, and return its packed factors.

    `norm_sq` is ‖n‖². A name such as `r_u` is the product ⟨r, u⟩.
    """
    projections, header = encoder.projections, get_header(encoder.projections, target)
    step, zero_point = header[STEP], float32(-128) * header[STEP]
    r_r = r_u = n_r = n_u = splat(float32, 0)
    for i in range(0, len(encoder.source), LANES):
        n = load(encoder.source, i)
        levels = load_unsigned(projections.data, target * projections.stride + i)
        r = fma(levels, step, zero_point) - n
        r_r, r_u, n_r = fma(r, r, r_r), r_u + fabs(r), fma(n, r, n_r)
        n_u += where(r < 0, 0 - n, n)
        signs, index = ~to_bitmask(r < 0), _SIGNS_OFFSET + 2 * i + lane
        block[index], block[index + BLOCK_ROWS] = signs, signs >> 8
    scale = to_bfloat_bits(float32(-2) * reduce_sum(r_r) / maximum(reduce_sum(r_u), 1e-30))
    error = reduce_sum(n_r * 2 + n_u * from_bits(scale))
    if encoder.is_squared:
        return to_bfloat_bits(header[NORM_SQ] - norm_sq - error) | scale >> 16
    return to_bfloat_bits(error / (2 * norm_sq + 1e-30)) | scale >> 16


@kernel
def write_edges(
    encoder: EdgeEncoder, nodes: Ints, neighbors: Ints, sources: Ints, targets: Ints
) -> None:
    """Write the ids and codes of each node's row of `neighbors`: −1 for none, or `UNCHANGED`.

    `sources` and `targets` are `nodes` and `neighbors` as rows of `encoder.projections`.
    """
    adjacency, degree = encoder.adjacency, encoder.adjacency.blocks_per_node * BLOCK_ROWS
    for i in range(len(nodes)):
        norm_sq = _decode_source(encoder, sources[i])
        for rank in range(degree):
            edge, block = i * degree + rank, get_block(adjacency, nodes[i], rank // BLOCK_ROWS)
            words, lane = view_as(block, int32), rank & BLOCK_ROWS - 1
            if edge + _PREFETCH_DISTANCE < len(targets) and targets[edge + _PREFETCH_DISTANCE] >= 0:
                prefetch_code(encoder.projections, targets[edge + _PREFETCH_DISTANCE])
            if targets[edge] >= 0:
                factors = _encode_edge(encoder, block, lane, targets[edge], norm_sq)
                words[lane], words[FACTORS_OFFSET // 4 + lane] = neighbors[edge], factors
            elif targets[edge] != UNCHANGED:
                words[lane], words[FACTORS_OFFSET // 4 + lane] = nodes[i], _UNUSED_FACTORS
