"""One table of a recipe file, with its keys however they were spelt."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from quantizer.core.errors import OptionError
from quantizer.recipe.rules import shown, suggestion


def table(value: Any, known: Collection[str], where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise OptionError(f"{where} must be a table of keys and values, not {shown(value)}")
    entries = without_repeats(
        ((str(key).strip().lower().replace("-", "_"), item) for key, item in value.items()), where
    )
    for key in entries:
        if key not in known:
            raise OptionError(f"{where} has an unknown key {shown(key)}; {suggestion(key, known)}")
    return {key: item for key, item in entries.items() if item is not None}


def without_repeats(pairs: Iterable[tuple[str, Any]], where: str) -> dict[str, Any]:
    entries = {}
    for key, item in pairs:
        if key in entries:
            raise OptionError(f"{where} gives {shown(key)} twice")
        entries[key] = item
    return entries


def listed(value: Any) -> list[Any]:
    """A lone item stands for a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def text(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value:
        raise OptionError(f"{where} must be text, not {shown(value)}")
    return value


def regex(value: Any, where: str) -> re.Pattern[str]:
    try:
        return re.compile(text(value, where))
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        raise OptionError(f"{where} is not a regular expression: {error}") from error
