"""A LangChain vector store on a collection."""

import asyncio
import math
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from leveret.collection.collection import Collection
from leveret.errors import FormatError, InputError
from leveret.extras import import_optional
from leveret.inputs.types import Where
from leveret.inputs.validation import check_integer
from leveret.serialization.archive import StrPath

if not TYPE_CHECKING:
    import_optional("langchain_core", "the LangChain store", "langchain-core")

from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

_TEXT_FIELD = "$text"  # conditions cannot name a $ field, so this shadows no metadata
# Each maps a distance to [0, 1] and is strictly decreasing, so it preserves the ranking.
_RELEVANCE_FUNCTIONS: dict[str, Callable[[float], float]] = {
    "cosine": lambda distance: min(max(1 - distance / 2, 0.0), 1.0),
    "dot": lambda distance: 0.5 - math.atan(distance) / math.pi,
}
ScoredDocuments = list[tuple[Document, float]]


class LeveretVectorStore(VectorStore):
    """A LangChain vector store, in a crash-safe directory or in memory.

    Every `filter` argument is a condition, as for `Collection.search`.

    Args:
        embedding: The embedding model. Reopen a directory with the same one.
        path: The directory, or None for a store in memory.
        metric: The default is the stored metric, or "cosine" for a new store.
        recall: The recall target. The default is the stored one, or 0.95 for a new store.

    Raises:
        InputError: `metric` or `recall` is invalid or conflicts with the stored settings.

    Example:
        >>> from langchain_core.embeddings import DeterministicFakeEmbedding
        >>> from leveret.integrations.langchain import LeveretVectorStore
        >>> with LeveretVectorStore(DeterministicFakeEmbedding(size=8)) as store:
        ...     ids = store.add_texts(["hare", "bread"])
        ...     store.similarity_search("hare", k=1)[0].page_content
        'hare'
    """

    def __init__(
        self,
        embedding: Embeddings,
        path: StrPath | None = None,
        *,
        metric: str | None = None,
        recall: float | None = None,
    ) -> None:
        self._embedding, method = embedding, None
        if path is None or not Collection.exists(path):
            metric, method = metric or "cosine", "flat" if recall == 1 else "auto"
        self.collection = Collection(path, metric, method=method, recall=recall)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the store's memory. Every write to a directory is already durable."""
        self.collection.close()

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **settings: Any,
    ) -> Self:
        store = cls(embedding, **settings)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @classmethod
    async def afrom_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **settings: Any,
    ) -> Self:
        store = await asyncio.to_thread(cls, embedding, **settings)
        await store.aadd_texts(texts, metadatas, ids=ids)
        return store

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        **_: Any,
    ) -> list[str]:
        """Add `texts` as by `add_documents`. Unlike the base class, reject too few `ids`."""
        return self.add_documents(_as_documents(texts, metadatas), ids)

    async def aadd_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        **_: Any,
    ) -> list[str]:
        return await self.aadd_documents(_as_documents(texts, metadatas), ids)

    def add_documents(
        self, documents: Iterable[Document], ids: Sequence[str | None] | None = None, **_: Any
    ) -> list[str]:
        """Add `documents` atomically, replacing those with the same ids, and return their ids.

        Raises:
            InputError: An id is repeated or is not a string or UUID, or metadata is not JSON.
        """
        keys, texts, metadata = _unpack_documents(documents, ids)
        if keys:
            self.collection.add(self._embedding.embed_documents(texts), keys, metadata)
        return keys

    async def aadd_documents(
        self, documents: Iterable[Document], ids: Sequence[str | None] | None = None, **_: Any
    ) -> list[str]:
        keys, texts, metadata = _unpack_documents(documents, ids)
        if keys:
            vectors = await self._embedding.aembed_documents(texts)
            await asyncio.to_thread(self.collection.add, vectors, keys, metadata)
        return keys

    def delete(self, ids: Sequence[str] | None = None, *, filter: Where | None = None) -> bool:
        """Delete `ids`, or the documents that match `filter`, and return True.

        Raises:
            InputError: Neither or both are given, an id is not a string or UUID, or `filter` or a
                part of it is empty.
        """
        if (ids is None) == (filter is None) or filter == {}:
            raise InputError("pass either ids or a condition as filter=")
        self.collection.delete(None if ids is None else _normalize_ids(ids), where=filter)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        """Return the documents with these `ids`, skipping unknown ids."""
        records = self.collection.get(list(dict.fromkeys(_normalize_ids(ids))), skip_unknown=True)
        return self._to_documents(records.ids, records.metadata)

    def calibrate(self, questions: Iterable[str]) -> None:
        """Tune searches to 50 to 2,000 typical `questions`, as `Index.calibrate` does."""
        self.collection.calibrate([self._embedding.embed_query(text) for text in questions])

    def similarity_search_with_score_by_vector(
        self, embedding: Sequence[float], k: int = 4, filter: Where | None = None
    ) -> ScoredDocuments:
        """Return (document, distance) pairs, nearest first."""
        ids, distances, metadata = self.collection.search(embedding, k, where=filter)
        documents = self._to_documents(ids, cast("list[dict[str, Any]]", metadata))
        return list(zip(documents, distances.tolist(), strict=True))

    def similarity_search_by_vector(
        self, embedding: Sequence[float], k: int = 4, filter: Where | None = None
    ) -> list[Document]:
        scored = self.similarity_search_with_score_by_vector(embedding, k, filter)
        return [document for document, _ in scored]

    def similarity_search_with_score(
        self, query: str, k: int = 4, filter: Where | None = None
    ) -> ScoredDocuments:
        """Return (document, distance) pairs, nearest first."""
        vector = self._embedding.embed_query(query)
        return self.similarity_search_with_score_by_vector(vector, k, filter)

    async def asimilarity_search_with_score(
        self, query: str, k: int = 4, filter: Where | None = None
    ) -> ScoredDocuments:
        search = self.similarity_search_with_score_by_vector
        return await self._embed_and_search(search, query, k, filter)

    def similarity_search(
        self, query: str, k: int = 4, filter: Where | None = None
    ) -> list[Document]:
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, filter)

    async def asimilarity_search(
        self, query: str, k: int = 4, filter: Where | None = None
    ) -> list[Document]:
        return await self._embed_and_search(self.similarity_search_by_vector, query, k, filter)

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: Sequence[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: Where | None = None,
    ) -> list[Document]:
        """Select `k` of the `fetch_k` nearest by maximal marginal relevance, under cosine."""
        count = max(check_integer(k, "k", 1), check_integer(fetch_k, "fetch_k", 1))
        if not 0 <= lambda_mult <= 1:
            raise InputError(f"lambda_mult must be from 0 to 1, got {lambda_mult!r}")
        candidates = {d.id: d for d in self.similarity_search_by_vector(embedding, count, filter)}
        ids, vectors, _ = self.collection.get(list(candidates), skip_unknown=True)
        selected = maximal_marginal_relevance(np.asarray(embedding), vectors, lambda_mult, k)
        return [candidates[ids[index]] for index in selected]

    def max_marginal_relevance_search(
        self,
        query: str,
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: Where | None = None,
    ) -> list[Document]:
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, filter)

    async def amax_marginal_relevance_search(
        self,
        query: str,
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: Where | None = None,
    ) -> list[Document]:
        search = self.max_marginal_relevance_search_by_vector
        return await self._embed_and_search(search, query, k, fetch_k, lambda_mult, filter)

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        return _RELEVANCE_FUNCTIONS.get(self.collection.metric, lambda distance: 1 / (1 + distance))

    async def _embed_and_search(
        self, search: Callable[..., list[Any]], query: str, *args: Any
    ) -> list[Any]:
        return await asyncio.to_thread(search, await self._embedding.aembed_query(query), *args)

    def _to_documents(self, ids: Iterable[str], metadata: list[dict[str, Any]]) -> list[Document]:
        if not all(_TEXT_FIELD in fields for fields in metadata):
            raise FormatError(f"{self.collection.path} has rows that LangChain did not add")
        return [
            Document(fields.pop(_TEXT_FIELD), id=key, metadata=fields)
            for key, fields in zip(ids, metadata, strict=True)
        ]


