"""`quantize-model inspect`."""

import json
from pathlib import Path

import click

from quantizer.api.inspect import inspect
from quantizer.core.files import refuse_overwriting, write_text
from quantizer.report.inspection import render_inspection


@click.command("inspect", short_help="List a model's inputs, outputs and layers.")
@click.argument("model")
@click.option("--all", "every_layer", is_flag=True, help="List the layers without weights too.")
@click.option("--json", "json_path", metavar="FILE", help="Write the same as JSON; - is standard output.")
def command(model: str, every_layer: bool, json_path: str | None) -> None:
    """List MODEL's inputs, outputs, signatures and layers, with their sizes and what can be quantized."""
    found = inspect(model)
    if json_path == "-":
        click.echo(json.dumps(found, indent=2))
        return
    if json_path:
        refuse_overwriting(Path(json_path), model)
        write_text(json_path, json.dumps(found, indent=2) + "\n")
    click.echo(render_inspection(model, found, every_layer))
