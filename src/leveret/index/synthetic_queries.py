"""Queries that are unlike the rows, made from the rows, on which a stopping rule is trained."""

import numpy as np

from leveret.kernels.simd import Floats
from leveret.metrics import BINARY, COSINE

# The weights of rows in a query: a row itself, two means, and a point far outside the rows.
_COMBINATIONS = [1.0], [1 / 2] * 2, [1 / 5] * 5, [1.0, 1.0, -1.0, -1.0]
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def make_synthetic_queries(
    rows: Floats, metric: int, family_size: int, rng: np.random.Generator
) -> Floats:
    """Return `family_size` queries of each family.

    The families are linear combinations of rows, and queries that take each coordinate from one of
    two rows, or from any row. Packed bits have no linear combinations, and are always mixed.
    """
    if metric == COSINE:
        norms = np.linalg.norm(rows.astype(np.float64), axis=1, keepdims=True)
        rows = (rows / np.where(norms, norms, 1)).astype(np.float32)

    def mix_coordinates(count: int) -> Floats:
        sources = rng.integers(len(rows), size=(family_size, count))
        choices = rng.integers(count, size=(family_size, rows.shape[1]))
        return np.take_along_axis(rows, np.take_along_axis(sources, choices, 1), 0)

    def combine_rows(weights: list[float]) -> Floats:
        if metric in BINARY:
            return mix_coordinates(len(weights))
        sources = rows[rng.integers(len(rows), size=(family_size, len(weights)))] - center
        return (center + np.array(weights) @ sources).clip(-_FLOAT32_MAX, _FLOAT32_MAX)

    center = rows.mean(axis=0, dtype=np.float64)
    families = [*map(combine_rows, _COMBINATIONS), *map(mix_coordinates, (2, len(rows)))]
    return np.concatenate(families, dtype=np.float32)
