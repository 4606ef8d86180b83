"""Class numbers, from arrays and from a list of class names."""

import difflib
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import EntryPoint
from quantizer.data.feeds import LABELS, MAX_SAMPLE_ELEMENTS, Shape
from quantizer.data.options import Labels
from quantizer.numerics import Array

MAX_LABEL_FILE_BYTES = 16 << 20
_NUMBERED = re.compile(r"(\d{1,9})[\s:,;.)=]+(\S.*)")  # "3 cat", as Teachable Machine and Coral write them
_SYNSET = re.compile(r"(n\d{8})\s+(.*)")  # ImageNet's "n01440764 tench, Tinca tinca"


class ClassNames:
    """A label file's lines. Case, quotes, and `_` or `-` for a space do not tell two names apart."""

    def __init__(self, lines: Sequence[str], source: str, is_given: bool) -> None:
        self.source = source  # what messages call the file
        self.is_given = is_given  # by the user, and not found in the model
        self.count = len(lines)
        self._whole: dict[str, set[int]] = {}
        self._synonyms: dict[str, set[int]] = {}
        for line, (number, name) in zip(lines, _numbered(lines), strict=True):
            for text in (line, name):
                self._whole.setdefault(_plain(text), set()).add(number)
            for text in _synonyms(name):
                self._synonyms.setdefault(_plain(text), set()).add(number)

    def number(self, name: str) -> int | None:
        """None unless exactly one class is called so."""
        numbers = self._numbers(name)
        return min(numbers) if len(numbers) == 1 else None

    def mismatch(self, name: str) -> str:
        """Why `number` gives None."""
        if numbers := self._numbers(name):
            return f"{name!r} stands for classes {' and '.join(map(str, sorted(numbers)[:2]))} alike in {self.source}"
        close = difflib.get_close_matches(_plain(name), self._whole, 1)
        return f"{name!r} is not in {self.source}" + "".join(f" (did you mean {text!r}?)" for text in close)

    def _numbers(self, name: str) -> set[int]:
        return self._whole.get(_plain(name)) or self._synonyms.get(_plain(name), set())


def _plain(name: str) -> str:
    return " ".join(re.sub(r"[_\-\"']", " ", unicodedata.normalize("NFKC", name).casefold()).split()).rstrip(",; ")


def _numbered(lines: Sequence[str]) -> list[tuple[int, str]]:
    """Each line's class and name. Numbers at the start of the lines count if they are all those from 0, or from 1."""
    found = [(int(match[1]), match[2]) for line in lines if (match := _NUMBERED.fullmatch(line))]
    for first in (0, 1):
        if sorted(number - first for number, _ in found) == list(range(len(lines))):
            return [(number - first, name) for number, name in found]
    return list(enumerate(lines))


def _synonyms(name: str) -> Iterator[str]:
    if match := _SYNSET.fullmatch(name):
        yield from match.groups()
        name = match[2]
    yield from name.split(",")


def class_names(given: Labels | None, own: Sequence[str], entry: EntryPoint) -> ClassNames | None:
    """From `--labels`, or else from the model's `own` label file."""
    if given is None:
        lines, source = own, "the model's label file"
    elif isinstance(given, str | os.PathLike):
        lines, source = _read_lines(Path(given)), str(given)
    else:
        lines, source = [str(name) for name in given], "labels"
    lines = "\n".join(line.strip() for line in lines).rstrip().splitlines()
    names = [line for line in lines if line and not line.startswith("# ")]
    counts = _class_counts(entry)
    # A blank line may only be spacing, or hold the place of an unused class. The model's outputs tell which.
    if len(lines) in counts and len(names) not in counts:
        names = lines
    if given is not None and not names:
        raise DataError(f"{source} holds no class names")
    if given is not None and counts and len(names) not in counts:
        advice = "; add a line for the background class, which usually comes first" if len(names) + 1 in counts else ""
        raise DataError(
            f"{source} has {len(names)} line(s), from {names[0][:40]!r} to {names[-1][:40]!r}, but the model scores "
            f"{max(counts)} classes. It must have one name a line and nothing else{advice}"
        )
    return ClassNames(names, source, given is not None) if names else None


def _read_lines(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LABEL_FILE_BYTES + 1)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8, with one class name a line") from error
    if len(text) > MAX_LABEL_FILE_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_LABEL_FILE_BYTES >> 20} MiB for a label file")
    return text.splitlines()


def _class_counts(entry: EntryPoint) -> set[int]:
    """The numbers of classes that the outputs could score. Empty unless each is a row of scores of a known length."""
    counts = set()
    for port in entry.outputs:
        size = math.prod(port.shape)
        if size not in port.shape or any(port.dynamic[1:]) or (port.dtype.kind != "f" and not port.quantization):
            return set()
        counts |= {size, max(size, 2)}  # one score tells two classes apart
    return counts


def check_storage(shape: Shape, dtype: np.dtype[Any], where: str) -> None:
    """What can be told of one sample's label without reading it."""
    if dtype.kind not in "biufSUO" or not 0 < math.prod(shape) * max(dtype.itemsize // 8, 1) <= MAX_SAMPLE_ELEMENTS:
        raise DataError(f"{where}: {LABELS!r} must hold class numbers, not {dtype.name} of shape {shape}")


def class_of(value: Array, names: ClassNames | None, where: str) -> int:
    """From a class number, a one-hot row or a class name."""
    check_storage(value.shape, value.dtype, where)
    found = value.item() if value.size == 1 else None
    if isinstance(found, str | bytes):
        name = found if isinstance(found, str) else found.decode(errors="replace")
        if names is None:
            raise DataError(
                f"{where}: labels must hold class numbers, or with --labels their names, but it is {name!r}"
            )
        if (number := names.number(name)) is None:
            raise DataError(f"{where}: {names.mismatch(name)}")
        return number
    if isinstance(found, int | float) and 0 <= found < 2**31 and found == int(found):
        return int(found)
    is_row = value.dtype.kind in "biuf" and 1 < value.size == max(value.shape)
    if is_row and np.count_nonzero(value) == 1 and value.max() == 1:
        return int(value.argmax())
    found = found if value.size == 1 else f"an array of shape {value.shape}"
    raise DataError(f"{where}: a label must be a class number from 0, or a one-hot row, but it is {found}")


def unused(where: str, name: str, cause: DataError) -> str:
    return f"{name!r} in {where} was not used as labels ({cause})"
