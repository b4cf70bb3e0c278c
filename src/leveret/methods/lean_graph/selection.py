"""Whether a lean graph will search as fast as one with codes on its edges."""

import numpy as np

from leveret.methods.graph.projection import Projection
from leveret.store.int8_codes import Codes

# With this many bits an edge, reading each neighbour's code only once outweighs gathering it.
_MIN_EDGE_BITS = 512
# A node's code has an error in proportion to its norm, and an edge's in proportion to its length.
_MIN_EDGE_NORMS, _SHORT_EDGE_QUANTILE = 0.4, 0.1
_SAMPLE_ROWS, _SAMPLE_ELEMENTS, _QUERY_ROWS = 4096, 1 << 24, 256


def is_lean_as_fast(codes: Codes, rng: np.random.Generator) -> bool:
    """Return True if edge codes would be wide, and few rows lie in tight clusters."""
    if codes.width < _MIN_EDGE_BITS:
        return False
    count = min(len(codes), _SAMPLE_ROWS, max(_SAMPLE_ELEMENTS // codes.width, _QUERY_ROWS))
    points = codes.decode(rng.choice(len(codes), count, replace=False))
    points /= np.abs(points).max() + np.float32(1e-30)  # so that no square overflows
    norms_sq = np.einsum("ij,ij->i", points, points)
    distances_sq = norms_sq[:_QUERY_ROWS, None] + norms_sq - 2 * points[:_QUERY_ROWS] @ points.T
    # The nearest is the row itself, and the next may be a duplicate.
    is_short = np.partition(distances_sq, 2)[:, 2] < _MIN_EDGE_NORMS**2 * norms_sq[:_QUERY_ROWS]
    is_spread = is_short.mean() <= _SHORT_EDGE_QUANTILE
    return bool(is_spread) and Projection.fit(codes, rng).bits >= _MIN_EDGE_BITS
