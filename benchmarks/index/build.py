"""Build time and peak memory of the default index against SymphonyQG.

Each library builds once on two threads, with compiled kernels. Leveret's time includes calibration
at k=10. The peak is the process's resident memory minus the input. Leveret's indexes are saved for
the other benchmarks.
"""

from functools import partial
from pathlib import Path

import numpy as np

import leveret as lv
from benchmarks.harness import datasets, report
from benchmarks.harness.measure import time_call
from benchmarks.harness.peers import BUILD_THREADS, make_approximate_peers
from benchmarks.harness.process import read_memory_bytes, run_in_subprocess
from benchmarks.harness.subject import get_index_path


def build_leveret(name: str) -> tuple[float, dict, int, int, int]:
    """Return the build seconds, index sizes, peak bytes, idle-process bytes and row count."""
    dataset = datasets.load_dataset(name)
    lv.Index(dataset.metric).add(np.array(dataset.train[:9000]))
    index, idle_bytes = lv.Index(dataset.metric), read_memory_bytes("VmRSS") - dataset.train.nbytes
    elapsed = time_call(lambda: index.add(dataset.train, threads=BUILD_THREADS))
    peak_bytes = read_memory_bytes("VmHWM") - dataset.train.nbytes
    get_index_path(dataset).parent.mkdir(parents=True, exist_ok=True)
    index.save(get_index_path(dataset))
    return elapsed, index.describe()["bytes"], peak_bytes, idle_bytes, len(index)


def build_symphonyqg(peer_name: str, name: str) -> tuple[float, int]:
    """Return the build seconds and the index size in bytes."""
    peer = next(peer for peer in make_approximate_peers() if peer.name == peer_name)
    return peer.load_or_build(datasets.load_dataset(name), rebuild=True), peer.nbytes


@report.record_results("index-build", __doc__, ["rabitqlib"])
def main() -> None:
    default_names = [name for name in datasets.DATASETS if name not in datasets.BASE_DATASETS]
    parser = report.make_parser(__doc__, default_names)
    parser.add_argument("--peer", default="symphonyqg", help="or symphonyqg-8bit, or symphonyqg-64")
    arguments = parser.parse_args()
    report.print_header(
        "dataset",
        "Leveret, s",
        "SymphonyQG, s",
        "ratio",
        "index, MB",
        "peak / index",
        "(peak − idle) / index",
        "graph and codes, bytes per row",
        "SymphonyQG, bytes per row",
    )
    for name in arguments.datasets:
        leveret_seconds, sizes, peak_bytes, idle_bytes, row_count = run_in_subprocess(
            build_leveret, name
        )
        peer_seconds, peer_bytes = run_in_subprocess(
            partial(build_symphonyqg, arguments.peer), name
        )
        report.print_row(
            [
                Path(name).stem,
                f"{leveret_seconds:.1f}",
                f"{peer_seconds:.1f}",
                f"**{peer_seconds / leveret_seconds:.2f}**",
                f"{sizes['total'] / 1e6:,.0f}",
                f"{peak_bytes / sizes['total']:.2f}",
                f"{(peak_bytes - idle_bytes) / sizes['total']:.2f}",
                f"{(sizes['graph'] + sizes['codes']) // row_count:,}" if "graph" in sizes else "",
                f"{peer_bytes // row_count:,}",
            ]
        )


if __name__ == "__main__":
    main()
