"""Shell completion, on click's. It runs at every Tab, so no command's module may import the library until it runs."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import (
    BashComplete,
    CompletionItem,
    FishComplete,
    ShellComplete,
    ZshComplete,
    add_completion_class,
    get_completion_class,
    shell_complete,
)


@add_completion_class
class _Bash(BashComplete):
    # Bash escapes spaces only in what it is told are file names.
    source_template = BashComplete.source_template.replace("complete -o nosort", "complete -o nosort -o filenames")

    def get_completion_args(self) -> tuple[list[str], str]:
        """Bash makes three words of `--scheme=int8`."""
        words, incomplete = super().get_completion_args()
        return [word for word in words if word != "="], incomplete


class _KeepsOption(ShellComplete):
    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        """Zsh and fish replace the whole of `--scheme=in`."""
        option = incomplete[: incomplete.find("=") + 1] if incomplete.startswith("-") else ""
        items = super().get_completions(args, incomplete)
        return [CompletionItem(option + x.value, help=x.help) if x.type == "plain" else x for x in items]


@add_completion_class
class _Zsh(_KeepsOption, ZshComplete):
    source_template = ZshComplete.source_template.replace(
        "\n", "\n(( $+functions[compdef] )) || { autoload -U compinit && compinit }\n", 1
    ).replace("_path_files -f", "compset -P '*='; _path_files -f")


@add_completion_class
class _Fish(_KeepsOption, FishComplete):
    # Fish's own file completion knows what to do after an equals sign.
    source_template = FishComplete.source_template.replace(
        "__fish_complete_path $metadata[2]", 'complete --do-complete "__any_command "(commandline -ct)'
    )


def script(command: click.Command, shell: str, variable: str) -> str:
    kind = get_completion_class(shell)
    assert kind
    return kind(command, {}, "quantize-model", variable).source()


def complete(command: click.Command, variable: str) -> bool:
    """Answer the request that a shell left in the environment variable, and return whether it was understood."""
    return shell_complete(command, {}, "quantize-model", variable, os.environ[variable]) == 0


def with_files(commands: Sequence[CompletionItem], incomplete: str) -> list[CompletionItem]:
    """For the first word. Bash offers its own file names only where nothing else matches, so they are listed here."""
    if not commands:
        return [CompletionItem(incomplete, type="file")]
    paths = []
    with suppress(OSError):
        paths = [path for path in sorted(Path().iterdir()) if path.name.startswith(incomplete)]
    names = [path.name for path in paths if path.name.isprintable() and not path.name.startswith(".")]
    return [*commands, *map(CompletionItem, names)]
