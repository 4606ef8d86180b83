"""Quoting, so that a name from a model or a user stays one word of text when a suggestion is pasted into a shell."""

import os
import re
import shlex
from collections.abc import Iterable


def quoted(word: str) -> str:
    """Return the word as a shell must be given it. Control characters become escapes, which bash and zsh read back."""
    if os.name == "nt":
        return word if re.fullmatch(r"[\w.:=/\\-]+", word) else '"{}"'.format(word.replace('"', '""'))
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        c if c.isprintable() and c not in "'\\!" else "".join(f"\\x{b:02x}" for b in os.fsencode(c)) for c in word
    )
    return f"$'{''.join(escaped)}'"


def state_options(pairs: Iterable[tuple[str, str]]) -> str:
    """Return the options that feed each pair's output back into its input."""
    return " ".join(f"--state {quoted(f'{given}={made}')}" for given, made in pairs)
