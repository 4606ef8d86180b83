"""`quantize-model inspect`."""

import json

import click

from quantize_model.options import FILE, file_option


@click.command("inspect", short_help="List a model's inputs, outputs and layers, and say what to run.")
@click.argument("model", type=FILE)
@click.option("--all", "every_layer", is_flag=True, help="List the layers without weights too.")
@file_option("--json", "json_path", help="Write the same as JSON; - is standard output.")
def command(model: str, every_layer: bool, json_path: str | None) -> None:
    """List MODEL's inputs, outputs, signatures and layers, with their sizes and what can be quantized.

    It ends with the commands that suit the model, and the size that each should give.
    """
    from quantize_model.destinations import destinations
    from quantizer.api.inspect import inspect
    from quantizer.report.inspection import render_inspection

    outputs = destinations(json_path)
    found = inspect(model)
    if json_path:
        outputs.write({json_path: json.dumps(found, indent=2) + "\n"})
    if json_path != "-":
        click.echo(render_inspection(model, found, every_layer))
