import csv
import io
import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pypdf
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import leveret as lv
from leveret.cli.text import ask, index
from leveret.text import DEFAULT_MODEL, TextStore
from leveret.text.model import EmbeddingModel, load_model
from leveret.text.splitting import split_passages

HARE = "A young hare is called a leveret, and is born with fur."
BREAD = "Knead the dough, let it rise, and bake the loaf for forty minutes."
TIDES = "The pull of the moon raises the sea twice a day."
TAXES = "Income tax returns are due at the end of January."


@pytest.fixture(scope="module")
def default_model():
    import torch

    torch.set_num_threads(1)  # its threads spin, which is very slow beside another test process
    return load_model(DEFAULT_MODEL, False)


@pytest.fixture
def docs(default_model, tmp_path, monkeypatch):
    monkeypatch.setattr("leveret.text.model.load_model", lambda *_: default_model)
    monkeypatch.chdir(tmp_path)
    write_file("docs/hare.txt", HARE)
    write_file("docs/food/bread.md", f"\n\n{BREAD}\n")
    return Path("docs")


@pytest.fixture
def store(docs):
    with TextStore("store") as store:
        store.index(docs)
        yield store


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def make_pdf(*pages, password=None):
    """Return the bytes of a PDF. A page of None has only an image, like a scanned page."""
    writer, objects = pypdf.PdfWriter(), pypdf.generic

    def make_dictionary(**items):
        return objects.DictionaryObject({objects.NameObject(f"/{k}"): v for k, v in items.items()})

    font = make_dictionary(
        Subtype=objects.NameObject("/Type1"), BaseFont=objects.NameObject("/Helvetica")
    )
    for text in pages:
        page, stream = writer.add_blank_page(600, 800), objects.DecodedStreamObject()
        image = "BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"
        stream.set_data((f"BT /F 9 Tf 9 700 Td ({text}) Tj ET" if text else image).encode())
        page.update(make_dictionary(Resources=make_dictionary(Font=make_dictionary(F=font))))
        page.replace_contents(stream)
    if password:
        writer.encrypt(password, algorithm="RC4-128")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def get_stored_passages(store):
    return sorted((item["source"], item["text"]) for item in store.collection.get().metadata)


def make_paragraphs(count):
    rng, words = random.Random(0), f"{HARE} {BREAD} {TIDES}".replace(".", "").split()
    return [" ".join(rng.choices(words, k=20)) + "." for _ in range(count)]


def test_each_file_type_is_searched_and_reports_its_location(docs, default_model):
    write_file("docs/sea.PDF", make_pdf("Contents", TIDES))
    write_file("docs/faq.csv", f'topic,answer\nversion,1.10\nnone,\ntax,"{TAXES}"\n')
    with TextStore("store") as store:
        assert store.index(docs).ignored == ["docs/faq.csv"]
        assert store.index(docs, column="answer").indexed == 1
    with TextStore("store") as store:
        for question, location, text in [
            ("What do you call a baby hare?", "docs/hare.txt, line 1", HARE),
            ("How do I make bread?", "docs/food/bread.md, line 3", BREAD),
            ("What causes tides?", "docs/sea.PDF, page 2", TIDES),
            ("When must I file?", "docs/faq.csv, row 3", TAXES),
        ]:
            best, second = store.ask(question, 2)
            assert (best.place, best.text) == (location, text)
            similarity = default_model.encode(question) @ default_model.encode(text)
            assert second.score < best.score == pytest.approx(similarity, abs=1e-4)
        assert [p.text for p in store.ask("hare", where={"row": 1})] == ["1.10"]
        assert store.index(docs).unchanged == 4  # a table's column is remembered


@given(st.text("ab .\n#数\t", max_size=300), st.integers(1, 30))
def test_splitting_drops_only_whitespace(text, limit):
    passages = list(split_passages(text, len, limit))
    assert "".join("".join(p.split()) for _, p in passages) == "".join(text.split())
    for line, passage in passages:
        assert 0 < len(passage) <= limit
        assert passage.split("\n")[0] in text.split("\n")[line - 1]


@pytest.mark.parametrize(
    "text", [" ".join(make_paragraphs(40)), "数据库" * 400, "a1-" * 900], ids=len
)
def test_every_passage_fits_the_token_limit_with_its_prompt(docs, default_model, monkeypatch, text):
    monkeypatch.setattr(
        default_model, "prompts", {"document": "", "passage": "Some passage of text: "}
    )
    passages = [passage for _, passage in EmbeddingModel(DEFAULT_MODEL, True).split_text(text)]
    lengths = [
        len(default_model.tokenizer(default_model.prompts["passage"] + p).input_ids)
        for p in passages
    ]
    assert (
        default_model.max_seq_length // 2
        < np.mean(lengths)
        <= max(lengths)
        <= default_model.max_seq_length
    )
    assert "".join(passages).replace(" ", "") == text.replace(" ", "")


def test_prompts_are_used(docs, default_model, monkeypatch):
    monkeypatch.setattr(
        default_model, "prompts", {"query": "ask: ", "document": "", "passage": "read: "}
    )
    with TextStore("store") as store:
        store.index(docs)
        similarity = default_model.encode("ask: hare") @ default_model.encode(f"read: {HARE}")
        assert store.ask("hare")[0].score == pytest.approx(similarity, abs=1e-4)


