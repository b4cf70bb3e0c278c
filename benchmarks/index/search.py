"""Approximate search with `recall=` against the peers, which are interpolated to the same target.

Figures are queries per second on one thread. Leveret's include the stopping rule and the audit,
and "achieved" is the recall that it returned. The peer is the fastest of those in `--peers`: by
default three SymphonyQG builds, LoRANN, ScaNN, FAISS IVF-PQ fast scan and FAISS HNSW. k=100 is
timed on 400 queries.
"""

import argparse
import json
from dataclasses import asdict
from statistics import geometric_mean

from threadpoolctl import threadpool_limits

from benchmarks.harness import datasets, report
from benchmarks.harness.measure import (
    MODES,
    TARGET_RECALLS,
    OperatingPoint,
    compare_at_target,
    estimate_qps,
    find_fastest_bracket,
    format_comparison,
    make_mode_columns,
    run_cached_sweeps,
    run_sweeps,
)
from benchmarks.harness.peers import Peer, make_approximate_peers, select_peers
from benchmarks.harness.plot import plot_recall_curves
from benchmarks.harness.subject import Leveret, RecallTarget, build_index, load_saved_index

PLOTTED_K = 10
QUERY_COUNTS = {1: 2000, 10: 2000, 100: 400}  # by k; recall varies less at large k
# A peer's sweep stops once its throughput is below both of these limits.
CUTOFF_FRACTION = 0.5  # of the fastest peer so far, at the highest target recall
CUTOFF_QPS = 2000


def sweep_peers(peers: list[Peer], dataset: datasets.Dataset, k: int) -> dict:
    curves, best_qps = {}, 500.0
    for peer in peers:
        curves[peer] = run_cached_sweeps(
            peer, dataset, k, min(CUTOFF_FRACTION * best_qps, CUTOFF_QPS)
        )
        best_qps = max(
            best_qps,
            estimate_qps(find_fastest_bracket(curves[peer], TARGET_RECALLS[-1], "batch"), "batch"),
        )
    return curves


def benchmark_dataset(name: str, arguments: argparse.Namespace) -> dict:
    dataset = datasets.load_dataset(name)
    peers = select_peers(make_approximate_peers(), arguments.peers, dataset)
    for peer in peers:
        peer.load_or_build(dataset)
    if arguments.memory:
        index = build_index(dataset, memory=int(arguments.memory * dataset.train.nbytes))
    else:
        index = load_saved_index(dataset) if arguments.reuse else build_index(dataset)
    subject, result = Leveret(index), {"name": dataset.name, "cells": [], "curves": {}}
    with threadpool_limits(1):
        for k in (k for k in arguments.k if k <= dataset.ground_truth.shape[1]):
            subset = dataset.take_subset(None, QUERY_COUNTS[k])
            curves = sweep_peers(peers, subset, k)
            if k == PLOTTED_K:
                plotted = {subject: run_sweeps(subject, subset, k, 0), **curves}
                result["curves"][k] = {
                    algorithm.name: [[asdict(point) for point in curve] for curve in its_curves]
                    for algorithm, its_curves in plotted.items()
                }
            for target in TARGET_RECALLS:
                result_ids = [index.search(query, k, recall=target).ids for query in dataset.test]
                achieved = dataset.compute_recall(result_ids, k)
                curves[subject] = [[OperatingPoint(RecallTarget(target), target, 1, 1)]]
                cells = [
                    compare_at_target(subject, curves, subset, k, target, mode) for mode in MODES
                ]
                result["cells"] += [cell | {"achieved": achieved} for cell in cells]
                report.print_row(
                    [dataset.name, k, target, f"{achieved:.3f}", *map(format_comparison, cells)]
                )
    return result


def run_benchmark(arguments: argparse.Namespace) -> None:
    columns = make_mode_columns("fastest peer")
    report.print_header("dataset", "k", "recall", "achieved", *columns)
    results = [benchmark_dataset(name, arguments) for name in arguments.datasets]
    # Average over MAIN_DATASETS, or over all results if none of those was run.
    main_results = [
        result for result in results if result["name"] in datasets.MAIN_DATASETS
    ] or results
    cells = [cell for result in main_results for cell in result["cells"] if cell["peer"]]
    for mode in MODES:
        headline_cells = [c for c in cells if (c["k"], c["target"], c["mode"]) == (10, 0.95, mode)]
        ratio = geometric_mean(
            [c["leveret_qps"] / c["peer_qps"] for c in headline_cells] or [float("nan")]
        )
        report.print_line(f"\nGeometric mean at k=10, recall 0.95, {mode}: {ratio:.2f}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "search.json").write_text(json.dumps(results))
    if PLOTTED_K in arguments.k:
        plot_recall_curves(results, PLOTTED_K, arguments.out / "recall-speed.png")


def main() -> None:
    parser = report.make_parser(__doc__, datasets.DATASETS)
    report.add_output_argument(parser)
    report.add_peers_argument(parser)
    parser.add_argument(
        "--k", nargs="+", type=int, choices=QUERY_COUNTS, default=list(QUERY_COUNTS)
    )
    parser.add_argument(
        "--reuse", action="store_true", help="load the indexes that benchmarks.index.build saved"
    )
    parser.add_argument(
        "--memory", type=float, help="Leveret's budget, as a fraction of the float32 vectors"
    )
    arguments = parser.parse_args()
    name = "index-search-memory" if arguments.memory else "index-search"
    with report.record_results(name, __doc__, ["faiss-cpu", "lorann", "rabitqlib", "scann"]):
        run_benchmark(arguments)


if __name__ == "__main__":
    main()
