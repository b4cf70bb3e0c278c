"""Families of queries that are distributed unlike a dataset's rows, with their ground truth."""

import re
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import datasets
from benchmarks.harness.datasets import CACHE_DIRECTORY, QUERY_COUNT, Dataset

TEXT_DATASETS = "text-384", "packages-384"  # embedded by the model that embeds the text families
_TIE_TOLERANCE = 1e-6  # relative; the mean of two rows is equally far from both


@dataclass
class QueryFamily:
    """Queries, and the rows that are as near to each as its k-th neighbour."""

    name: str
    queries: np.ndarray
    neighbors: np.ndarray  # [query][100], nearest first
    distances: np.ndarray

    def compute_recalls(self, result_ids: np.ndarray, start: int = 0) -> np.ndarray:
        """Return the recall of each row of `result_ids`, for the queries from `start` on."""
        block, k = slice(start, start + len(result_ids)), result_ids.shape[1]
        kth = self.distances[block, k - 1, None]
        is_true = self.distances[block] <= kth + _TIE_TOLERANCE * abs(kth)
        expected_ids = np.where(is_true, self.neighbors[block], -1)[:, : is_true.sum(axis=1).max()]
        return (result_ids[:, :, None] == expected_ids[:, None]).any(axis=2).mean(axis=1)


def _sample_texts(texts: list[str], rng: np.random.Generator) -> list[str]:
    return [texts[i] for i in rng.choice(len(texts), QUERY_COUNT, replace=False)]


def _make_definition_questions(rng: np.random.Generator) -> list[str]:
    return [f"What does {word} mean?" for word in _sample_texts(datasets.read_words(), rng)]


def _make_comparison_questions(rng: np.random.Generator) -> list[str]:
    pairs = zip(*(_sample_texts(datasets.read_words(), rng) for _ in range(2)), strict=True)
    return [f"Is {a} the same as {b}?" for a, b in pairs]


def _read_source_lines(rng: np.random.Generator) -> list[str]:
    """Return lines of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    lines = {line.strip() for file in files for line in file.read_text("utf-8").splitlines()}
    return _sample_texts(sorted(x for x in lines if len(x) > 30 and re.search(r"\w\(.*\)", x)), rng)


def _read_sentences(rng: np.random.Generator) -> list[str]:
    """Return the example sentences of WordNet's glosses, which are ordinary English."""
    examples = re.findall(r'"([^"\n]{30,})"', "\n".join(datasets.read_wordnet_lines()))
    return _sample_texts(sorted(set(examples)), rng)


TEXT_FAMILIES: dict[str, Callable[[np.random.Generator], list[str]]] = {
    "definition questions": _make_definition_questions,
    "comparison questions": _make_comparison_questions,
    "single words": lambda rng: _sample_texts(datasets.read_words(), rng),
    "source code": _read_source_lines,
    "package descriptions": lambda rng: _sample_texts(datasets.read_package_descriptions(), rng),
    "English sentences": _read_sentences,
}
_OWN_CORPUS = {"text-384": "English sentences", "packages-384": "package descriptions"}


def _combine_rows(weights: list[float], dataset: Dataset, rng: np.random.Generator) -> np.ndarray:
    rows = dataset.train[rng.choice(len(dataset.train), (len(weights), QUERY_COUNT))]
    return sum(w * dataset.prepare_rows(part) for w, part in zip(weights, rows, strict=True))


def _add_noise(dataset: Dataset, rng: np.random.Generator) -> np.ndarray:
    """Return held-out rows plus isotropic noise of the same variance as the rows."""
    rows = dataset.prepare_rows(dataset.test)
    return rows + np.sqrt(rows.var(axis=0).mean()) * rng.standard_normal(rows.shape)


def _make_noise(dataset: Dataset, rng: np.random.Generator) -> np.ndarray:
    """Return random directions or, under Euclidean distance, noise around the rows' mean."""
    rows, noise = dataset.test, rng.standard_normal(dataset.test.shape)
    if dataset.metric != "euclidean":
        return noise
    return rows.mean(axis=0) + np.sqrt(rows.var(axis=0).mean()) * noise


VECTOR_FAMILIES: dict[str, Callable[[Dataset, np.random.Generator], np.ndarray]] = {
    "held-out rows": lambda dataset, rng: dataset.test,
    **{f"mean of {n}": partial(_combine_rows, [1 / n] * n) for n in (2, 5, 20)},
    "a - b + c": partial(_combine_rows, [1, -1, 1]),
    "noisy rows": _add_noise,
    "noise": _make_noise,
}


def list_families(dataset: Dataset) -> list[str]:
    text_families = TEXT_FAMILIES if dataset.name in TEXT_DATASETS else ()
    return [*VECTOR_FAMILIES, *(f for f in text_families if f != _OWN_CORPUS[dataset.name])]


def load_family(dataset: Dataset, name: str) -> QueryFamily:
    """Load the family `name` for `dataset`. It is generated on first use."""
    path = CACHE_DIRECTORY / "families" / dataset.name / f"{name}.npz"
    if not path.exists():
        rng = np.random.default_rng(list(name.encode()))
        if name in TEXT_FAMILIES:
            queries = datasets.embed_texts(TEXT_FAMILIES[name](rng))
        else:
            queries = VECTOR_FAMILIES[name](dataset, rng).astype(np.float32)
        neighbors, distances = _compute_ground_truth(dataset, queries)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, queries=queries, neighbors=neighbors, distances=distances)
    with np.load(path) as arrays:
        return QueryFamily(name, **arrays)


def _compute_ground_truth(dataset: Dataset, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return 100 neighbours and their distances: selected in float32, and ranked in float64."""
    rows, queries = dataset.prepare_rows(dataset.train), dataset.prepare_rows(queries)
    is_dot, count = dataset.metric == "dot", datasets.GROUND_TRUTH_K
    offsets = 0 if is_dot else (rows * rows).sum(axis=1) / 2
    neighbors, distances = [], []
    for block in np.array_split(queries, 10):
        candidates = np.argpartition(offsets - block @ rows.T, count + 20, axis=1)[:, : count + 20]
        near, points = rows[candidates].astype(np.float64), block[:, None]
        values = (-near * points if is_dot else (near - points) ** 2).sum(axis=2)
        order = np.argsort(values, axis=1)[:, :count]
        neighbors.append(np.take_along_axis(candidates, order, 1))
        distances.append(np.take_along_axis(values, order, 1))
    return np.concatenate(neighbors), np.concatenate(distances)
