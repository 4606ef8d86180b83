"""Finds the command, and turns errors into messages and exit statuses."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import quantizer
from quantize_model.help import EXAMPLES, write_examples
from quantize_model.process import BAD_INPUT, BROKEN_PIPE, INTERRUPTED, MISSED, Missed
from quantizer.core.errors import QuantizerError
from quantizer.report.shell import COMMANDS
from quantizer.version import __version__

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

_COMPLETING = "_QUANTIZE_MODEL_COMPLETE"  # set by the shell, at a Tab
_OWN_OPTIONS = ("--help", "-h", "--version", "--completion")


class Commands(click.Group):
    """Imports only the command that runs, and assumes `quantize` if none is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"quantize_model.{cmd_name}").command if cmd_name in COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0].partition("=")[0] not in _OWN_OPTIONS and args[0] not in COMMANDS:
            if args[0].isalpha() and len(args[0]) < 20 and not Path(args[0]).exists() and not ctx.resilient_parsing:
                raise click.UsageError(f"{args[0]!r} is neither a file nor a command ({', '.join(COMMANDS)})", ctx)
            args = ["quantize", *args]
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_examples(formatter, EXAMPLES)
        self.format_commands(ctx, formatter)
        click.Command.format_options(self, ctx, formatter)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        from quantize_model.completion import with_files

        own = super().shell_complete(ctx, incomplete)
        if not incomplete.startswith("-"):
            return with_files(own, incomplete)
        default = self.get_command(ctx, "quantize")
        assert default
        return own + default.shell_complete(click.Context(default, help_option_names=[]), incomplete)

    def make_context(self, *arguments: Any, **settings: Any) -> click.Context:
        with _reporting_errors():
            return super().make_context(*arguments, **settings)

    def invoke(self, ctx: click.Context) -> Any:
        with _reporting_errors():
            return super().invoke(ctx)


@contextmanager
def _reporting_errors() -> Iterator[None]:
    """Give each foreseen error its message and status before click can exit 1, which here means a missed budget."""
    try:
        yield
        return
    except QuantizerError as error:
        status, message = MISSED if isinstance(error, quantizer.BudgetError) else BAD_INPUT, str(error)
    except MemoryError:
        status, message = BAD_INPUT, "there is not enough memory for this model"
    except KeyboardInterrupt:
        status, message = INTERRUPTED, "interrupted"
    except BrokenPipeError:
        sys.exit(BROKEN_PIPE)
    except OSError as error:  # such as standard output on a full disk
        status, message = BAD_INPUT, str(error)
    except EOFError as error:  # click would take it for Ctrl-D, and drop the traceback
        raise RuntimeError("a file ended early") from error
    from quantize_model.terminal import plain  # it brings NumPy, which --version does without

    with suppress(OSError):  # standard error may be closed
        click.echo(f"error: {plain(message)}", err=True)
    raise Missed() if status == MISSED else SystemExit(status)


def _print_completion(ctx: click.Context, param: click.Parameter, shell: str | None) -> None:
    if shell and not ctx.resilient_parsing:
        from quantize_model.completion import script

        click.echo(script(ctx.command, shell, _COMPLETING))
        ctx.exit()


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="`quantize-model inspect MODEL` says what to run for your model, and `quantize-model COMMAND --help` lists "
    "a command's options.",
)
@click.option(
    "--completion",
    type=click.Choice(["bash", "zsh", "fish"]),
    is_eager=True,
    expose_value=False,
    callback=_print_completion,
    help='\b\nPrint the script for Tab completion. To use it:\neval "$(quantize-model --completion bash)"',
)
@click.version_option(__version__, prog_name="quantize-model")
def cli() -> None:
    """Make a .tflite or ONNX model small, and prove what that cost.

    `quantize-model MODEL` is short for `quantize-model quantize MODEL`.
    """


def main() -> None:
    # A large graph is a million long-lived objects, which the collector would otherwise walk again and again.
    gc.set_threshold(200_000, 50, 100)
    if isinstance(sys.stdout, io.TextIOWrapper):  # None if it is closed
        sys.stdout.reconfigure(errors="backslashreplace")
    if os.environ.get(_COMPLETING):
        from quantize_model.completion import complete

        sys.exit(0 if complete(cli, _COMPLETING) else BAD_INPUT)
    try:
        cli(prog_name="quantize-model")
    finally:
        gc.freeze()
