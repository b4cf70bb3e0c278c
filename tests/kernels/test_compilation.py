"""The cache of compiled kernels, in new processes on a copy of the package."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import leveret
from leveret.cli.compile import ROOT_MODULES
from leveret.kernels.cache import list_dependencies
from leveret.kernels.simd.target import find_portable_target
from leveret.store.int8_codes import encode_rows

# A kernel that compiles quickly, and takes a constant from a module with no kernels.
KERNEL = """
from leveret.kernels.jit import kernel
from leveret.constant import VALUE

@kernel
def get_value(offset: int) -> int:
    return VALUE + offset
"""
CALL = "from leveret.probe import get_value; print(get_value(0))"


@pytest.fixture
def package(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__", "*.npz")
    package = shutil.copytree(Path(leveret.__file__).parent, tmp_path / "leveret", ignore=ignored)
    (package / "probe.py").write_text(KERNEL)
    (package / "constant.py").write_text("VALUE = 1\n")
    return package


def run_python(package, code=CALL, expected="1", **environment):
    """Return the standard error of a process that must print `expected`."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    result = subprocess.run(
        [sys.executable, "-B", "-c", code],
        cwd=package.parent,
        env=inherited | environment,
        capture_output=True,
        text=True,
    )
    assert result.stdout == f"{expected}\n", result.stderr
    return result.stderr


def test_a_kernel_is_recompiled_only_after_a_dependency_changes(package):
    assert run_python(package).count("compiling") == 1
    (package / "store/ids.py").write_text("# The kernel does not import this module.\n")
    assert run_python(package) == ""
    (package / "constant.py").write_text("VALUE = 2\n")
    assert "compiling" in run_python(package, expected="2")


def test_a_corrupt_or_mismatched_cache_entry_is_recompiled(package):
    run_python(package)
    (old_entry,) = package.rglob("*.nbc")
    (package / "constant.py").write_text("VALUE = 2\n")
    run_python(package, expected="2")
    (entry,) = set(package.rglob("*.nbc")) - {old_entry}
    data = entry.read_bytes()
    for corrupt in (b"", data[:-1] + bytes([data[-1] ^ 1]), old_entry.read_bytes()):
        entry.write_bytes(corrupt)
        assert "compiling" in run_python(package, expected="2")
    assert run_python(package, expected="2") == ""


def test_an_upgrade_under_a_running_process_does_not_poison_the_cache(package):
    upgrade = "open('leveret/constant.py', 'w').write('VALUE = 2')"
    run_python(package, f"import leveret.probe; {upgrade}; {CALL}")
    run_python(package, expected="2")


def test_kernels_run_with_no_writable_cache_and_with_the_jit_disabled(package):
    for directory in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (directory / "__pycache__").touch()  # a file of that name blocks even root
    blocked = str(package / "__pycache__")
    code = "import leveret; index = leveret.Index('dot'); index.add([[1, 2]]); print(len(index))"
    errors = run_python(package, code, HOME=blocked, XDG_CACHE_HOME=blocked, NUMBA_DISABLE_JIT="1")
    assert "NUMBA_CACHE_DIR" in errors


def test_a_fingerprint_covers_every_module_that_a_kernels_module_imports():
    root = Path(leveret.__file__).parent
    for path in root.rglob("*.py"):
        if "\n@kernel\n" not in path.read_text("utf-8"):
            continue
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        importlib.import_module(name)
        dependencies = list_dependencies(name)
        for dependency in set(dependencies) - {"leveret"}:  # whose names are imported lazily
            module = sys.modules[dependency]
            assert "\nimport leveret" not in Path(module.__file__).read_text("utf-8")
            origins = {getattr(value, "__module__", None) or "" for value in vars(module).values()}
            assert {o for o in origins if o.startswith("leveret")} <= set(dependencies), dependency
    dependencies = list_dependencies("leveret.store.int8_codes")
    assert {"leveret.metrics", "leveret.kernels.memory"} <= set(dependencies)


@pytest.mark.skipif(find_portable_target() is None, reason="no portable target suits this host")
def test_only_a_portable_entry_of_the_same_lowering_is_loaded(package):
    name, features = find_portable_target()
    run_python(package, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    assert run_python(package) == ""
    assert "compiling" in run_python(package, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES="")


def test_the_compile_command_reaches_every_kernel():
    root = Path(leveret.__file__).parent
    paths = (path for path in root.rglob("*.py") if "\n@kernel\n" in path.read_text("utf-8"))
    expected = {".".join(path.relative_to(root.parent).with_suffix("").parts) for path in paths}
    roots = [importlib.import_module(name).__name__ for name in ROOT_MODULES]
    assert expected <= {name for module in roots for name in list_dependencies(module)}


def test_the_compile_command_reports_a_cache_that_it_cannot_write(package):
    for directory in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (directory / "__pycache__").touch()
    blocked = str(package / "__pycache__")
    code = "import leveret.cli; print(1); leveret.cli.main(['compile'])"
    assert "cannot be stored" in run_python(package, code, HOME=blocked, XDG_CACHE_HOME=blocked)


def test_a_kernel_rejects_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="expected Transform"):
        encode_rows(np.zeros(3), None, None, 0, 0, 0, None)
