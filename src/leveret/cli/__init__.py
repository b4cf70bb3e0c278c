"""The `leveret` command. Results go to standard output, and everything else to standard error.

`--help` imports every command's module, so those import NumPy and the library only when they run.
"""

import atexit
import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from leveret import __version__
from leveret.cli.output import escape_unprintable
from leveret.errors import LeveretError

# In the order of `--help`. The module has a click command of the same name.
COMMANDS = {
    "build": "leveret.cli.build",
    "add": "leveret.cli.add",
    "search": "leveret.cli.search",
    "info": "leveret.cli.info",
    "index": "leveret.cli.text",
    "ask": "leveret.cli.text",
    "dedup": "leveret.cli.dedup",
    "diagnose": "leveret.cli.diagnose",
    "bench": "leveret.cli.bench",
    "compile": "leveret.cli.compile",
    "demo": "leveret.cli.demo",
}


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (BrokenPipeError, click.exceptions.NoArgsIsHelpError):
        raise  # click ends quietly, as `| head` expects, or prints the help
    except click.UsageError as error:
        hint = f" See '{error.ctx.command_path} --help'." if error.ctx else ""
        message = " ".join(error.format_message().split()) + hint
        raise click.UsageError(escape_unprintable(message)) from error
    except (LeveretError, OSError, MemoryError) as error:
        raise click.ClickException(escape_unprintable(str(error) or "out of memory")) from error


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return getattr(importlib.import_module(COMMANDS[name]), name) if name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _translate_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _translate_errors():
            return super().invoke(ctx)


@click.group("leveret", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Nearest-neighbour search with a recall target instead of tuning parameters.

    \b
      leveret build vectors.npy -o vectors.lev --metric cosine
      leveret search vectors.lev queries.npy -k 10
      leveret add papers papers.parquet --metric cosine --id-column doi
      leveret index docs -o store && leveret ask store "a question"
      leveret build --help
    """
    # Numba creates many objects, which the cycle collector would otherwise scan repeatedly.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
