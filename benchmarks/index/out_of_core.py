"""A build from a memory-mapped file within a memory budget, and searches with the vectors on disk.

The budget is 350 bytes a row, or 0.23 of the float32 vectors. The build uses two threads. The rows
are synthetic: 2,000 clusters on a curved 24-dimensional manifold in 384 dimensions. Speeds are
queries per second at k=10, on one thread. Before each cold run, the vectors are evicted from the
page cache, which needs Linux. "Serial" is a cold run with the readahead disabled.
"""

import argparse
import threading
import time
from unittest import mock

import numpy as np

import leveret as lv
from benchmarks.harness import datasets, report
from benchmarks.harness.measure import MODES, measure_qps, time_call
from benchmarks.harness.process import read_memory_bytes, run_in_subprocess
from benchmarks.harness.subject import Leveret, RecallTarget

DIM, RANK, CLUSTER_COUNT, CHUNK_SIZE, QUERY_COUNT, K = 384, 24, 2000, 100_000, 500, 10
BYTES_PER_ROW, TARGET_RECALL = 350, 0.95
MADV_PAGEOUT = 21


def generate_rows(row_count: int, seed: int) -> np.ndarray:
    manifold_rng, rng = np.random.default_rng(0), np.random.default_rng([1, seed])
    centroids, basis = (
        manifold_rng.standard_normal((CLUSTER_COUNT, RANK)),
        manifold_rng.standard_normal((RANK, DIM)),
    )
    latent_points = centroids[
        rng.integers(CLUSTER_COUNT, size=row_count)
    ] + 0.7 * rng.standard_normal((row_count, RANK))
    surface = np.tanh(latent_points.astype(np.float32) @ (basis / 5).astype(np.float32))
    return surface + 0.2 * (rng.random((row_count, DIM), np.float32) - 0.5)


def ensure_mapped_rows(row_count: int) -> np.ndarray:
    path = datasets.CACHE_DIRECTORY / f"synthetic-{row_count}.npy"
    if not path.exists():
        rows = np.lib.format.open_memmap(
            path.with_suffix(".part"), "w+", np.float32, (row_count, DIM)
        )
        for start in range(0, row_count, CHUNK_SIZE):
            rows[start : start + CHUNK_SIZE] = generate_rows(
                min(CHUNK_SIZE, row_count - start), start + 1
            )
        rows.flush()
        path.with_suffix(".part").rename(path)
    return np.load(path, mmap_mode="r")


def compute_chunked_ground_truth(rows: np.ndarray, queries: np.ndarray) -> np.ndarray:
    ids, distances = [], []
    for start in range(0, len(rows), 5 * CHUNK_SIZE):
        index = lv.Index("euclidean", "flat")
        index.add(rows[start : start + 5 * CHUNK_SIZE])
        result = index.search(queries, K)
        ids, distances = [*ids, result.ids + start], [*distances, result.distances]
    return np.take_along_axis(np.hstack(ids), np.hstack(distances).argsort(axis=1)[:, :K], 1)


def evict_vectors(index: lv.Index) -> None:
    mapping = index._snapshot.data.rows.vectors.data.base
    mapping.flush()
    mapping.madvise(MADV_PAGEOUT)


def measure_speeds(index: lv.Index, queries: np.ndarray) -> list[float]:
    """Return the single and batch speeds warm, then cold, and the cold speed with no readahead."""

    def measure_cold(setting: float, mode: str) -> float:
        evict_vectors(index)
        return measure_qps(subject, queries, K, setting, mode)

    subject, target = Leveret(index), RecallTarget(TARGET_RECALL)
    warm = [max(measure_qps(subject, queries, K, target, mode) for _ in range(3)) for mode in MODES]
    cold = [measure_cold(target, mode) for mode in MODES]
    with mock.patch("leveret.search.context.add_readahead", lambda rerank, *_: [rerank]):
        return [*warm, *cold, measure_cold(index.describe()["search_plan"]["effort"], "single")]


def benchmark_build(row_count: int) -> list[str]:
    rows, queries, memory_samples = (
        ensure_mapped_rows(row_count),
        generate_rows(QUERY_COUNT, 0),
        [0],
    )

    def sample_memory() -> None:
        while True:
            memory_samples.append(read_memory_bytes("RssAnon"))
            time.sleep(0.02)

    lv.Index("euclidean", memory=BYTES_PER_ROW * 10_000).add(rows[:10_000])  # compiles
    threading.Thread(target=sample_memory, daemon=True).start()
    index = lv.Index("euclidean", recall=TARGET_RECALL, memory=BYTES_PER_ROW * row_count)
    elapsed = time_call(lambda: index.add(rows, threads=2))
    result_ids = np.array([index.search(query, K).ids for query in queries])
    speeds, peak, description = (
        measure_speeds(index, queries),
        max(memory_samples),
        index.describe(),
    )
    recall = datasets.compute_recall(result_ids, compute_chunked_ground_truth(rows, queries))
    return [
        f"{row_count:,}",
        " ".join(
            [description["method"], *(f"{k}={v}" for k, v in description["settings"].items())]
        ),
        f"{elapsed:.0f}",
        f"{description['bytes']['total'] / 1e9:.2f}",
        f"{peak / 1e9:.2f}",
        f"{recall:.3f}",
        *(f"{speed:,.0f}" for speed in speeds),
    ]


@report.record_results("index-out-of-core", __doc__)
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[10**6, 10**7])
    row_counts = parser.parse_args().rows
    report.print_header(
        "rows",
        "method",
        "build, s",
        "index, GB",
        "peak private, GB",
        f"recall for {TARGET_RECALL}",
        *(f"{cache}: {mode}" for cache in ("warm", "cold") for mode in MODES),
        "cold: serial",
    )
    for row_count in row_counts:
        ensure_mapped_rows(row_count)
        report.print_row(run_in_subprocess(benchmark_build, row_count))


if __name__ == "__main__":
    main()
