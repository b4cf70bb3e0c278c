"""The options and input helpers that several commands share."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

import leveret as lv

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
METRIC_HELP = "cosine, euclidean, dot, manhattan, chebyshev, minkowski:P, hamming or jaccard."
FILES_HELP = (
    "Vectors are read from .npy, .npz, .fvecs, .bvecs, .ivecs, .fbin, .u8bin, .i8bin, .hdf5, "
    ".parquet, .jsonl, .csv and .tsv files. A table has a column of lists, or a column for each "
    "coordinate. An ann-benchmarks file gives `train` as rows and `test` as queries."
)
threads_option = click.option("--threads", type=click.IntRange(1), help="Default: every core.")
device_option = click.option(
    "--device",
    default="cpu",
    show_default=True,
    callback=lambda _, __, names: names.split(","),
    help="Or cuda, or several such as cuda:0,cuda:1.",
)
k_option = click.option(
    "-k", type=click.IntRange(1), default=10, show_default=True, help="Neighbours per query."
)
metric_option = click.option("--metric", default="euclidean", show_default=True, help=METRIC_HELP)
force_option = click.option("--force", is_flag=True, help="Replace the file if it exists.")


def make_format_option(*choices: str) -> Callable[..., Any]:
    """Return a `--format` option whose default is the first of `choices`."""
    cls, first = click.Choice(choices), choices[0]
    return click.option("--format", "output_format", type=cls, default=first, show_default=True)


report_option = make_format_option("table", "json")
results_option = click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "excel", "json"]),
    callback=lambda _, __, name: name or ("table" if sys.stdout.isatty() else "csv"),
    help="Default: table on a terminal, otherwise csv. excel is CSV that keeps 007 as text.",
)


def add_column_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the arguments `id_column` and `vector_column`, which `read_rows` takes."""
    id_help = "The column of ids. Default: one named id."
    vector_help = "The column of lists. For one column per coordinate, repeat it or use 'x*'."
    option = partial(click.option, metavar="NAME")
    command = option("--vector-column", multiple=True, help=vector_help)(command)
    return option("--id-column", help=id_help)(command)


def parse_condition(where: str | None) -> Any:
    """Return the parsed JSON of `--where`, or None if it was not given."""
    try:
        return None if where is None else json.loads(where)
    except (ValueError, RecursionError) as error:
        raise lv.InputError(f"--where is not JSON: {error}") from error


def is_sharded(path: Path) -> bool:
    """Return True for a sharded index. A file or a collection does not import `cluster`."""
    if not path.is_dir() or lv.Collection.exists(path):
        return False
    from leveret import cluster

    return cluster.is_sharded(path)


def read_rows(
    path: Path, id_column: str | None, vector_column: Sequence[str], **options: Any
) -> "lv.Dataset":
    """Return `lv.read(path, ...)`, by default without metadata. Raises InputError if empty."""
    options.setdefault("metadata", False)
    rows = lv.read(path, id_column=id_column, vector_column=vector_column, **options)
    if not len(rows.vectors):
        raise lv.InputError(f"{path} has no rows")
    return rows


def read_queries(path: Path | None, id_column: str | None, vector_column: Sequence[str]) -> Any:
    """Return the vectors of an optional `--queries` file, or None."""
    return path and read_rows(path, id_column, vector_column, part="test").vectors


def require_writable(path: Path, force: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Raise InputError unless the command may write `path`. It may never be one of `inputs`."""
    if path.exists() and any(source and path.samefile(source) for source in inputs):
        raise lv.InputError(f"{path} is an input of this command; name another output file")
    if path.exists() and not path.is_file():
        raise lv.InputError(f"{path} is not a regular file")
    if path.exists() and not force:
        raise lv.InputError(f"{path} exists; pass --force to replace it")
    if not path.parent.is_dir():
        raise lv.InputError(f"there is no directory {path.parent}")
