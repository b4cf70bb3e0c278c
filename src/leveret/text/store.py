"""The public text store."""

import contextlib
import logging
from collections.abc import Iterable
from itertools import chain
from typing import Any, NamedTuple, Self, cast

from leveret.collection.collection import Collection
from leveret.collection.lock_files import acquire_lock_file
from leveret.errors import InputError
from leveret.inputs.types import Where
from leveret.inputs.validation import check_positive
from leveret.kernels.locks import ProcessLocalLock
from leveret.kernels.simd import Floats
from leveret.serialization.archive import StrPath
from leveret.text import indexing
from leveret.text.indexing import ChangeSet, PassageWriter, Report, read_changes, resolve_path
from leveret.text.manifest import SourceManifest, read_source_records
from leveret.text.model import DEFAULT_MODEL, EmbeddingModel, can_be_same_model, resolve_model_name


class Passage(NamedTuple):
    """A result. A higher `score` is better. One of `line`, `page` and `row` is set, from 1."""

    score: float
    source: str
    text: str
    line: int | None = None
    page: int | None = None
    row: int | None = None

    @property
    def place(self) -> str:
        """The source and the location in it, such as "docs/manual.pdf, page 3"."""
        unit = "page" if self.page else "row" if self.row else "line"
        return f"{self.source}, {unit} {getattr(self, unit)}"


