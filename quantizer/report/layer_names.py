"""Long names of layers in few characters, as patterns that `--skip` takes."""

import fnmatch
import glob
import re
from collections import Counter
from collections.abc import Iterable

from quantizer.report.words import shortened
from tflite_schema.graph import printable

#: Whole scopes are left out first, and then single words. A star is a piece of its own.
_PIECES = re.compile(r"[^/;*]+[/;]*|[/;]+|\*"), re.compile(r"[^/.;_*]+[/.;_]*|[/.;_]+|\*")
_MOST_PIECES = 128
_MOST_CHECKED = 100  # names, since each takes several searches of all the others


class LayerNames:
    """Leaves out what a name shares with most others, for as long as the rest matches no other layer."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = [printable(name) for name in names]
        self._counts = Counter(x for name in self._names for x in {y for kind in _PIECES for y in kind.findall(name)})
        self._known: dict[tuple[str, int], str] = {}

    def __call__(self, name: str, width: int) -> str:
        name = printable(name)
        if len(name) > width and (name, width) not in self._known:
            self._known[name, width] = self._pattern(name, width, is_checked=len(self._known) < _MOST_CHECKED)
        return self._known.get((name, width), name)

    def _pattern(self, name: str, width: int, is_checked: bool) -> str:
        pattern = name
        for kind in _PIECES:
            pieces = kind.findall(pattern)
            # Of pieces that are as common, the longest goes first.
            order = sorted(range(len(pieces)), key=lambda at: (-self._counts[pieces[at]], -len(pieces[at]), at))
            for at in order if len(pieces) <= _MOST_PIECES else ():
                if len(pattern) <= width:
                    break
                tried = re.sub(r"\*+", "*", "".join([*pieces[:at], "*", *pieces[at + 1 :]]))
                if not is_checked or len(self._matching(tried)) == 1:
                    pieces[at], pattern = "*", tried
        # To a glob, a bracket begins a set of characters.
        return shortened(pattern.replace("[", "?"), width)

    def _matching(self, pattern: str) -> list[str]:
        """Return the names that a pattern matches, in which only stars are special."""
        matches = re.compile(fnmatch.translate("*".join(map(glob.escape, pattern.split("*"))))).match
        return list(filter(matches, self._names))
