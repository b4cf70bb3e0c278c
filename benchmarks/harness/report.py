"""Command-line arguments, Markdown tables, and the files under benchmarks/results/."""

import argparse
import inspect
import os
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import llvmlite.binding

import leveret as lv
from benchmarks.harness.datasets import MAIN_DATASETS

RESULTS_DIRECTORY = Path(__file__).parents[1] / "results"
# LLVM feature -> label, for the features that select Leveret's SIMD code.
_INSTRUCTION_SETS = {"avx512bw": "AVX-512", "avx2": "AVX2", "neon": "NEON"}
_DOT_PRODUCT_EXTENSIONS = {"avx512vnni": "VNNI", "avxvnni": "VNNI", "dotprod": "DotProd"}

_printed_lines: list[str] = []


def make_parser(
    description: str, default_datasets: Iterable[str] = MAIN_DATASETS
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "datasets",
        nargs="*",
        default=list(default_datasets),
        help="dataset names, or paths of ann-benchmarks HDF5 files",
    )
    return parser


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="output directory for plots and JSON"
    )


def add_peers_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peers", nargs="+", help="compare with these only, each as NAME or NAME:DATASET"
    )


def print_line(line: str = "") -> None:
    """Print `line`, and include it in the file that `record_results` writes."""
    _printed_lines.append(line)
    print(line, flush=True)


def print_header(*columns: str) -> None:
    print_line()
    print_row(columns)
    print_row("---" for _ in columns)


def print_row(cells: Iterable[object]) -> None:
    print_line("| " + " | ".join(map(str, cells)) + " |")


@contextmanager
def record_results(name: str, description: str, packages: Iterable[str] = ()) -> Iterator[None]:
    """Write the tables printed in this block, or decorated function, to results/`name`.md.

    The header gives the command, the hardware and the versions of `packages`. If the block
    raises, the existing file is left unchanged.
    """
    _printed_lines.clear()
    yield
    header = {
        "Command": f"`{get_command()}`",
        "Processor": f"{get_processor_name()}, {os.cpu_count()} logical cores",
        "Instruction set": get_instruction_set()
        + " for Leveret, by NUMBA_CPU_FEATURES; the peers use the processor's own"
        * is_forced_to_avx2(),
        "Libraries": format_versions(packages),
    }
    text = format_results(name, header, description, _printed_lines)
    name += "-avx2" if is_forced_to_avx2() else ""
    (RESULTS_DIRECTORY / f"{name}.md").write_text(text, "utf-8")


def is_forced_to_avx2() -> bool:
    return "NUMBA_CPU_FEATURES" in os.environ and get_instruction_set() == "AVX2"


def format_results(name: str, header: dict[str, str], description: str, lines: list[str]) -> str:
    fields = "\n".join(f"- {key}: {value}" for key, value in header.items())
    tables = "\n".join(lines).strip()
    return f"# {name}\n\n{fields}\n\n{inspect.cleandoc(description)}\n\n{tables}\n"


def get_command() -> str:
    return shlex.join(["python", *sys.orig_argv[1:]])


def get_processor_name() -> str:
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return f"{match[1]} ({llvmlite.binding.get_host_cpu_name()})"
    return llvmlite.binding.get_host_cpu_name()


def get_instruction_set() -> str:
    """Return the SIMD instruction set that Numba compiles for, such as "AVX-512 with VNNI"."""
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    labels = [label for feature, label in _INSTRUCTION_SETS.items() if feature in enabled]
    extensions = [label for feature, label in _DOT_PRODUCT_EXTENSIONS.items() if feature in enabled]
    return " with ".join([labels[0] if labels else platform.machine(), *extensions[:1]])


def format_versions(packages: Iterable[str]) -> str:
    """List the versions of Python, Leveret, Numba, NumPy and the installed `packages`."""
    versions = [f"Python {platform.python_version()}", f"leveret {lv.__version__}"]
    for package in ("numba", "numpy", *packages):
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return ", ".join(versions)