class TextStore:
    """A directory of embedded document passages, for semantic search.

    Args:
        path: The store's directory. The first `index` call creates it.
        model: A sentence-transformers name or directory. The default is the model that the store
            was created with, or all-MiniLM-L6-v2 for a new store.
        timeout: Seconds to wait for another writer.

    Raises:
        InputError: `path` is not a text store, or was created with another model.

    Example:
        >>> with open("hares.txt", "w") as file:
        ...     print("A young hare is called a leveret.", file=file)
        >>> with lv.TextStore("store") as store:  # doctest: +SKIP
        ...     report = store.index("hares.txt")
        ...     store.ask("What is a baby hare?")[0].place
        'hares.txt, line 1'
    """

    def __init__(self, path: StrPath, model: StrPath | None = None, *, timeout: float = 60) -> None:
        self.path, self._timeout = resolve_path(path), check_positive(timeout, "timeout")
        self._requested_model = None if model is None else resolve_model_name(model)
        self._collection: Collection | None = None
        self._model: EmbeddingModel | None = None
        self._stored_model: dict[str, Any] = {}
        self._load_lock = ProcessLocalLock()
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, but a text store is a directory")
        self._open_collection()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        collection = self._open_collection()
        return 0 if collection is None else len(collection)

    def __repr__(self) -> str:
        return f"<leveret.TextStore {self.model}, at {self.path}>"

    @property
    def model(self) -> str:
        """The model's name or directory."""
        return self._requested_model or self._stored_model.get("name", DEFAULT_MODEL)

    @property
    def collection(self) -> Collection:
        """The collection of passages. Treat it as read-only."""
        if (collection := self._open_collection()) is None:
            raise InputError(f"there is no text store at {self.path}; index some documents first")
        return collection

    def close(self) -> None:
        """Free the memory of the index and the model. Every write is already durable."""
        with self._load_lock():
            collection, self._collection, self._model = self._collection, None, None
        if collection is not None:
            collection.close()

    def index(self, documents: StrPath, *, column: str | None = None) -> Report:
        """Synchronize the store with a directory or a file. Passages from other paths remain.

        Args:
            documents: A directory, or a .txt, .md, .markdown, PDF or table file.
            column: The text column of tables. Without it, new tables in a directory are ignored.

        Returns:
            A `Report`. A file that cannot be read is in its `unread`, and keeps its passages.

        Raises:
            InputError: `documents` does not exist or has no documents, or the model cannot load.
            BusyError: Another writer held the store for `timeout` seconds.
        """
        root = resolve_path(documents)
        if is_new := self._open_collection() is None:
            # Create the directory only once a file has been read and the model has loaded.
            changes = ChangeSet(root, self.path, {}, column)
            if (first := next(remaining := read_changes(changes), None)) is None:
                return changes.report
            files: Iterable[indexing.ChangedFile] = chain([first], remaining)
            self._get_model()
            self.path.mkdir(parents=True, exist_ok=True)
        with self._acquire_write_lock():  # not in an ExitStack, where Ctrl-C could leak the lock
            manifest = SourceManifest(self._ensure_collection())
            if self.model != self._stored_model["name"]:
                self._save_model_info(self._get_model(), manifest.collection)
            if not is_new:
                changes = ChangeSet(root, self.path, manifest.records, column)
                files = read_changes(changes)
            report = changes.report
            indexing.write_changes(
                changes, files, lambda: PassageWriter(manifest, self._get_model(), report)
            )
            if removed := changes.find_removed_sources(manifest.records):
                report.removed += manifest.remove_sources(removed)
        return report

    def forget(self, documents: StrPath) -> int:
        """Remove the passages of a directory or a file, and return their number.

        Raises:
            InputError: The store has no source under `documents`.
        """
        root, collection = resolve_path(documents), self.collection
        with self._acquire_write_lock():
            manifest, parent = SourceManifest(collection), self.path.parent
            sources = [name for name in manifest.records if (parent / name).is_relative_to(root)]
            if not sources:
                raise InputError(f"{self.path} has no source under {root}")
            return manifest.remove_sources(sources)

    def sources(self) -> list[str]:
        """Return the indexed files, relative to the store's parent directory or absolute."""
        return sorted(read_source_records(self._open_collection()))

    def ask(
        self, question: str, k: int = 5, *, where: Where | None = None, recall: float | None = None
    ) -> list[Passage]:
        """Return the `k` passages that are most similar to `question`.

        Args:
            question: A non-empty text within the model's token limit.
            k: The maximum number of passages.
            where: A condition on `source`, `text`, `line`, `page` or `row`.
            recall: The recall target, by default 0.95. 1 is exact search.

        Returns:
            The passages, best first.

        Raises:
            InputError: An argument is invalid, or nothing has been indexed.
        """
        collection = self.collection
        vector = self._embed_questions([question])[0]
        hits = collection.search(vector, k, where=where, recall=recall)
        max_score = 1.0 if collection.metric == "cosine" else 0.0
        results = zip(hits.distances.tolist(), cast("list[Any]", hits.metadata), strict=True)
        return [Passage(max_score - distance, **metadata) for distance, metadata in results]

    def calibrate(self, questions: Iterable[str]) -> None:
        """Tune `ask` to 50 to 2,000 typical `questions`, as `Index.calibrate` does."""
        self.collection.calibrate(self._embed_questions(list(questions)))

    def _embed_questions(self, questions: list[str]) -> Floats:
        for question in questions:
            if not isinstance(question, str) or not question.strip():
                raise InputError(f"`question` must be a non-empty str, got {question!r}")
            if question != question.encode(errors="replace").decode():
                raise InputError(f"the question {question!r} is not valid Unicode")
        model = self._get_model()
        limit = model.get_token_limit("query")
        token_count = max((model.count_tokens(q, "query") for q in questions), default=0)
        if token_count > limit:
            raise InputError(f"`question` has {token_count:,} tokens, but the limit is {limit}")
        if unknown := next((q for q in questions if model.is_mostly_unknown(q, "query")), None):
            message = "leveret: the question %r is mostly unknown tokens to the model %s"
            logging.getLogger("leveret").warning(message, unknown, model.name)
        return model.embed(questions, "query")

    def _acquire_write_lock(self) -> contextlib.AbstractContextManager[object]:
        return acquire_lock_file(self.path / "indexer.lock", self._timeout)

    def _open_collection(self) -> Collection | None:
        """Return the collection, or None until some process has recorded the store's model."""
        with self._load_lock(), contextlib.ExitStack() as stack:
            if self._collection is None and Collection.exists(self.path):
                collection = stack.enter_context(Collection(self.path, timeout=self._timeout))
                self._stored_model = collection.notes().get("model", {})
                if "probe" in self._stored_model:
                    self._require_same_model(self._model)
                    self._collection = collection
                    stack.pop_all()
                elif len(collection):
                    raise InputError(f"{self.path} is a collection of vectors, not a text store")
            return self._collection

    def _ensure_collection(self) -> Collection:
        with self._load_lock():
            if self._open_collection() is None:
                model = self._get_model()
                # Reopened below, so that no thread writes to it before its model is recorded.
                with Collection(self.path, model.metric, timeout=self._timeout) as collection:
                    self._save_model_info(model, collection)
            return self.collection

    def _save_model_info(self, model: EmbeddingModel, collection: Collection) -> None:
        model_info = {"name": model.name, "probe": model.compute_fingerprint()}
        collection.note({"model": model_info})
        self._stored_model = model_info

    def _get_model(self) -> EmbeddingModel:
        with self._load_lock():
            if self._model is None:
                model = EmbeddingModel(self.model, is_downloaded=bool(self._stored_model))
                if self._stored_model:
                    self._require_same_model(model)
                self._model = model
            return self._model

    def _require_same_model(self, model: EmbeddingModel | None) -> None:
        name, fingerprint = self._stored_model["name"], self._stored_model["probe"]
        is_name_compatible = can_be_same_model(name, self.model)
        if not is_name_compatible or (model and not model.match_fingerprint(fingerprint)):
            problem = "which has changed since" if name == self.model else f"not {self.model}"
            raise InputError(
                f"{self.path} was made with the model {name}, {problem}; "
                "vectors of two models cannot be compared, so index into a new store"
            )
