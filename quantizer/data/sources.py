"""Telling which signature each part of the user's data is for."""

import os
from collections.abc import Mapping
from typing import Any, TypeGuard

from quantizer.core.model import EntryPoint, Model
from quantizer.data.feeds import name_for
from quantizer.formats.opening import entries_named


def is_path(data: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(data, str | os.PathLike)


def sources(data: Any, model: Model, default: EntryPoint) -> list[tuple[str | None, Any]]:
    """Each part with the signature that was named for it, if any."""
    if isinstance(data, Mapping) and _is_by_signature(data, model, default):
        return [(str(key), part) for key, value in data.items() for part in _parts(value, default)]
    return [_with_signature(part, model) if isinstance(part, str) else (None, part) for part in _parts(data, default)]


def _parts(data: Any, entry: EntryPoint) -> list[Any]:
    """A list of strings is a list of paths, unless the model takes text and they are not."""
    if not (isinstance(data, list | tuple) and data and all(map(is_path, data))):
        return [data]
    takes_text = any(port.dtype.kind in "SUO" for port in entry.inputs)
    return [data] if takes_text and not all(map(possible_paths, data)) else list(data)


def _is_by_signature(data: Mapping[Any, Any], model: Model, entry: EntryPoint) -> bool:
    """A dict may also hold an array for each input."""
    names = [str(key) for key in data]
    if not names or (entry.inputs and all(name_for(port, names) for port in entry.inputs)):
        return any(isinstance(value, os.PathLike | Mapping) or callable(value) for value in data.values())
    if all(entries_named(model, name) for name in names):
        return True
    return all(bool(possible_paths(value)) or isinstance(value, Mapping) or callable(value) for value in data.values())


def _with_signature(text: str, model: Model) -> tuple[str | None, str]:
    """From SIGNATURE=PATH. A path that exists is taken whole, whatever it holds."""
    signature, equals, path = text.partition("=")
    is_known = bool(entries_named(model, signature))
    if equals and not os.path.exists(text) and (is_known or os.path.exists(path)):  # noqa: PTH110 (it never raises)
        return signature, os.path.expanduser(path)  # noqa: PTH111 (a shell does not expand ~ after "=")
    return None, text


def possible_paths(data: object) -> list[str]:
    """Every existing path that the data may name. Without the model, SIGNATURE=PATH has two readings."""
    if isinstance(data, Mapping | list | tuple):
        parts = data.values() if isinstance(data, Mapping) else data if all(map(is_path, data)) else ()
        return [path for part in parts for path in possible_paths(part)]
    if not is_path(data):
        return []
    readings = os.fspath(data), os.path.expanduser(os.fspath(data).partition("=")[2])  # noqa: PTH111
    return list(filter(os.path.exists, readings))
