"""Compile, or load from the cache, every kernel that an index with given settings may ever call."""

from leveret.index.config import Settings
from leveret.kernels.cache import list_dependencies
from leveret.kernels.jit import list_kernels
from leveret.methods.settings import HNSW, IVF, LSH, Flat, Forest, Graph, KDTree, Method, Voronoi
from leveret.metrics import DENSE, NORMS

_PACKAGES: dict[type[Method], set[str]] = {
    Flat: {"ivf"},
    IVF: {"ivf"},
    Graph: {"graph", "lean_graph"},
    HNSW: {"hnsw"},
    Forest: {"voting"},
    LSH: {"voting"},
    KDTree: {"spatial"},
    Voronoi: {"spatial"},
}


def _list_used_packages(settings: Settings) -> set[str]:
    """Return the packages of `methods` that the index may use, at any size."""
    if (method := settings.method) == Flat() and settings.keep_vectors and not settings.memory:
        return set()
    if method is not None:
        return _PACKAGES[type(method)]
    packages = _PACKAGES[Graph] | _PACKAGES[IVF] if settings.metric.kind in DENSE else {"hnsw"}
    return packages | _PACKAGES[KDTree] if settings.metric.kind in NORMS else packages


def compile_index_kernels(settings: Settings) -> None:
    unused = set().union(*_PACKAGES.values()) - _list_used_packages(settings)
    prefixes = tuple(f"leveret.methods.{package}." for package in unused)
    modules = list_dependencies("leveret.index.snapshot")
    for kernel in list_kernels(name for name in modules if not name.startswith(prefixes)):
        kernel.compile()
