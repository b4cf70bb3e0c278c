"""Split a sample of queries that seems to mix distributions, so that each can meet the target."""

import math

import numpy as np
from numpy.typing import NDArray

from leveret.index.stopping_rule import StoppingRule
from leveret.kernels.simd import Floats
from leveret.search.features import DIFFICULTY, NEAREST

_MAX_KURTOSIS = 2.3  # a normal distribution has 3, and an even mix of two distant ones 1
_MIN_VARIANCE_RATIO = 1.5  # over what one distribution would give
_MIN_COMPONENT_SIZE = 8  # the recall of fewer queries is mostly noise


def find_mixture_components(rule: StoppingRule, features: Floats) -> NDArray[np.bool_]:
    """Return masks, as [component][query], of both sides of each axis that suggests a mixture.

    A mixture is wide or flat along the difference of its parts. That is the sample's mean, if one
    part is like the calibration queries, or else a principal component or a single feature.
    """
    points, distances = rule.whiten(features), features[:, NEAREST:]
    mean = points.mean(axis=0)
    wide = points @ np.c_[mean / (np.linalg.norm(mean) or 1), _find_components(points)[:, -1]]
    noise_variance = (1 + math.sqrt(rule.spread / len(points))) ** 2  # the Marchenko–Pastur edge
    offsets = np.c_[wide, distances @ _find_components(distances), features[:, DIFFICULTY:]].T
    offsets = offsets - offsets.mean(axis=1, keepdims=True)
    variances = offsets.var(axis=1)
    is_mixed = (offsets**4).mean(axis=1) < _MAX_KURTOSIS * variances**2
    is_mixed[:2] |= variances[:2] > _MIN_VARIANCE_RATIO * np.array([1, noise_variance])
    masks = np.vstack([offsets[is_mixed] > 0, offsets[is_mixed] <= 0])
    return masks[masks.sum(axis=1) >= _MIN_COMPONENT_SIZE]


def _find_components(points: Floats) -> Floats:
    """Return the principal components as columns, the greatest last."""
    centered = points - points.mean(axis=0)
    return np.linalg.eigh(centered.T @ centered)[1]
