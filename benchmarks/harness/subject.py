"""Leveret as the algorithm under test, called through its public interface."""

from pathlib import Path

import leveret as lv
from benchmarks.harness.datasets import Dataset
from benchmarks.harness.peers import BUILD_THREADS, Algorithm

EXACT = "exact"


class RecallTarget(float):
    """A setting that searches with `recall=`, and so includes the stopping rule and the audit."""


def get_index_path(dataset: Dataset) -> Path:
    return dataset.index_directory / "leveret.lev"


def load_saved_index(dataset: Dataset) -> lv.Index:
    """Load the default index that benchmarks.index.build saved."""
    return lv.load(get_index_path(dataset))


def build_index(
    dataset: Dataset, method="auto", threads: int = BUILD_THREADS, **options
) -> lv.Index:
    index = lv.Index(dataset.metric, method, **options)
    index.add(dataset.train, threads=threads)
    return index


class Leveret(Algorithm):
    def __init__(self, index: lv.Index, name: str = "leveret", allows_exact_scan: bool = True):
        super().__init__(name)
        self.index, self.allows_exact_scan = index, allows_exact_scan

    def get_queries(self, dataset):
        return dataset.test

    def split_queries(self, queries):
        return list(queries)

    def list_sweeps(self, k):
        """Return an effort sweep, and the exact scan that `recall=` selects if it is faster."""
        description = self.index.describe()
        initial_efforts = {"graph": k / 2, "hnsw": k / 3, "forest": 20 * k, "lsh": 20 * k}
        min_effort = initial_efforts.get(description["method"], 0.5)
        efforts = [min_effort * 1.5**step for step in range(40)]
        can_scan = self.allows_exact_scan and description["vectors"] != "none"
        return [efforts, [EXACT]] if can_scan else [efforts]

    def make_batch_search(self, k, setting):
        search = self.index.search
        if setting == EXACT:
            return lambda queries: search(queries, k, recall=1, threads=1)
        if isinstance(setting, RecallTarget):
            recall = float(setting)
            return lambda queries: search(queries, k, recall=recall, threads=1)
        return lambda queries: search(queries, k, effort=setting, threads=1)

    def extract_ids(self, result):
        return result.ids
