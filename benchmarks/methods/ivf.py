"""IVF with RaBitQ against other inverted-file indexes, in no more memory.

Figures are queries per second at k=10, on one thread. Leveret has 7-bit codes and stores no
vectors. Each dataset is compared with rabitqlib's IVF at 7 bits, which stores none either, and then
with the fastest of LoRANN, ScaNN and FAISS fast scan, which store theirs.
"""

from threadpoolctl import threadpool_limits

import leveret as lv
from benchmarks.harness import datasets, report
from benchmarks.harness.measure import (
    MODES,
    compare_at_target,
    format_comparison,
    make_mode_columns,
    run_cached_sweeps,
    run_sweeps,
)
from benchmarks.harness.peers import RabitqIvf, make_ivf_peers, select_peers
from benchmarks.harness.subject import Leveret, build_index

K, BITS, TARGET_RECALLS = 10, 7, (0.90, 0.95)
MIN_QPS = 100


def compare_with_peers(dataset: datasets.Dataset, subject: Leveret, peers: list) -> None:
    for peer in peers:
        peer.load_or_build(dataset)
    sizes = subject.index.describe()["bytes"]["total"], min(peer.nbytes for peer in peers)
    megabytes = " / ".join(f"{size / 1e6:,.0f}" for size in sizes)
    with threadpool_limits(1):
        curves = {
            peer: run_cached_sweeps(peer, dataset, K, MIN_QPS, TARGET_RECALLS[-1]) for peer in peers
        }
        curves[subject] = run_sweeps(subject, dataset, K, MIN_QPS, TARGET_RECALLS[-1])
        for target in TARGET_RECALLS:
            cells = [compare_at_target(subject, curves, dataset, K, target, mode) for mode in MODES]
            report.print_row([dataset.name, megabytes, target, *map(format_comparison, cells)])


@report.record_results("methods-ivf", __doc__, ["faiss-cpu", "lorann", "rabitqlib", "scann"])
def main() -> None:
    parser = report.make_parser(__doc__)
    report.add_peers_argument(parser)
    arguments = parser.parse_args()
    columns = make_mode_columns()
    report.print_header("dataset", "MB: Leveret / peer", "recall", *columns)
    for dataset in map(datasets.load_dataset, arguments.datasets):
        subject = Leveret(build_index(dataset, lv.IVF(codec=lv.RaBitQ(BITS)), keep_vectors=False))
        for peers in ([RabitqIvf("rabitqlib-ivf", nbits=BITS)], make_ivf_peers()):
            if selected := select_peers(peers, arguments.peers, dataset):
                compare_with_peers(dataset, subject, selected)


if __name__ == "__main__":
    main()
