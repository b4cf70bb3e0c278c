"""`leveret diagnose`."""

import dataclasses
from pathlib import Path

import click

import leveret as lv
from leveret.cli import options, output


@click.command(epilog=options.FILES_HELP)
@click.argument("file", type=options.EXISTING_FILE)
@options.metric_option
@click.option("--queries", type=options.EXISTING_FILE, help="Also measure recall on these.")
@click.option(
    "--plot", type=options.NEW_FILE, help="Plot distances, norms and recall to this image."
)
@options.add_column_options
@options.report_option
@options.force_option
@options.threads_option
def diagnose(
    file: Path,
    metric: str,
    queries: Path | None,
    plot: Path | None,
    id_column: str | None,
    vector_column: tuple[str, ...],
    output_format: str,
    force: bool,
    threads: int | None,
) -> None:
    """Report what makes the vectors of FILE hard to search.

    The report names the method that suits them.

    \b
      leveret diagnose vectors.npy --metric cosine
      leveret diagnose items.parquet --queries questions.npy --plot distances.png
    """
    from leveret.cli import plots

    figure = plot and plots.create_figure(plot, force, [file, queries])
    rows = options.read_rows(file, id_column, vector_column)
    query_vectors = options.read_queries(queries, id_column, vector_column)
    diagnosis = lv.diagnose(rows.vectors, metric, queries=query_vectors, threads=threads)
    if plot:
        plots.draw_diagnosis(figure, diagnosis)
        plots.save_figure(figure, plot)
    if output_format == "json":
        names = (field.name for field in dataclasses.fields(diagnosis) if field.repr)
        click.echo(output.format_json({name: getattr(diagnosis, name) for name in names}, indent=2))
    else:
        click.echo(str(diagnosis))
