"""Exact search against FAISS IndexFlat and a NumPy matrix product with `argpartition`.

Figures are queries per second at k=10, on one thread. "Of peak" is a batch's rate of multiply-adds
over that of a loop in the L1 cache with no other work: VNNI's `vpdpbusd` where there is one, and
otherwise `vpmaddubsw`, `vpmaddwd` and `vpaddd`.
"""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import datasets, report
from benchmarks.harness.measure import measure_qps, run_interleaved, time_call
from benchmarks.harness.peers import make_exact_peers
from benchmarks.harness.subject import EXACT, Leveret, build_index
from leveret.kernels.jit import kernel
from leveret.kernels.memory import allocate
from leveret.kernels.simd import LANES, Ints, dot4_int7, load_broadcast, load_many, reduce_sum
from leveret.kernels.simd.target import has_feature

QUERY_COUNTS = {"single": 10, "batch": 512}
PEAK_ROWS, PEAK_REGISTERS = 8 if has_feature("avx512bw") else 2, 2  # enough sums to hide latency
PEAK_WORDS, PEAK_UNROLL, PEAK_PASSES = 4096, 4, 100_000


@kernel
def multiply_repeatedly(words: Ints, pass_count: int) -> int:
    sums = load_broadcast(words, 0, 1, PEAK_ROWS, PEAK_REGISTERS)
    for _ in range(pass_count):
        for start in range(0, len(words), PEAK_UNROLL * LANES * PEAK_REGISTERS):
            for step in range(PEAK_UNROLL):  # or moves between registers would slow the loop
                i = start + step * LANES * PEAK_REGISTERS
                rows = load_broadcast(words, i, 1, PEAK_ROWS, PEAK_REGISTERS)
                sums = dot4_int7(sums, rows, load_many(words, i, PEAK_REGISTERS))
    return reduce_sum(sums)


def measure_peak_rate() -> float:
    """Return the int8 multiply-adds per second of one core."""
    call = multiply_repeatedly.bind(allocate(PEAK_WORDS, np.int32), PEAK_PASSES)
    return 4 * PEAK_WORDS * PEAK_ROWS * PEAK_PASSES / time_call(call)


@report.record_results("index-exact", __doc__, ["faiss-cpu"])
def main() -> None:
    names = report.make_parser(__doc__).parse_args().datasets
    report.print_header(
        "dataset", "mode", "Leveret", "FAISS", "NumPy", "ratio to the faster peer", "of peak"
    )
    for dataset in map(datasets.load_dataset, names):
        algorithms = [Leveret(build_index(dataset, "flat")), *make_exact_peers()]
        for peer in algorithms[1:]:
            peer.load_or_build(dataset)
        for mode, query_count in QUERY_COUNTS.items():
            jobs = {
                algorithm.name: partial(
                    measure_qps,
                    algorithm,
                    algorithm.get_queries(dataset)[:query_count],
                    10,
                    EXACT,
                    mode,
                )
                for algorithm in algorithms
            }
            with threadpool_limits(1):
                peak_rate, leveret_qps, *peer_rates = run_interleaved(
                    {"peak": measure_peak_rate} | jobs
                ).values()
            peak_fraction = leveret_qps * dataset.train.size / peak_rate
            report.print_row(
                [
                    dataset.name,
                    mode,
                    *(f"{qps:,.0f}" for qps in (leveret_qps, *peer_rates)),
                    f"**{leveret_qps / max(peer_rates):.2f}**",
                    f"{peak_fraction:.0%} of {peak_rate / 1e9:.0f} G/s" if mode == "batch" else "",
                ]
            )


if __name__ == "__main__":
    main()
