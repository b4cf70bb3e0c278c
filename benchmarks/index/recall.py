"""Recall and speed on queries that are unlike the rows, with default settings and no `calibrate`.

`recall` searches each family on an index with no history: in a batch, in single calls, and in
single calls that alternate with another family's. `speed` times single calls, audits included,
beside the best fixed effort and SymphonyQG, each tuned with hindsight on the timed queries.
`overhead` times held-out rows beside the calibrated fixed effort, which has no rule and no audit.
"""

import argparse
import itertools
from functools import partial
from pathlib import Path

import numpy as np

import leveret as lv
from benchmarks.harness import report
from benchmarks.harness.datasets import Dataset, load_dataset
from benchmarks.harness.measure import run_interleaved, time_call
from benchmarks.harness.peers import SymphonyQG
from benchmarks.harness.query_families import QueryFamily, list_families, load_family
from benchmarks.harness.subject import build_index, get_index_path
from leveret.index.audit import Auditor

DATASETS = "text-384", "packages-384", "fashion-784"
TOLERANCE, BATCH_SIZE, CALL_COUNT = 0.015, 200, 800
TIMED_COUNT, BISECTION_STEPS, MAX_BEAM_WIDTH = 500, 4, 20_000
OVERHEAD_ROUNDS = 400  # divided by k + 20, to which the time of a query is about proportional


def load_index(dataset: Dataset, method: str, rebuild: bool) -> lv.Index:
    path = get_index_path(dataset).with_stem(f"leveret-{method}")
    if rebuild or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        build_index(dataset, method).save(path)
    return lv.load(path)


def reset_history(index: lv.Index, audit: str = "adapt") -> None:
    """Discard the audit state, as loading the file again would."""
    index._snapshot = index._snapshot.with_auditor(Auditor(audit))


def search_each(index: lv.Index, queries: np.ndarray, k: int, **options) -> np.ndarray:
    return np.array([index.search(query, k, **options).ids for query in queries])


def measure_recalls(
    index: lv.Index, family: QueryFamily, other: QueryFamily, k: int, target: float
) -> list[float]:
    """Return the recall of a batch, of single calls, and of each of two alternating families."""
    reset_history(index)
    batch_ids = index.search(family.queries[-BATCH_SIZE:], k, recall=target, threads=1).ids
    reset_history(index)
    single_ids = search_each(index, family.queries[:CALL_COUNT], k, recall=target)
    reset_history(index)
    pairs = np.stack([family.queries[:CALL_COUNT], other.queries[:CALL_COUNT]], axis=1)
    mixed_ids = search_each(index, pairs.reshape(2 * CALL_COUNT, -1), k, recall=target)
    return [
        family.compute_recalls(batch_ids, len(family.queries) - BATCH_SIZE).mean(),
        family.compute_recalls(single_ids).mean(),
        family.compute_recalls(mixed_ids[::2]).mean(),
        other.compute_recalls(mixed_ids[1::2]).mean(),
    ]


def benchmark_recall(dataset: Dataset, index: lv.Index, families: list, cells: list) -> None:
    columns = "k", "Target", "Batch of 200", "First 800 calls", "Alternating", "With", "Its recall"
    report.print_header(dataset.name, *columns)
    shortfalls = []
    for number, (family, (k, target)) in enumerate(itertools.product(families, cells)):
        others = [other for other in families if other is not family] or [family]
        other = others[number % len(others)]
        recalls = measure_recalls(index, family, other, k, target)
        texts = [f"{r:.3f}" if r >= target - TOLERANCE - 1e-9 else f"**{r:.3f}**" for r in recalls]
        report.print_row([family.name, k, target, *texts[:3], other.name, texts[3]])
        shortfalls.append(target - np.array(recalls))
    counts = (np.array(shortfalls) > TOLERANCE + 1e-9).sum(axis=0).tolist()
    report.print_line(f"\nOf {len(shortfalls)} in each column, short by over {TOLERANCE}: {counts}")


def tune_with_hindsight(measure_recall, start: float, limit: float, target: float) -> float:
    """Return about the least setting from `start` to `limit` whose recall meets `target`."""
    high = start
    while measure_recall(high) < target and high < limit:
        high *= 3
    low = high / 3
    for _ in range(BISECTION_STEPS * (high > start)):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if measure_recall(middle) < target else (low, middle)
    return high