def _normalize_ids(ids: Iterable[Any], generate_missing: bool = False) -> list[str]:
    """Return `ids` as strings. If `generate_missing`, each None becomes a new UUID."""
    if isinstance(ids, str | bytes) or not np.iterable(ids):
        raise InputError(f"ids must be a list, such as [{ids!r}]")
    keys = []
    for index, key in enumerate(ids):
        if key is None and generate_missing:
            key = uuid.uuid4()
        if not isinstance(key, str | uuid.UUID):
            raise InputError(f"ids must be strings or UUIDs, but ids[{index}] is {key!r}")
        keys.append(str.__str__(key) if isinstance(key, str) else str(key))
    return keys


def _as_documents(texts: Iterable[str], metadatas: list[dict[str, Any]] | None) -> list[Document]:
    if isinstance(texts, str):
        raise InputError("texts must be a list of strings, not one string")
    texts = list(texts)
    if metadatas and len(metadatas) != len(texts):
        raise InputError(f"`texts` has {len(texts)} elements, but `metadatas` has {len(metadatas)}")
    pairs = zip(texts, metadatas or [{}] * len(texts), strict=True)
    return [Document(text, metadata=metadata or {}) for text, metadata in pairs]


def _unpack_documents(
    documents: Iterable[Document], ids: Sequence[str | None] | None
) -> tuple[list[str], list[str], list[dict[str, Any]]]:
    """Return the ids, the texts and the stored metadata of `documents`."""
    documents = list(documents)
    if isinstance(ids, set | frozenset):
        raise InputError("ids must be in the order of the documents, and a set has no order")
    ids = [document.id for document in documents] if ids is None else ids
    keys = _normalize_ids(ids, generate_missing=True)
    if len(keys) != len(documents):
        raise InputError(f"id count {len(keys)} does not match document count {len(documents)}")
    if any(_TEXT_FIELD in document.metadata for document in documents):
        raise InputError(f"the metadata field {_TEXT_FIELD!r} is reserved for the text")
    metadata = [{**document.metadata, _TEXT_FIELD: document.page_content} for document in documents]
    return keys, [document.page_content for document in documents], metadata
