"""`LeveretVectorStore` against LangChain's `InMemoryVectorStore`.

The embeddings are precomputed random vectors, so only the stores are timed. Documents have 800
characters. Searches are exact, and their times are medians at k=4.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import InMemoryVectorStore

from benchmarks.harness import report
from benchmarks.harness.measure import format_median_latency, time_call
from leveret.integrations.langchain import LeveretVectorStore

DOCUMENT_COUNT, QUERY_COUNT, DIM = 10_000, 20, 384


class PrecomputedEmbeddings(Embeddings):
    """Maps a text that starts with a row index to a fixed random vector."""

    def __init__(self):
        shape = DOCUMENT_COUNT + QUERY_COUNT, DIM
        self.vectors = np.random.default_rng(0).standard_normal(shape).tolist()

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))

    def embed_query(self, text):
        return self.vectors[int(text[:9])]


def time_store(store, documents: list[Document], condition, search_count: int) -> list[str]:
    queries = [str(DOCUMENT_COUNT + n % QUERY_COUNT) for n in range(search_count)]
    return [
        f"{1000 * time_call(lambda: store.add_documents(documents)):.0f} ms",
        format_median_latency(store.similarity_search, queries),
        format_median_latency(lambda q: store.similarity_search(q, filter=condition), queries),
        format_median_latency(store.max_marginal_relevance_search, queries),
    ]


def compare_stores(directory: Path) -> None:
    embeddings = PrecomputedEmbeddings()
    documents = [Document(f"{n:<800}", metadata={"part": n % 10}) for n in range(DOCUMENT_COUNT)]
    LeveretVectorStore(embeddings, directory / "warmup").add_documents(documents[:100])
    report.print_header(f"{DOCUMENT_COUNT:,} × {DIM}", "Add", "Search", "With a 10% filter", "MMR")
    for name, store, condition, search_count in [
        ("Leveret, in memory", LeveretVectorStore(embeddings, recall=1), {"part": 0}, 200),
        (
            "Leveret, on disk",
            LeveretVectorStore(embeddings, directory / "store", recall=1),
            {"part": 0},
            200,
        ),
        (
            "InMemoryVectorStore",
            InMemoryVectorStore(embeddings),
            lambda d: d.metadata["part"] == 0,
            7,
        ),
    ]:
        report.print_row([name, *time_store(store, documents, condition, search_count)])


@report.record_results("integrations-langchain", __doc__, ["langchain-core"])
def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as directory:
        compare_stores(Path(directory))


if __name__ == "__main__":
    main()
