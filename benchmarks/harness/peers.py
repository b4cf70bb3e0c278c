"""The peer libraries behind one interface, with their built indexes cached on disk.

Builds use two threads and searches use one. Cosine data is normalised before timing, so no peer
pays for that. Each peer defines several parameter sweeps, and its fastest one is reported.
"""

import shutil
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.harness.datasets import Dataset

BUILD_THREADS = 2
BEAM_WIDTHS = [10, 12, 15, 20, 25, 30, 40, 50, 65, 80, 100, 115, 130, 170, 220, 300, 400, 600, 900]
BEAM_WIDTHS += [1400, 2000, 3000, 4500, 7000]
NPROBES = [1, 2, 3, 4, 6, 8, 11, 16, 22, 32, 45, 64, 90, 128, 180, 256, 360, 512, 720, 1024]

Search = Callable[[np.ndarray], object]


class Algorithm:
    """An index under test. The `make_*_search` methods return the function that is timed."""

    package = ""

    def __init__(self, name: str, **options):
        self.name, self.options = name, options

    def list_sweeps(self, k: int) -> list[list]:
        """Return lists of search settings, each in order of increasing cost."""
        return [[None]]

    def make_batch_search(self, k: int, setting) -> Search:
        raise NotImplementedError

    def make_single_search(self, k: int, setting) -> Search:
        return self.make_batch_search(k, setting)

    def get_queries(self, dataset: Dataset) -> np.ndarray:
        return dataset.prepare_rows(dataset.test)

    def split_queries(self, queries: np.ndarray) -> list[np.ndarray]:
        return list(queries[:, None])

    def extract_ids(self, result) -> np.ndarray:
        return result


class Peer(Algorithm):
    min_dim = 1

    def supports_dataset(self, dataset: Dataset) -> bool:
        return dataset.train.shape[1] >= self.min_dim

    def load_or_build(self, dataset: Dataset, rebuild: bool = False) -> float | None:
        """Load the cached index and return None, or build it and return the elapsed seconds."""
        self.dataset = dataset
        self.list_count = int(2 ** round(np.log2(3 * np.sqrt(len(dataset.train)))))
        directory = self.directory = dataset.index_directory / self.name
        if not rebuild and (directory / "complete").exists():
            self.load(directory)
            return None
        rows = dataset.prepare_rows(dataset.train)
        start = time.perf_counter()
        self.build(rows)
        elapsed = time.perf_counter() - start
        if not (directory / "complete").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            self.save(directory)
            (directory / "complete").touch()
        return elapsed

    @property
    def nbytes(self) -> int:
        """The size of the saved index, in bytes."""
        return sum(
            file.stat().st_size for file in self.directory.iterdir() if file.suffix != ".json"
        )

    def build(self, rows: np.ndarray) -> None:
        raise NotImplementedError

    def save(self, directory: Path) -> None:
        self.index.save(str(directory / "index"))

    def load(self, directory: Path) -> None:
        raise NotImplementedError

    def make_probe_sweeps(self, factors: tuple) -> list[list]:
        return [[(p, factor) for p in NPROBES if p <= self.list_count] for factor in factors]


class SymphonyQG(Peer):
    package = "rabitqlib"
    min_dim = 64

    def build(self, rows):
        from rabitqlib import SymqgIndex

        metric = "ip" if self.dataset.metric == "dot" else "l2"
        self.index = SymqgIndex(rows.shape[1], metric=metric, **self.options)
        self.index.add(rows, num_threads=BUILD_THREADS)

    def load(self, directory):
        from rabitqlib import SymqgIndex

        self.index = SymqgIndex.load(directory / "index")

    def list_sweeps(self, k):
        return [[k] + [beam_width for beam_width in BEAM_WIDTHS if beam_width > k]]

    def make_batch_search(self, k, beam_width):
        search = self.index.search
        return lambda queries: search(queries, k, beam_width)

    def extract_ids(self, result):
        return result[0]


