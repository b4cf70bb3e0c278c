"""`leveret bench`."""

import dataclasses
from pathlib import Path

import click

from leveret.cli import options, output

_COLUMNS = ("method", "target", "recall", "single/s", "batch/s", "MB", "build s")


@click.command(epilog=options.FILES_HELP)
@click.argument("file", type=options.EXISTING_FILE)
@options.metric_option
@click.option("--queries", type=options.EXISTING_FILE, help="Default: 500 rows, held out.")
@click.option("--method", "methods", multiple=True, help="Repeatable. Default: all that apply.")
@options.k_option
@click.option(
    "--rows",
    type=click.IntRange(1),
    default=100_000,
    show_default=True,
    help="Maximum rows to use.",
)
@click.option("--plot", type=options.NEW_FILE, help="Draw speed, recall and memory to this image.")
@options.add_column_options
@options.report_option
@options.force_option
@options.threads_option
def bench(
    file: Path,
    metric: str,
    queries: Path | None,
    methods: tuple[str, ...],
    k: int,
    rows: int,
    plot: Path | None,
    id_column: str | None,
    vector_column: tuple[str, ...],
    output_format: str,
    force: bool,
    threads: int | None,
) -> None:
    """Compare the methods on the vectors of FILE.

    Each is built, and searched at several recall targets on one thread, with single queries and
    with a batch. The method ivf-codes is IVF with --no-keep-vectors.

    \b
      leveret bench vectors.npy --metric cosine --plot methods.png
      leveret bench items.parquet --method graph --method hnsw
    """
    from leveret.analysis import comparison
    from leveret.cli import plots

    figure = plot and plots.create_figure(plot, force, [file, queries])
    vectors = options.read_rows(file, id_column, vector_column).vectors
    test_vectors = options.read_queries(queries, id_column, vector_column)
    sample, query_vectors = comparison.sample_rows_and_queries(vectors, test_vectors, metric, rows)
    row_counts = f"{len(sample):,} of {len(vectors):,} rows"
    output.print_status(f"{row_counts}, and {len(query_vectors):,} queries, by {metric}")
    results: list[comparison.BenchmarkResult] = []
    for result in comparison.compare_methods(sample, query_vectors, metric, methods, k, threads):
        if not results or results[-1].method != result.method:
            output.print_status(f"Built {result.method} in {result.build_seconds:.1f} s")
        results.append(result)
    if plot:
        plots.draw_comparison(figure, results)
        plots.save_figure(figure, plot)
    if output_format == "json":
        click.echo(output.format_json(list(map(dataclasses.asdict, results)), indent=2))
        return
    cells = [
        (
            r.method, f"{r.target:g}", f"{r.recall:.3f}", f"{r.single:,.0f}", f"{r.batch:,.0f}",
            f"{r.bytes / 1e6:,.1f}", f"{r.build_seconds:.1f}",
        )
        for r in results
    ]  # fmt: skip
    output.write_aligned([_COLUMNS, *cells], len(_COLUMNS))
