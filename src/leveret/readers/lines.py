"""Read UTF-8 text with one item per line."""

from collections.abc import Iterable, Iterator
from itertools import compress, tee
from pathlib import Path

from leveret.errors import FormatError


def read_lines(path: Path, keep_bom: bool = False) -> Iterator[str]:
    """Yield each line with its original ending, so that it can be written back unchanged."""
    try:
        with open(path, encoding="utf-8" if keep_bom else "utf-8-sig", newline="") as file:
            yield from file
    except UnicodeDecodeError as error:
        raise FormatError(f"{path} is not UTF-8 text: {error.reason}") from error


def enumerate_nonblank(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield (line number, line) for each non-blank line, numbered from 1."""
    numbered, tested = tee(lines)
    return compress(enumerate(numbered, 1), map(str.lstrip, tested))  # with no Python code per line
