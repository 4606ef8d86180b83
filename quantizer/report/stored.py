"""Reports as strict JSON, and back. Fields may be added, with defaults; changing one takes a new version."""

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, TypeVar

from quantizer.core.errors import DataError

VERSION = 1

T = TypeVar("T")


def plain(value: Any) -> Any:
    """Dicts, lists and finite numbers."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def dumps(data: object) -> str:
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def loads(kind: type[T], text: str | bytes) -> T:
    try:
        data = json.loads(text)
        if data["version"] > VERSION:
            raise DataError(f"the report has version {data['version']}; upgrade quantize-model to open it")
        return typing.cast(T, _typed(kind, data))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DataError(f"not a report of quantize-model diff: {error!r}") from error


_hints = functools.cache(typing.get_type_hints)


def _typed(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.UnionType):
        return None if value is None else _typed(typing.get_args(kind)[0], value)
    if typing.get_origin(kind) is typing.Literal:
        kind = str
    if typing.get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_typed(typing.get_args(kind)[0], item) for item in value)
    if typing.get_origin(kind) is dict and isinstance(value, dict):
        return {key: _typed(typing.get_args(kind)[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return kind(**{name: _typed(hint, value[name]) for name, hint in _hints(kind).items() if name in value})
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
