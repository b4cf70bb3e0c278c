"""TextStore against its embedding model alone (`index`), and its recall on questions (`recall`)."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import datasets, report
from benchmarks.harness.measure import format_median_latency, time_call

FILE_COUNT, FILE_CHARACTERS = 20, 8000
GLOSS_COUNT, QUESTION_COUNT = 20_000, 1000


def benchmark_indexing(directory: Path) -> None:
    """Time `TextStore` on 20 files of GCIDE entries, against the model's `encode` alone."""
    from sentence_transformers import SentenceTransformer

    from leveret.text import DEFAULT_MODEL, TextStore

    dictionary, source_directory = datasets.read_gcide(), directory / "docs"
    source_directory.mkdir()
    (source_directory / "first.txt").write_text("This loads the model and the kernels.")
    store, model = TextStore(directory / "store"), SentenceTransformer(DEFAULT_MODEL)
    store.index(source_directory)
    for number in range(1, FILE_COUNT + 1):
        (source_directory / f"{number}.txt").write_text(
            dictionary[number * 10**6 :][:FILE_CHARACTERS], "utf-8"
        )
    store_seconds = time_call(lambda: store.index(source_directory))
    texts = [item["text"] for item in store.collection.get().metadata]
    model_seconds = time_call(lambda: model.encode(texts))
    report.print_header(f"{len(texts)} passages", "TextStore", "The model's `encode` alone")
    report.print_row(
        ["Passages per second", *(f"{len(texts) / s:.0f}" for s in (store_seconds, model_seconds))]
    )
    questions = [f"What is the meaning of word {number}?" for number in range(50)]
    report.print_row(
        ["One question", *(format_median_latency(f, questions) for f in (store.ask, model.encode))]
    )
    report.print_row(
        [
            "Re-indexing unchanged files",
            format_median_latency(store.index, [source_directory] * 5),
            "",
        ]
    )


def benchmark_recall(directory: Path) -> None:
    """Measure recall for questions of the form "What does X mean?" over WordNet glosses."""
    from leveret.text import TextStore

    lines, rng = datasets.read_wordnet_lines(), np.random.default_rng(0)
    lines = [lines[number] for number in rng.permutation(len(lines))[:GLOSS_COUNT]]
    glosses = (line.split("|", 1)[1].split(";")[0] for line in lines)
    (table_path := directory / "glosses.jsonl").write_text(
        "\n".join(json.dumps({"t": g}) for g in glosses)
    )
    words = [line.split()[4].replace("_", " ") for line in lines[: 2 * QUESTION_COUNT]]
    questions = [f"What does {word} mean?" for word in words]
    store = TextStore(directory / "glosses")
    store.index(table_path, column="t")
    vectors = store._embed_questions(questions[:QUESTION_COUNT])  # once, instead of in every `ask`
    kth_distances = store.collection.search(vectors, 5, recall=1).distances[:, -1:]

    def measure_recall() -> str:
        distances = np.array([store.collection.search(vector, 5).distances for vector in vectors])
        return f"{(distances <= kth_distances + 1e-6).mean():.3f}"

    report.print_header(f"{len(store):,} passages", "Recall at k=5, for a target of 0.95")
    report.print_row(["By default", measure_recall()])
    store.calibrate(questions[QUESTION_COUNT:])
    report.print_row(["Calibrated on other questions", measure_recall()])


def main() -> None:
    parts = {"index": benchmark_indexing, "recall": benchmark_recall}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parser.parse_args().part
    with (
        report.record_results(
            f"text-{part}", parts[part].__doc__, ["sentence-transformers", "torch"]
        ),
        tempfile.TemporaryDirectory() as directory,
    ):
        parts[part](Path(directory))


if __name__ == "__main__":
    main()
