"""Estimate a query's distances to a block of 16 neighbours, from the codes of `edges`.

This is all that a traversal knows of the codes: it calls `set_query` once, and then passes blocks
of `adjacency` to `estimate_entry_points` and `estimate_neighbors`.
"""

from numpy import float32, uint8

from leveret.kernels.jit import inline
from leveret.kernels.memory import allocate
from leveret.kernels.simd import Bytes, FloatLanes, Floats, Struct, prefetch, slice_span
from leveret.kernels.tables import NIBBLE_SIGNS, estimate_block, sum_block, write_sign_table
from leveret.methods.graph.edges import FACTORS_OFFSET
from leveret.methods.graph.projection import Projection, write_projection
from leveret.scan.candidates import CandidateLists, get_query_code


class EdgeScorer(Struct):
    """A scorer that is bound to one query at a time."""

    projection: Projection
    is_squared: int  # 0 under dot
    nibble_signs: Floats
    projected_query: Floats
    table: Bytes  # ⟨q, u⟩ for each nibble of signs u, in multiples of `unit[0]`
    unit: Floats

    @staticmethod
    def create(projection: Projection, is_squared: int) -> "EdgeScorer":
        query, table = projection.allocate_scratch(), allocate(4 * projection.bits, uint8)
        return EdgeScorer(projection, is_squared, NIBBLE_SIGNS, query, table, allocate(1, float32))


@inline
def set_query(scorer: EdgeScorer, lists: CandidateLists, slot: int) -> None:
    """Build the lookup table of the query that `lists` has begun in `slot`."""
    step = float32(-0.5) * lists.factor[slot]
    write_projection(scorer.projection, get_query_code(lists, slot), step, scorer.projected_query)
    scorer.unit[0] = write_sign_table(scorer.projected_query, scorer.nibble_signs, scorer.table)


@inline
def _estimate_targets(
    scorer: EdgeScorer, block: Bytes, base: float32, gain: float32, prefetch_block: Bytes
) -> FloatLanes:
    prefetch(prefetch_block, 0)
    codes = slice_span(block, FACTORS_OFFSET, len(block) - FACTORS_OFFSET)
    sums = sum_block(codes, scorer.table, prefetch_block, FACTORS_OFFSET)
    return estimate_block(codes, sums, base, scorer.unit[0], gain)


@inline
def estimate_entry_points(
    scorer: EdgeScorer, block: Bytes, origin_estimate: float32, prefetch_block: Bytes
) -> FloatLanes:
    """Return the estimates of a block of entry points, given that of the zero vector."""
    return _estimate_targets(scorer, block, origin_estimate, float32(1), prefetch_block)


@inline
def estimate_neighbors(
    scorer: EdgeScorer, block: Bytes, node_estimate: float32, prefetch_block: Bytes
) -> FloatLanes:
    """Return the estimates of a block of a node's neighbours, and prefetch `prefetch_block`."""
    gain = float32(1) if scorer.is_squared else node_estimate
    return _estimate_targets(scorer, block, node_estimate, gain, prefetch_block)