def compare_speeds(
    index: lv.Index, peer: SymphonyQG, family: QueryFamily, k: int, target: float
) -> list:
    """Return a row of the speed table. The index has first served the family's other queries."""
    queries = family.queries[:TIMED_COUNT]
    peer_queries = peer.dataset.prepare_rows(queries)

    def measure_fixed(effort: float) -> np.ndarray:
        return family.compute_recalls(index.search(queries, k, effort=effort).ids)

    def measure_peer(width: float) -> np.ndarray:
        return family.compute_recalls(peer.index.search(peer_queries, k, int(width) + 1)[0])

    def tune(measure, start: float, limit: float, recall: float) -> float:
        return tune_with_hindsight(lambda setting: measure(setting).mean(), start, limit, recall)

    effort = tune(measure_fixed, max(k / 2, 4), 100 * len(index), target)
    width = tune(measure_peer, k, MAX_BEAM_WIDTH, target)
    reset_history(index, "off")
    rule_recall = family.compute_recalls(search_each(index, queries, k, recall=target)).mean()
    reset_history(index)
    earlier_queries = family.queries[TIMED_COUNT:]
    first_seconds = time_call(lambda: search_each(index, earlier_queries, k, recall=target))
    recalls = family.compute_recalls(search_each(index, queries, k, recall=target))
    peer_search, peer_rows = peer.make_single_search(k, int(width) + 1), peer_queries[:, None]
    jobs = {
        "target": lambda: [index.search(query, k, recall=target) for query in queries],
        "fixed": lambda: [index.search(query, k, effort=effort) for query in queries],
        "peer": lambda: [peer_search(query) for query in peer_rows],
    }
    seconds = run_interleaved({name: partial(time_call, job) for name, job in jobs.items()})
    equal_width = tune(measure_peer, width, MAX_BEAM_WIDTH, recalls.mean())
    return [
        family.name, k, target, f"{rule_recall:.3f}", f"{recalls.mean():.3f}",
        f"{TIMED_COUNT / seconds['target']:,.0f}",
        f"{seconds['fixed'] / first_seconds * len(earlier_queries) / TIMED_COUNT:.2f}",
        *(f"{seconds[name] / seconds['target']:.2f}" for name in ("fixed", "peer")),
        *(f"{(r < 0.5).mean():.1%}" for r in (recalls, measure_peer(equal_width))),
    ]  # fmt: skip


def benchmark_speed(dataset: Dataset, index: lv.Index, families: list, cells: list) -> None:
    peer = SymphonyQG("symphonyqg")
    peer.load_or_build(dataset)
    report.print_header(
        dataset.name, "k", "Target", "Recall with no audit", "Recall", "Queries a second",
        "First 1,500 / fixed effort", "Later / fixed effort", "Later / SymphonyQG",
        "Under 0.5", "SymphonyQG's",
    )  # fmt: skip
    for family, cell in itertools.product(families, cells):
        report.print_row(compare_speeds(index, peer, family, *cell))


def benchmark_overhead(dataset: Dataset, index: lv.Index, _: list, cells: list) -> None:
    data, queries = index._snapshot.data, dataset.test
    report.print_header(
        dataset.name, "Target", "Calls", "Speed / fixed effort", "In batches", "With no audit"
    )
    for k, target in cells:
        fixed = {"effort": data.calibration.estimate_effort(k, target)[0], "threads": 1}
        variants, rounds = (fixed, {"recall": target, "threads": 1}), OVERHEAD_ROUNDS // (k + 20)

        def compare(search, block_count: int, rounds=rounds, variants=variants, k=k) -> str:
            """Return the ratio of total times, so that occasional audits count in full."""
            blocks, seconds = np.array_split(queries, block_count), np.zeros(2)
            for options in variants:
                search(queries, k, **options)
            for step, side in itertools.product(range(rounds * block_count), range(2)):
                block = blocks[(step + side * block_count // 2) % block_count]  # so not in cache
                seconds[side] += time_call(partial(search, block, k, **variants[side]))
            return f"{seconds[0] / seconds[1]:.2f}"

        def search_singly(block: np.ndarray, k: int, **options) -> None:
            recall, effort = options.get("recall"), options.get("effort")
            for query in block:
                index.search(query, k, recall=recall, effort=effort)

        reset_history(index)
        ratios = [compare(search_singly, 16), compare(index.search, 2)]
        reset_history(index, "off")
        ratios.append(compare(search_singly, 16, rounds // 4 + 1))
        report.print_row([f"k={k}", target, f"{rounds * len(queries):,}", *ratios])


def main() -> None:
    parts = {"recall": benchmark_recall, "speed": benchmark_speed, "overhead": benchmark_overhead}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("datasets", nargs="*", default=DATASETS)
    parser.add_argument("-k", type=int, nargs="+", default=[1, 10, 100])
    parser.add_argument("--targets", type=float, nargs="+", default=[0.9, 0.95, 0.99])
    parser.add_argument("--families", nargs="+")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--rebuild", action="store_true")
    args = parser.parse_args()
    cells = list(itertools.product(args.k, args.targets))
    variant = [] if args.method == "auto" else [args.method]
    variant += [] if args.datasets is DATASETS else [Path(name).stem for name in args.datasets]
    with report.record_results("-".join(["families", args.part, *variant]), __doc__, ["rabitqlib"]):
        for dataset in map(load_dataset, args.datasets):
            names = args.families or list_families(dataset)
            families = [load_family(dataset, name) for name in names]
            index = load_index(dataset, args.method, args.rebuild)
            parts[args.part](dataset, index, families, cells)


if __name__ == "__main__":
    main()