def test_reindexing_embeds_only_changes_and_removes_deleted_files(store, docs):
    write_file("docs/long.txt", "\n\n".join(make_paragraphs(80)))
    assert store.index(docs).embedded >= 8
    write_file("docs/long.txt", "\n\n".join([TIDES, *make_paragraphs(80)]))
    os.rename("docs/hare.txt", "docs/leveret.txt")
    os.unlink("docs/food/bread.md")
    assert 1 <= store.index(docs).embedded <= 2
    with TextStore("fresh") as fresh:
        fresh.index(docs)
        results = [sorted(p[1:] for p in s.ask("moon", 99)) for s in (store, fresh)]
        assert results[0] == results[1]
    write_file("docs/long.txt", "")
    assert store.index(docs).removed >= 8
    assert get_stored_passages(store) == [("docs/leveret.txt", HARE)]


def test_reindexing_unchanged_files_loads_no_model(store, docs, monkeypatch):
    monkeypatch.setattr("leveret.text.model.load_model", None)
    os.utime("docs/hare.txt", (0, 0))
    with TextStore("store") as reopened:
        assert reopened.index(docs).unchanged == 2


@pytest.mark.parametrize("step", range(1, 9))
@pytest.mark.parametrize("is_reverted", [False, True])
def test_a_run_that_is_interrupted_at_any_write_resumes(
    store, docs, monkeypatch, step, is_reverted
):
    def commit(self):
        if (calls.append(0) or len(calls)) == step:
            raise KeyboardInterrupt
        self.query("COMMIT")

    before, calls = get_stored_passages(store), []
    write_file("docs/hare.txt", TIDES)
    os.unlink("docs/food/bread.md")
    write_file("docs/tax.txt", TAXES)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("leveret.text.indexing._BATCH_SIZE", 1)
        patch.setattr("leveret.collection.database.Connection.commit", commit)
        store.index(docs)
    stored = {text for _, text in get_stored_passages(store)}
    assert stored & {HARE, TIDES}
    if is_reverted:
        write_file("docs/hare.txt", HARE)
        write_file("docs/food/bread.md", f"\n\n{BREAD}\n")
        os.unlink("docs/tax.txt")
    after = before if is_reverted else [("docs/hare.txt", TIDES), ("docs/tax.txt", TAXES)]
    with TextStore("store") as reopened:
        assert reopened.index(docs).embedded == len({text for _, text in after} - stored)
        assert get_stored_passages(reopened) == after
        assert reopened.sources() == [source for source, _ in after]


@pytest.mark.parametrize(
    ("name", "valid", "invalid", "reason"),
    [
        ("a.txt", TIDES, "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", TIDES, "cafe".encode("utf-16-le"), "not UTF-8"),
        ("a.pdf", make_pdf(TIDES), make_pdf(TIDES, password="x"), "encrypted"),
        ("a.pdf", make_pdf(TIDES), make_pdf(None), "scanned"),
        ("a.pdf", make_pdf(TIDES), make_pdf(TIDES)[:200], "cannot be read as a PDF"),
        ("a.jsonl", json.dumps({"t": TIDES}), '{"u": "x"}', "no column 't'; its columns are 'u'"),
        ("a.jsonl", json.dumps({"t": TIDES}), '{"t": "x"}\n{"t": [1]}', "row 2 has a list"),
    ],
    ids=range(7),
)
def test_unreadable_file_is_reported_and_keeps_its_passages(
    store, docs, name, valid, invalid, reason
):
    write_file(docs / name, valid)
    store.index(docs, column="t")
    write_file(docs / name, invalid)
    write_file("docs/tax.txt", TAXES)
    for _ in range(2):
        assert reason in store.index(docs).unread[f"docs/{name}"]
    assert {(f"docs/{name}", TIDES), ("docs/tax.txt", TAXES)} < set(get_stored_passages(store))


def test_scanned_pages_are_logged(store, docs, caplog):
    write_file("docs/a.pdf", make_pdf(TIDES, None))
    assert store.index(docs).embedded == 1
    assert "no text on these pages: 2" in caplog.text


def test_a_wrong_path_removes_nothing(store, docs):
    before = get_stored_passages(store)
    write_file("other/tax.txt", TAXES)
    store.index("other")
    shutil.rmtree(docs)
    docs.mkdir()
    for path, message in [("dcos", "no file or directory"), (docs, "no documents"), ("", "empty")]:
        with pytest.raises(lv.InputError, match=message):
            store.index(path)
    write_file("docs/junk.txt", b"\xff")
    assert store.index(docs).removed == 0
    assert store.forget("other") == 1
    assert get_stored_passages(store) == before
    with pytest.raises(lv.InputError, match="no file or directory"):
        TextStore("new").index("dcos")
    assert not Path("new").exists()


