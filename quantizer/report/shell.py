"""Commands that can be pasted into a shell."""

from collections.abc import Iterable

from quantizer.core.quoting import quoted

COMMANDS = ("quantize", "inspect", "diff", "run")


def command_line(words: Iterable[str]) -> str:
    return " ".join(["quantize-model", *map(quoted, words)])


def path_word(path: str) -> str:
    """Return the path in a form that is not taken for an option, a command, or the `=program` of zsh."""
    return f"./{path}" if path.startswith(("-", "=")) or path in COMMANDS else path
