"""`quantize-model run`."""

from pathlib import Path
from typing import Any

import click

from quantize_model.help import GroupedCommand
from quantize_model.options import FILE, data_option, sample_options

_EXAMPLES = (("The outputs for a folder of pictures", "run model.tflite --data photos/ -o outputs.npz"),)


@click.command(
    "run", cls=GroupedCommand, examples=_EXAMPLES, short_help="Run a model on samples, and save its outputs."
)
@click.argument("model", type=FILE)
@data_option("--data", "Samples: {kinds}.", required=True)
@click.option("-o", "--output", required=True, metavar="OUT.npz", type=FILE, help="Where to write the outputs.")
@click.option(
    "--raw/--real",
    default=None,
    help="Write quantized outputs as integer codes, or as real values.  [default: codes if the samples are codes]",
)
@sample_options
def command(model: str, data: str, output: str, **options: Any) -> None:
    """Run MODEL on every sample. OUT.npz gets one array for each output, with the samples along its first axis."""
    from quantize_model.destinations import destinations
    from quantize_model.terminal import plain, progress_bar, warn
    from quantizer.api.run import run_to_file

    if output == "-":
        raise click.UsageError("for standard output, give -o /dev/stdout")
    destinations(output)
    with progress_bar() as progress:
        written = run_to_file(model, data, Path(output), progress=progress, **options)
    for warning in written.warnings:
        warn(warning)
    click.echo(f"Wrote {click.format_filename(output)}: {written.samples:,} sample{'s' * (written.samples != 1)}")
    for column in written.columns:
        click.echo(f"  {column.name}  {column.dtype}  {list(column.shape)}")
    for note in written.notes:
        click.echo(plain(note))
