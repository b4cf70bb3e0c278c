"""`leveret compile`."""

import importlib
import os
import subprocess
import sys

import click

# Their imports cover every module that has a kernel.
ROOT_MODULES = "leveret.index.index", "leveret.minhash.index", "leveret.analysis.nn_descent"


@click.command("compile")
@click.option(
    "--portable",
    is_flag=True,
    help="Compile for every supported instruction set of this architecture, not for this "
    "processor. Use it for an image that will run on other machines.",
)
def compile(portable: bool) -> None:
    """Compile every kernel now, so that no later process has to.

    The result is kept beside the package, or in NUMBA_CACHE_DIR if that is set.

    \b
      leveret compile
      leveret compile --portable
    """
    if portable:
        _compile_portable_targets()
        return
    from leveret.kernels.cache import list_dependencies
    from leveret.kernels.jit import list_kernels
    from leveret.kernels.simd import get_instruction_set
    from leveret.kernels.threads import run_parallel

    roots = [importlib.import_module(name).__name__ for name in ROOT_MODULES]
    kernels = list_kernels(name for root in roots for name in list_dependencies(root))

    def compile_kernel(index: int, _: int) -> None:
        kernels[index].compile()
        if not kernels[index].is_cached:
            raise click.ClickException(
                "the compiled kernels cannot be stored; set NUMBA_CACHE_DIR to a writable "
                "directory with free space, here and where they will run"
            )

    run_parallel(compile_kernel, len(kernels), 1, 1, "Compiling")
    click.echo(f"{len(kernels)} kernels are ready for {get_instruction_set()}.", err=True)


def _compile_portable_targets() -> None:
    """Compile each target in its own process, since Numba fixes its target when it starts."""
    from leveret.kernels.processors import count_default_threads
    from leveret.kernels.simd.target import list_portable_targets
    from leveret.kernels.threads import run_parallel

    if not (targets := list_portable_targets()):
        raise click.ClickException("--portable supports x86-64 and ARM64 only")

    def compile_target(index: int, _: int) -> None:
        name, features = targets[index]
        environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
        if subprocess.run([sys.executable, "-m", "leveret", "compile"], env=environment).returncode:
            raise click.ClickException(f"compiling for {features} failed")

    run_parallel(compile_target, len(targets), 1, count_default_threads(), None)