class RabitqIvf(Peer):
    package = "rabitqlib"
    min_dim = 64

    def build(self, rows, threads=BUILD_THREADS):
        from rabitqlib import IvfIndex

        metric = "ip" if self.dataset.metric == "dot" else "l2"
        self.index = IvfIndex(rows.shape[1], self.list_count, metric=metric, seed=0, **self.options)
        self.index.add(rows, num_threads=threads, fast_quantization=True)

    def load(self, directory):
        from rabitqlib import IvfIndex

        self.index = IvfIndex.load(directory / "index")

    def list_sweeps(self, k):
        """Return `nprobe` sweeps without and with `high_accuracy`."""
        return self.make_probe_sweeps((False, True))

    def make_batch_search(self, k, setting):
        search, (nprobe, high_accuracy) = self.index.search, setting
        return lambda queries: search(queries, k, nprobe, high_accuracy=high_accuracy)

    def extract_ids(self, result):
        return result[0]


class Turbovec(Algorithm):
    """Ranks by inner product, so supports cosine and dot. RAYON_NUM_THREADS sets its threads."""

    package = "turbovec"

    def load_or_build(self, dataset, use_calibration):
        from turbovec import TurboQuantIndex

        rows = dataset.prepare_rows(dataset.train)
        self.index = TurboQuantIndex(rows.shape[1], self.options["bits"])
        if use_calibration:
            self.index.calibrate(rows[:: len(rows) // 8192 + 1].copy())
        self.index.add(rows)
        self.index.prepare()
        return self

    def make_batch_search(self, k, setting):
        search = self.index.search
        return lambda queries: search(queries, k)

    def extract_ids(self, result):
        return result[1]


class Lorann(Peer):
    package = "lorann"
    min_dim = 64

    def build(self, rows):
        import lorann

        dim = rows.shape[1]
        reduced_dim = min(dim // 32 * 32, 128 if self.dataset.metric == "euclidean" else 256)
        distance = lorann.L2 if self.dataset.metric == "euclidean" else lorann.IP
        self.index = lorann.LorannIndex(
            rows, self.list_count, reduced_dim, distance=distance, copy=True
        )
        self.index.build(n_threads=BUILD_THREADS)

    def load(self, directory):
        import lorann

        self.index = lorann.LorannIndex.load(str(directory / "index"))

    def list_sweeps(self, k):
        return self.make_probe_sweeps((3, 6, 15, 50, 150) if k < 50 else (1.5, 2.5, 5, 12, 40))

    def make_batch_search(self, k, setting):
        search, nprobe, rerank_count = self.index.search, setting[0], int(setting[1] * k)
        return lambda queries: search(queries, k, nprobe, rerank_count, n_threads=1)

    def split_queries(self, queries):
        return list(queries)


class Scann(Peer):
    package = "scann"

    def build(self, rows):
        import scann

        uses_dot_product = self.dataset.metric != "euclidean"
        builder = scann.scann_ops_pybind.builder(
            rows, 10, "dot_product" if uses_dot_product else "squared_l2"
        )
        builder.tree(
            self.list_count,
            1,
            training_sample_size=min(len(rows), 200_000),
            spherical=uses_dot_product,
            quantize_centroids=True,
            soar_lambda=1.5 if uses_dot_product else None,
        )
        builder.score_ah(
            2, anisotropic_quantization_threshold=0.2 if uses_dot_product else float("nan")
        )
        builder.reorder(1)
        builder.set_n_training_threads(BUILD_THREADS)
        self.index = builder.build()

    def save(self, directory):
        self.index.serialize(str(directory))

    def load(self, directory):
        import scann

        self.index = scann.scann_ops_pybind.load_searcher(str(directory))

    def list_sweeps(self, k):
        return self.make_probe_sweeps((3, 8, 25) if k < 50 else (1.5, 3, 8))

    def make_batch_search(self, k, setting):
        return self._bind_search(self.index.search_batched, k, *setting)

    def make_single_search(self, k, setting):
        return self._bind_search(self.index.search, k, *setting)

    @staticmethod
    def _bind_search(search, k, nprobe, factor):
        return lambda queries: search(queries, k, int(factor * k), nprobe)

    def split_queries(self, queries):
        return list(queries)

    def extract_ids(self, result):
        return result[0]


class Faiss(Peer):
    package = "faiss-cpu"

    def build(self, rows, threads=BUILD_THREADS):
        import faiss

        faiss.omp_set_num_threads(threads)
        metric = faiss.METRIC_INNER_PRODUCT if self.dataset.metric == "dot" else faiss.METRIC_L2
        self.index = self.create_index(faiss, rows.shape[1], metric)
        self.index.train(rows)
        self.index.add(rows)

    def create_index(self, faiss, dim, metric):
        raise NotImplementedError

    def save(self, directory):
        import faiss

        faiss.write_index(self.index, str(directory / "index"))

    def load(self, directory):
        import faiss

        self.index = faiss.read_index(str(directory / "index"))

    def apply_setting(self, faiss, setting):
        pass

    def make_batch_search(self, k, setting):
        import faiss

        faiss.omp_set_num_threads(1)
        self.apply_setting(faiss, setting)
        search = self.index.search
        return lambda queries: search(queries, k)

    def extract_ids(self, result):
        return result[1]


class FaissHnsw(Faiss):
    def create_index(self, faiss, dim, metric):
        index = faiss.IndexHNSWFlat(dim, 24, metric)
        index.hnsw.efConstruction = 100
        return index

    def list_sweeps(self, k):
        return [[beam_width for beam_width in BEAM_WIDTHS if beam_width >= k / 2]]

    def apply_setting(self, faiss, beam_width):
        self.index.hnsw.efSearch = beam_width


class FaissFastScan(Faiss):
    def create_index(self, faiss, dim, metric):
        residual = "r" if self.dataset.metric == "euclidean" else ""
        subspaces = dim // 2 if dim % 2 == 0 else dim
        factory_string = f"IVF{self.list_count},PQ{subspaces}x4fs{residual},RFlat"
        index = faiss.index_factory(dim, factory_string, metric)
        faiss.extract_index_ivf(index).cp.niter = 10
        return index

    def list_sweeps(self, k):
        return self.make_probe_sweeps((3, 8, 25) if k < 50 else (1.5, 3, 8))

    def apply_setting(self, faiss, setting):
        faiss.extract_index_ivf(self.index).nprobe, self.index.k_factor = setting


class FaissFlat(Faiss):
    def load_or_build(self, dataset, rebuild=False):
        self.dataset = dataset
        self.build(dataset.prepare_rows(dataset.train))

    def create_index(self, faiss, dim, metric):
        is_normalised = self.dataset.metric == "cosine"
        return faiss.IndexFlat(dim, faiss.METRIC_INNER_PRODUCT if is_normalised else metric)


class NumpyFlat(Algorithm):
    package = "numpy"

    def load_or_build(self, dataset, rebuild=False):
        self.rows = dataset.prepare_rows(dataset.train)
        self.offsets = (self.rows**2).sum(axis=1) / 2 if dataset.metric == "euclidean" else None

    def make_batch_search(self, k, setting):
        def search_block(queries):
            costs = -queries @ self.rows.T
            if self.offsets is not None:
                costs += self.offsets
            top_indices = np.argpartition(costs, k, axis=1)[:, :k]
            return np.take_along_axis(
                top_indices, np.take_along_axis(costs, top_indices, 1).argsort(1), 1
            )

        return lambda q: np.concatenate(
            [search_block(q[i : i + 256]) for i in range(0, len(q), 256)]
        )


def make_ivf_peers() -> list[Peer]:
    scann = [Scann("scann")] if find_spec("scann") else []  # it has no build for Python 3.14
    return [Lorann("lorann"), *scann, FaissFastScan("faiss-fastscan")]


def make_approximate_peers() -> list[Peer]:
    return [
        SymphonyQG("symphonyqg"),
        SymphonyQG("symphonyqg-8bit", nbits=8),
        SymphonyQG("symphonyqg-64", max_degree=64),
        *make_ivf_peers(),
        FaissHnsw("faiss-hnsw"),
    ]


def select_peers(peers: list[Peer], specs: list[str] | None, dataset: Dataset) -> list[Peer]:
    """Return the `peers` that support `dataset` and that `specs` name, as NAME or NAME:DATASET."""
    return [
        peer
        for peer in peers
        if peer.supports_dataset(dataset)
        and (specs is None or {peer.name, f"{peer.name}:{dataset.name}"} & set(specs))
    ]


def make_exact_peers() -> list[Algorithm]:
    return [FaissFlat("faiss-flat"), NumpyFlat("numpy")]