def test_moved_documents_are_neither_reembedded_nor_duplicated(store, docs):
    os.rename(docs, "papers")
    assert store.index("papers").embedded == 0
    assert get_stored_passages(store) == [
        ("papers/food/bread.md", BREAD),
        ("papers/hare.txt", HARE),
    ]


def test_store_directory_hidden_files_and_links_are_skipped(docs):
    for name in ("docs/.git/a.txt", "docs/.a.md", "docs/store/a.txt", "secret/a.txt"):
        write_file(name, TAXES)
    for link, target in [("loop", "."), ("up", ".."), ("same.txt", "hare.txt"), ("x.md", "x.md")]:
        os.symlink(target, docs / link)
    os.mkfifo("docs/pipe.txt")
    with TextStore("docs/store") as store:
        report = store.index(docs)
        assert get_stored_passages(store) == [("food/bread.md", BREAD), ("hare.txt", HARE)]
    assert report.ignored == ["loop", "same.txt", "up"]
    assert sorted(report.unread) == ["pipe.txt", "x.md"]
    with pytest.raises(lv.InputError, match="must be outside the store"):
        TextStore(docs).index(docs)


def test_store_identifies_its_model_by_fingerprint(store, docs, default_model, monkeypatch):
    with pytest.raises(lv.InputError, match=f"made with the model {DEFAULT_MODEL}, not a/b"):
        TextStore("store", "a/b")
    with TextStore("store", "all-MiniLM-L6-v2") as same:
        assert same.ask("hare")[0].text == HARE
    Path("copy").mkdir()
    with TextStore("store", "copy") as moved:
        moved.index(docs)
    monkeypatch.setattr(default_model, "prompts", {"document": "Retrained: "})
    with (
        TextStore("store") as reopened,
        pytest.raises(lv.InputError, match="copy, which has changed"),
    ):
        reopened.ask("hare")


def test_custom_model_code_is_never_run(tmp_path):
    write_file(tmp_path / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass A: ...")
    module = {"idx": 0, "name": "0", "path": "", "type": "own.A"}
    write_file(tmp_path / "modules.json", json.dumps([module]))
    with pytest.raises(lv.InputError, match="requires custom code"):
        load_model(str(tmp_path), True)
    assert not (tmp_path / "ran").exists()


def test_invalid_calls_raise_descriptive_errors(store, docs, monkeypatch):
    for question, message in [
        (" ", "non-empty str"),
        ("\udc80", "Unicode"),
        ("a " * 300, "302 tokens"),
    ]:
        with pytest.raises(lv.InputError, match=message):
            store.ask(question)
    with pytest.raises(lv.InputError, match="no text store"):
        TextStore("docs").ask("hare")
    with pytest.raises(lv.InputError, match="no model directory"):
        TextStore("new", "./typo")
    with lv.Collection("vectors", "dot") as collection:
        collection.add([1, 2])
    with pytest.raises(lv.InputError, match="not a text store"):
        TextStore("vectors")
    with (
        store._acquire_write_lock(),
        TextStore("store", timeout=0.01) as other,
        pytest.raises(lv.BusyError),
    ):
        other.index(docs)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(lv.MissingExtraError, match=r"pip install sentence-transformers pypdf"):
        load_model(DEFAULT_MODEL, False)


def test_ask_uses_the_recall_target_of_the_collection(store, monkeypatch):
    def search(self, query, k, **options):
        recall_arguments.append(options["recall"])
        return original_search(self, query, k, **options)

    recall_arguments, original_search = [], lv.Collection.search
    monkeypatch.setattr(lv.Collection, "search", search)
    store.ask("hare")
    store.calibrate(f"hare {n}" for n in range(50))
    with TextStore("store") as reopened:
        assert reopened.ask("hare")[0].text == HARE
        assert reopened.collection.describe()["recall"] == 0.95
    assert recall_arguments == [None, None]


def test_commands_escape_formulas_and_control_characters(docs):
    def run_command(command, *arguments):
        return CliRunner().invoke(command, arguments, catch_exceptions=False)

    unsafe_text = '=SUM(A1) "moon" \x1b[2J\u202e'
    write_file("docs/-\x1b.txt", unsafe_text)
    write_file("docs/bad\x1b.txt", b"\xff")
    result = run_command(index, "docs", "-o", "store")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "Cannot read docs/bad\\x1b.txt: it is not UTF-8" in result.stderr
    assert "3 files indexed, 0 unchanged; 3 passages embedded" in result.stderr
    heading, text = run_command(ask, "store", "sum moon", "-k1").stdout.splitlines()
    assert float(heading.removesuffix("  docs/-\\x1b.txt, line 1")) > 0.3
    assert text == '    =SUM(A1) "moon" \\x1b[2J\\u202e'
    rows = csv.DictReader(io.StringIO(run_command(ask, "store", "sum moon", "--format=csv").stdout))
    assert next(rows)["text"] == f"'{unsafe_text}"
    where = '--where={"source": "docs/hare.txt"}'
    (results,) = json.loads(run_command(ask, "store", "sum moon", "--format=json", where).stdout)
    assert (results["text"], results["line"]) == (HARE, 1)
    assert (
        "store has 2 passages" in run_command(index, "docs/food", "-o", "store", "--forget").stderr
    )
