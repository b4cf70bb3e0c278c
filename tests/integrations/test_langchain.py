import datetime
import importlib
import sys
from decimal import Decimal
from pathlib import PurePosixPath
from types import MappingProxyType
from uuid import UUID

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding, Embeddings
from langchain_core.indexing import InMemoryRecordManager, index
from langchain_tests.integration_tests import VectorStoreIntegrationTests

import leveret as lv
from leveret.integrations.langchain import LeveretVectorStore

COMPASS = {"east": [2, 0], "east by north": [2, 0.2], "north": [0, 2], "west": [-2, 0]}


class CompassEmbeddings(Embeddings):
    def embed_documents(self, texts):
        return [COMPASS[text] for text in texts]

    def embed_query(self, text):
        return COMPASS[text]


class AsyncOnlyEmbeddings(CompassEmbeddings):
    embed_documents = embed_query = None

    async def aembed_documents(self, texts):
        return CompassEmbeddings().embed_documents(texts)

    async def aembed_query(self, text):
        return COMPASS[text]


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in ("LANGSMITH", "LANGCHAIN"):
        monkeypatch.setenv(f"{name}_TRACING", "false")
        monkeypatch.setenv(f"{name}_TRACING_V2", "false")


def make_store(**settings):
    metadata = [{"n": n, "text": "mine"} for n in range(4)]
    return LeveretVectorStore.from_texts(
        list(COMPASS), CompassEmbeddings(), metadata, ids=list("abcd"), **settings
    )


@pytest.fixture
def store():
    with make_store() as store:
        yield store


def get_texts(documents):
    return [document.page_content for document in documents]


@pytest.mark.asyncio
@pytest.mark.filterwarnings("ignore:.*is marked with '@pytest.mark.asyncio' but it is not an async")
class TestStandardSuite(VectorStoreIntegrationTests):
    @pytest.fixture(params=["memory", "directory"])
    def vectorstore(self, request, tmp_path):
        path = tmp_path if request.param == "directory" else None
        with LeveretVectorStore(self.get_embeddings(), path) as store:
            yield store


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean", "manhattan"])
def test_relevance_decreases_with_distance_within_0_to_1(metric):
    with make_store(metric=metric) as store:
        results = store.similarity_search_with_relevance_scores("north")
        distances = [score for _, score in store.similarity_search_with_score("north")]
        scores = [score for _, score in store.similarity_search_with_relevance_scores("west")]
    assert get_texts(document for document, _ in results)[:2] == ["north", "east by north"]
    assert distances == sorted(distances)
    assert 1 >= scores[0] > scores[1] > scores[3] >= 0


def test_retrievers_take_filters_and_thresholds(store):
    def retrieve_texts(search_type, **options):
        return get_texts(
            store.as_retriever(search_type=search_type, search_kwargs=options).invoke("east")
        )

    where = {"n": {"$gte": 1}}
    assert retrieve_texts("similarity", k=2, filter=where) == ["east by north", "north"]
    assert retrieve_texts("similarity", filter={"text": "east"}) == []
    threshold = {"score_threshold": 0.9}
    assert retrieve_texts("similarity_score_threshold", **threshold) == ["east", "east by north"]
    assert retrieve_texts("similarity_score_threshold", **threshold, filter=where) == [
        "east by north"
    ]
    assert retrieve_texts("mmr", k=2, lambda_mult=1) == ["east", "east by north"]
    assert retrieve_texts("mmr", k=2, lambda_mult=0.1, filter={"n": {"$lt": 3}}) == [
        "east",
        "north",
    ]
    assert retrieve_texts("mmr", filter={"n": 9}) == []
    assert len(retrieve_texts("mmr", k=3, fetch_k=1)) == 3


def test_a_misspelt_filter_is_never_ignored(store):
    with pytest.raises(TypeError, match="where"):
        store.as_retriever(search_kwargs={"where": {"n": 1}}).invoke("east")
    with pytest.raises(lv.InputError, match="unknown operator"):
        store.similarity_search("east", filter={"n": {"$like": 1}})


@pytest.mark.asyncio
async def test_async_calls_use_the_async_embeddings():
    metadata, where = [{"n": n} for n in range(4)], {"n": {"$ne": 0}}
    with await LeveretVectorStore.afrom_texts(
        list(COMPASS), AsyncOnlyEmbeddings(), metadata
    ) as store:
        for search_type in ("similarity", "similarity_score_threshold", "mmr"):
            assert get_texts(await store.asearch("east", search_type, k=1, filter=where)) == [
                "east by north"
            ]
        await store.adelete(filter=where)
        assert get_texts(await store.asimilarity_search_by_vector([0, 1])) == ["east"]


