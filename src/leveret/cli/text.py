"""`leveret index` and `leveret ask`. Slow imports are deferred until a command runs."""

import shutil
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from leveret.cli import options, output
from leveret.cli.output import escape_unprintable, print_status

if TYPE_CHECKING:
    from leveret.text import Passage, Report

_MAX_LISTED_FILES = 3  # keeps the list of ignored files to one line
_MAX_WIDTH = 100  # characters; longer lines are hard to read
_model_option = click.option(
    "--model",
    metavar="NAME",
    help="A sentence-transformers name or directory. Default: the store's, or all-MiniLM-L6-v2.",
)


@click.command()
@click.argument("docs", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    "directory",
    required=True,
    type=click.Path(file_okay=False),
    help="The store's directory, new or existing.",
)
@_model_option
@click.option("--column", metavar="NAME", help="Read tables too, whose text is in this column.")
@click.option("--forget", is_flag=True, help="Remove the passages of DOCS instead of indexing.")
def index(
    docs: tuple[str, ...], directory: str, model: str | None, column: str | None, forget: bool
) -> None:
    """Index DOCS for `leveret ask`: directories, or .txt, .md, PDF and table files.

    A second run embeds only what changed, and removes deleted files. If a file cannot be read it
    is reported, the others are indexed, and the exit status is 1.

    \b
      leveret index docs -o store
      leveret index reviews.csv -o store --column text
    """
    from leveret.text import TextStore

    failure_count = 0
    with TextStore(directory, model) as store:
        for path in docs:
            if forget:
                print_status(f"{path}: removed {_format_count(store.forget(path), 'passage')}")
            else:
                _print_report(path, report := store.index(path, column=column))
                failure_count += len(report.unread)
        if store.path.exists():
            print_status(f"{directory} has {_format_count(len(store), 'passage')}")
    if failure_count:
        raise click.ClickException(f"{_format_count(failure_count, 'file')} could not be read")


@click.command()
@click.argument("store", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("question")
@click.option("-k", type=click.IntRange(1), default=5, show_default=True, help="Passages to show.")
@click.option("--where", metavar="JSON", help="""Such as '{"source": "docs/manual.pdf"}'.""")
# One question gives no audit a chance, and a scan takes less time than loading the model.
@click.option("--recall", type=float, default=1.0, help="Default: exact search.")
@_model_option
@options.make_format_option("text", "csv", "json")
def ask(
    store: Path,
    question: str,
    k: int,
    where: str | None,
    recall: float,
    model: str | None,
    output_format: str,
) -> None:
    """Show the passages of STORE that best answer QUESTION, each with its score and source.

    \b
      leveret ask store "What is a young hare called?"
      leveret ask store "refund policy" -k 3 --format json
    """
    from leveret.text import Passage, TextStore

    condition = options.parse_condition(where)
    with TextStore(store, model) as text_store:
        passages = text_store.ask(question, k, where=condition, recall=recall)
    passages = [passage._replace(score=round(passage.score, 6)) for passage in passages]
    if output_format == "json":
        output.write_objects(passage._asdict() for passage in passages)
    elif output_format == "csv":
        output.write_rows(passages, Passage._fields)
    elif passages:
        print(output.escape_unencodable("\n\n".join(map(_format_passage, passages))))
    else:
        print_status("No passages")


def _format_passage(passage: "Passage") -> str:
    """Return a heading and the text, indented so that it cannot be mistaken for a heading."""
    width = max(min(shutil.get_terminal_size().columns, _MAX_WIDTH) - 4, 20)
    text = escape_unprintable(" ".join(passage.text.split()))
    lines = textwrap.wrap(text, width, break_on_hyphens=False)
    return "\n    ".join([f"{passage.score:.3f}  {escape_unprintable(passage.place)}", *lines])


def _print_report(path: str, report: "Report") -> None:
    for source, reason in report.unread.items():
        print_status(f"Cannot read {source}: {reason}")
    if ignored := report.ignored:
        names = ", ".join(ignored[:_MAX_LISTED_FILES])
        if len(ignored) > _MAX_LISTED_FILES:
            names += f" and {len(ignored) - _MAX_LISTED_FILES:,} more"
        print_status(f"Ignored {names}: links, other file types, or tables without --column")
    print_status(
        f"{path}: {_format_count(report.indexed, 'file')} indexed, {report.unchanged:,} unchanged; "
        f"{_format_count(report.embedded, 'passage')} embedded, {report.removed:,} removed"
    )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
