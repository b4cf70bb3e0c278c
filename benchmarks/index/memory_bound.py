"""Graph search time against the lower bound that this machine's memory sets.

Reads are counted for one call at k=10 and recall 0.95. A visit reads a row's code, an expansion
reads its edges, and re-ranking reads 10 vectors. The bandwidth bound is the time to read as many
rows of those sizes, with prefetching, from random offsets in an array as large as the index. The
latency bound is two dependent cache misses per traversal round, plus one to re-rank. The last
column divides by the larger bound. "Repeated" runs each query ten times in a row, so that nine find
their rows in the CPU cache.
"""

from functools import partial

import numpy as np

import leveret as lv
from benchmarks.harness import datasets, report
from benchmarks.harness.measure import measure_qps, run_interleaved, time_call
from benchmarks.harness.subject import Leveret, load_saved_index
from leveret.index.request import SearchRequest
from leveret.kernels.bitset import EMPTY
from leveret.kernels.jit import kernel
from leveret.kernels.memory import CACHE_LINE, allocate
from leveret.kernels.simd import Bytes, Ints, Longs, load, prefetch, reduce_sum, splat
from leveret.methods.graph.traversal import bind_traversal
from leveret.methods.graph.traversal_state import TOTAL_VISITS, TraversalArgs, TraversalParams
from leveret.scan.candidates import MIN_ERROR_SCALE, CandidateLists, begin_queries
from leveret.store.vectors import Vectors

K, RECALL = 10, 0.95
READ_COUNT, PREFETCH_BYTES = 100_000, 2048


@kernel
def chase_pointers(links: Ints, step_count: int) -> int:
    index = 0
    for _ in range(step_count):
        index = links[index]
    return index


@kernel
def read_rows(memory: Bytes, starts: Longs, row_bytes: int, prefetch_distance: int) -> int:
    sums = splat(np.int32, 0)
    for i in range(len(starts) - prefetch_distance):
        for offset in range(0, row_bytes + starts[i] % CACHE_LINE, CACHE_LINE):
            prefetch(memory, starts[i + prefetch_distance] + offset)
            sums += load(memory, (starts[i] & -CACHE_LINE) + offset)
    return reduce_sum(sums)


def make_pointer_cycle(size: int) -> np.ndarray:
    """Return an array of `size` bytes whose cache lines form a linked list in random order."""
    links = allocate(size // CACHE_LINE * CACHE_LINE // 4, np.int32)
    order = np.random.default_rng(0).permutation(size // CACHE_LINE) * (CACHE_LINE // 4)
    links[order] = np.roll(order, 1)
    return links


def time_row_read(memory: np.ndarray, size: int) -> float:
    """Return the mean seconds to read a row of `size` bytes from a random offset in `memory`."""
    starts = np.random.default_rng().integers(0, len(memory) // size - 1, READ_COUNT) * size
    return (
        time_call(partial(read_rows, memory, starts, size, PREFETCH_BYTES // size + 1)) / READ_COUNT
    )


def count_reads(index: lv.Index, queries: np.ndarray, effort: float) -> np.ndarray:
    """Return the mean number of visits, expansions and rounds per query."""
    rows, graph, query_count = index._snapshot.data.rows, get_graph(index), len(queries)
    candidate_lists = CandidateLists.create(
        query_count, rows.transform.width, K, 300, index.metric != "dot", MIN_ERROR_SCALE
    )
    codes = rows.transform.apply(Vectors.borrow(queries, "query", 1), as_query=True)[0]
    begin_queries(candidate_lists, codes, np.arange(query_count, dtype=np.int32))
    leave_out_rows, reads = np.full(query_count, -1, np.int32), np.zeros(query_count, np.int64)
    args = TraversalArgs.create(graph, candidate_lists, EMPTY, leave_out_rows, reads)
    traverse = bind_traversal(args, TraversalParams(effort, wide_rounds=True), rows.codes)
    traverse()
    states = [traversal.state for traversal in traverse.original_args[:2]]
    return sum(state.counters[TOTAL_VISITS:] for state in states) / query_count


def get_graph(index: lv.Index):
    return index._snapshot.data.search_index.graph


def benchmark_dataset(dataset: datasets.Dataset) -> list:
    index = load_saved_index(dataset)
    if (description := index.describe())["settings"] != {"degree": 32}:
        return [
            dataset.name,
            f"{description['method']} {description['settings']} has no edge codes",
        ]
    rows, effort = (
        index._snapshot.data.rows,
        index._snapshot.get_plan(SearchRequest(K, RECALL)).default_searcher.effort,
    )
    visits, expansions, rounds = count_reads(index, dataset.test, effort)
    reads = [
        (visits, rows.codes.stride),
        (expansions, get_graph(index).edges.node_bytes),
        (K, rows.vectors.pitch * rows.vectors.itemsize),
    ]
    links, subject = make_pointer_cycle(description["bytes"]["total"]), Leveret(index)
    # Nine of every ten repetitions run with warm caches and branch predictors.
    repeated = np.repeat(dataset.test[: len(dataset.test) // 10], 10, axis=0)
    jobs = {
        "latency": lambda: (
            time_call(partial(chase_pointers, links, 10 * READ_COUNT)) / (10 * READ_COUNT)
        ),
        "bandwidth_bound": lambda: sum(
            n * time_row_read(links.view(np.uint8), size) for n, size in reads
        ),
        "single": lambda: 1 / measure_qps(subject, dataset.test, K, effort, "single"),
        "repeated": lambda: 1 / measure_qps(subject, repeated, K, effort, "single"),
    }
    latency, bandwidth_bound, query_seconds, cached_seconds = run_interleaved(jobs, 5).values()
    size, latency_bound = sum(n * size for n, size in reads), (2 * rounds + 1) * latency
    return [
        dataset.name,
        f"{visits:.0f} / {expansions:.0f} / {rounds:.0f}",
        f"{size / 1e3:.0f} / {size / CACHE_LINE:,.0f}",
        f"{size / bandwidth_bound / 1e9:.1f}",
        f"{latency * 1e9:.0f}",
        *(
            f"{time * 1e6:.1f}"
            for time in (bandwidth_bound, latency_bound, query_seconds, cached_seconds)
        ),
        f"**{query_seconds / max(bandwidth_bound, latency_bound):.1f}**",
    ]


@report.record_results("index-memory-bound", __doc__)
def main() -> None:
    names = report.make_parser(__doc__, datasets.DATASETS).parse_args().datasets
    report.print_header(
        "dataset",
        "visits / expansions / rounds",
        "kB / cache lines",
        "GB/s",
        "latency, ns",
        "bandwidth bound, µs",
        "latency bound, µs",
        "query, µs",
        "repeated, µs",
        "query / bound",
    )
    for dataset in map(datasets.load_dataset, names):
        report.print_row(benchmark_dataset(dataset))


if __name__ == "__main__":
    main()
