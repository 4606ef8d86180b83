"""What to do with the best model so far, when Ctrl-C ends a search."""

import click

from quantize_model.process import resume
from quantize_model.terminal import agrees, can_ask, plain, warn
from quantizer.api.result import Result
from quantizer.report import summary
from quantizer.report.headline import check_line


def is_wanted(best: Result, output: str) -> bool:
    """Only a person can say so. A script that is interrupted must not find a file that looks like a finished job's."""
    size = summary.size_line(best.bytes_before, best.bytes_after)
    lines = ["", f"Interrupted. The best model so far meets the budget: {size}"]
    if best.outputs:
        lines += summary.measurement_lines(best.outputs, best.samples, best.is_held_out)
    elif best.check:
        lines.append(check_line(best.check))
    if best.latency.measured:
        lines.append(summary.latency_line(best.latency))
    click.echo(plain("\n".join(lines)), err=True)
    for warning in best.warnings:
        warn(warning)
    if not can_ask():
        click.echo("It was not written, since there is no terminal to ask on.", err=True)
        return False
    if not agrees(f"Write it to {output}?"):
        return False
    resume()
    return True
