"""Coarse codes, and the dense products that use them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import compute_all_distances, make_embeddings

from leveret.methods.graph.nearest import NearestFinder
from leveret.store.int8_codes import Codes


@given(st.integers(0, 2**32), st.sampled_from([32, 96, 416]), st.floats(0, 1), st.floats(-3, 3))
def test_no_run_of_a_coarse_code_can_overflow_16_bits(seed, width, density, offset):
    rng = np.random.default_rng(seed)
    points = (rng.standard_normal((8, width)) + offset) * (rng.random((8, width)) <= density)
    finder = NearestFinder.create(Codes.from_points(points), True, 1)
    levels = finder.recode(np.arange(8, dtype=np.int32)).matrix[:, :width].astype(int) - 128
    halves = levels.reshape(8, -1, 8, 2, 2)  # [row][run][word][half][byte]
    assert max(halves.clip(0).sum((2, 4)).max(), (-halves).clip(0).sum((2, 4)).max()) <= 128


@pytest.mark.parametrize("count", [2, 3, 37, 2048])
@pytest.mark.parametrize("offset", [0, 8], ids=["centred", "tight cluster"])
def test_a_leaf_finds_nearly_the_true_neighbours(count, offset):
    codes, rows = (
        Codes.from_points(make_embeddings(count, 64) + offset),
        np.arange(count, dtype="i4"),
    )
    finder = NearestFinder.create(codes, True, 6)
    finder.center_on(rows)
    nearest = finder.find_neighbors(finder.recode(rows), rows, 5)
    distances = compute_all_distances(codes.decode(), codes.decode(), "euclidean")
    expected = np.sort(distances)[:, 1:6]
    assert nearest.shape == expected.shape and (nearest != rows[:, None]).all()
    np.testing.assert_allclose(np.sort(np.take_along_axis(distances, nearest, 1)), expected, 0.05)
