"""Commands that can be pasted into a shell."""

import os
import shlex
from collections.abc import Iterable

COMMANDS = ("quantize", "inspect", "diff", "run")


def command_line(words: Iterable[str]) -> str:
    if os.name == "nt":
        import subprocess

        return subprocess.list2cmdline(["quantize-model", *words])
    return " ".join(["quantize-model", *map(_quoted, words)])


def path_word(path: str) -> str:
    """So that it is taken neither for an option nor for a command."""
    return f"./{path}" if path.startswith("-") or path in COMMANDS else path


def _quoted(word: str) -> str:
    """Control characters are written as escapes, which bash and zsh read back."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        c if c.isprintable() and c not in "'\\!" else "".join(f"\\x{b:02x}" for b in os.fsencode(c)) for c in word
    )
    return f"$'{''.join(escaped)}'"
