"""Draw results to a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from leveret.analysis.comparison import BenchmarkResult
from leveret.analysis.diagnosis import Diagnosis
from leveret.cli.options import require_writable
from leveret.errors import InputError
from leveret.extras import import_optional
from leveret.serialization.replacement import replace_atomically

_SUFFIXES = (".png", ".svg", ".pdf")


def create_figure(path: Path, force: bool, inputs: Sequence[Path | None]) -> Any:
    """Return an empty figure. Call it before the computation, so that a bad `path` fails early."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"--plot must end in one of {', '.join(_SUFFIXES)}, got {path}")
    require_writable(path, force, inputs)
    module = import_optional("matplotlib.figure", "plotting")
    return module.Figure(figsize=(12, 3.8), layout="constrained")


def save_figure(figure: Any, path: Path) -> None:
    with replace_atomically(path.resolve()) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100)


def draw_diagnosis(figure: Any, diagnosis: Diagnosis) -> None:
    distances, norms, *recall = figure.subplots(1, 3 if diagnosis.query_recalls else 2)
    if diagnosis.query_recalls:
        _draw_recalls(recall[0], [diagnosis.query_recalls])
    style = {"bins": 60, "density": True, "alpha": 0.7}
    x_range = 0, diagnosis.pair_distances.max() or 1
    distances.hist(diagnosis.nearest_distances, range=x_range, label="to the nearest row", **style)
    distances.hist(diagnosis.pair_distances, range=x_range, label="to a random row", **style)
    distances.set(title=f"relative contrast {diagnosis.relative_contrast:.3g}", yticks=[])
    distances.set(xlabel=f"{diagnosis.metric.replace('dot', 'cosine')} distance")
    distances.legend(frameon=False)
    norms.hist(diagnosis.norms, range=(0, 1.05 * diagnosis.norms.max() or 1), color="C2", **style)
    norms.set(title=f"long / short rows {diagnosis.norm_ratio:.3g}", xlabel="length", yticks=[])


def draw_comparison(figure: Any, results: Sequence[BenchmarkResult]) -> None:
    speed, recall, memory = figure.subplots(1, 3, width_ratios=[3, 2, 2])
    methods = list(dict.fromkeys(result.method for result in results))
    for number, method in enumerate(methods):
        points, color = [result for result in results if result.method == method], f"C{number}"
        recalls, rates = [r.recall for r in points], [r.single for r in points]
        speed.plot(recalls, rates, "o-", markersize=4, color=color)
        memory.bar_label(memory.barh(method, points[0].bytes / 1e6, color=color), fmt=" {:,.1f}")
    _draw_recalls(recall, [{r.target: r.recall for r in results if r.method == m} for m in methods])
    speed.set(xlabel="recall", ylabel="queries per second, one call each", yscale="log")
    speed.yaxis.set_major_formatter("{x:,.0f}")
    speed.grid(alpha=0.3, which="both")
    memory.set(xlabel="MB", xmargin=0.25)
    memory.invert_yaxis()


def _draw_recalls(axes: Any, curves: Sequence[Mapping[float, float]]) -> None:
    """Plot each curve of achieved recall by target. A point below the diagonal falls short."""
    for number, curve in enumerate(curves):
        axes.plot(list(curve), list(curve.values()), "o-", markersize=4, color=f"C{number}")
    axes.axline((1, 1), slope=1, color="gray", linestyle="--", linewidth=1, label="target")
    axes.set(title="achieved recall", xlabel="target", ylabel="recall")
    axes.legend(frameon=False, loc="lower right")