def test_directory_persists_documents_upserts_and_settings(tmp_path):
    with make_store(path=tmp_path, metric="euclidean") as store:
        store.add_documents([Document("west", id="a", metadata={"by": {"数据": [1]}})], ids=None)
        store.delete(["b", "unknown"])
    with LeveretVectorStore(CompassEmbeddings(), tmp_path) as reopened:
        assert reopened.get_by_ids(["c", "b", "a"]) == [
            Document("north", id="c", metadata={"n": 2, "text": "mine"}),
            Document("west", id="a", metadata={"by": {"数据": [1]}}),
        ]
        assert reopened.similarity_search_with_score_by_vector([0, 5], 1)[0][1] == 3
    with pytest.raises(lv.InputError, match="made with metric='euclidean'"):
        LeveretVectorStore(CompassEmbeddings(), tmp_path, metric="cosine")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.delete(), "either ids or"),
        (lambda s: s.delete(filter={}), "either ids or"),
        (lambda s: s.delete(filter={"$or": [{"n": 9}, {}]}), "is empty"),
        (lambda s: s.delete(filter=MappingProxyType({})), "either ids or"),
        (lambda s: s.delete(["a", None]), r"ids\[1\] is None"),
        (lambda s: s.delete([1.0]), r"ids\[0\] is 1.0"),
        (lambda s: s.get_by_ids([b"a"]), r"ids\[0\] is b'a'"),
        (lambda s: s.add_texts(["west"], ids=[7]), r"ids\[0\] is 7"),
        (lambda s: s.add_texts(["west"], ids={"a"}), "a set has no order"),
        (lambda s: s.delete("abcd"), "must be a list"),
        (lambda s: s.add_texts(["west", "west"], ids=["a", "a"]), "repeats the id"),
        (
            lambda s: s.add_texts(["west", "west"], ids=["a"]),
            "id count 1 does not match document count 2",
        ),
        (lambda s: s.add_texts(["west", "west"], [{}]), "`metadatas` has 1"),
        (lambda s: s.add_texts(["west"], [{"$text": 1}]), "is reserved"),
        (lambda s: s.add_texts(["west"], [{"on": b"raw"}]), "JSON has no bytes"),
        (lambda s: s.similarity_search_by_vector([1, 2, 3]), "width 3"),
        (lambda s: s.max_marginal_relevance_search("east", lambda_mult=2), "from 0 to 1"),
    ],
)
def test_invalid_call_changes_nothing(store, call, message):
    with pytest.raises(lv.InputError, match=message):
        call(store)
    assert get_texts(store.similarity_search("east", 9)) == list(COMPASS)


def test_loader_types_are_accepted_as_ids_metadata_and_filters(store):
    key, day = UUID(int=1), datetime.date(2026, 1, 15)
    metadata = {"source": PurePosixPath("a/b"), "day": day, "price": Decimal("1.50")}
    assert store.add_texts(["west"], [metadata], ids=[key]) == [str(key)]
    (results,) = store.similarity_search("east", filter=metadata)
    assert results.metadata == {"source": "a/b", "day": "2026-01-15", "price": 1.5}
    assert store.get_by_ids([key]) == [results]
    store.delete([key])
    assert store.get_by_ids([str(key)]) == []


def test_the_indexing_api_replaces_what_changed():
    records = InMemoryRecordManager("test")
    with LeveretVectorStore(CompassEmbeddings()) as store:
        for names in (["east", "north"], ["east", "west"]):
            index(list(map(Document, names)), records, store, cleanup="full", key_encoder="sha256")
        assert get_texts(store.similarity_search("east")) == ["east", "west"]


def test_recall_is_the_default_target_unless_it_is_set():
    embedding, words = DeterministicFakeEmbedding(size=8), list(map(str, range(60)))
    for recall, expected_recall in ((None, 0.95), (1, 1)):
        with LeveretVectorStore(embedding, recall=recall) as store:
            assert store.collection.describe()["recall"] == expected_recall
    with LeveretVectorStore.from_texts(words, embedding, recall=0.9) as store:
        store.calibrate(words)
        assert store.collection.is_calibrated
        assert store.collection.describe()["recall"] == 0.9


def test_collection_without_texts_is_rejected(tmp_path):
    with lv.Collection(tmp_path, "cosine") as collection:
        collection.add(np.eye(2))
    with LeveretVectorStore(CompassEmbeddings(), tmp_path) as store, pytest.raises(lv.FormatError):
        store.similarity_search("east")


def test_missing_extra_error_has_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "langchain_core", None)
    monkeypatch.delitem(sys.modules, "leveret.integrations.langchain")
    with pytest.raises(lv.MissingExtraError, match=r"pip install langchain-core"):
        importlib.import_module("leveret.integrations.langchain")
