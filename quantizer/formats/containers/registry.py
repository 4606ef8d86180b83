"""Opens a bundle of any kind, and the models inside it."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.core.layers import CustomOperator
from quantizer.formats.containers.container import Container, Member
from quantizer.formats.containers.litertlm import open_litertlm
from quantizer.formats.containers.packed import PackedBundle
from quantizer.formats.containers.task import open_task
from quantizer.formats.tflite.layers import reading
from quantizer.formats.tflite.model import TfliteModel
from quantizer.formats.tflite.view import TfliteView
from tflite_schema.graph import UniqueNames, UnknownFormat, printable
from tflite_schema.reader import read_model

#: One for each kind of bundle. Each gives None for content that is not of its kind.
_OPENERS: tuple[Callable[[memoryview], Container | None], ...] = (open_litertlm, open_task)


def open_bundle(content: memoryview, name: str, custom_operators: Sequence[CustomOperator]) -> PackedBundle | None:
    """Open a bundle and its models, or return None if the content is not a bundle."""
    with reading(name):
        container = next(filter(None, (opener(content) for opener in _OPENERS)), None)
    if container is None:
        return None
    declared, names = {custom.name: custom for custom in custom_operators}, UniqueNames()
    places, members, unread = {}, {}, []
    for place in container.members:
        # A slash ends a namespace, and `=` ends the signature in --data SIGNATURE=PATH.
        member = names.claim(re.sub("[/=]", ".", printable(place.name)) or "model")
        with reading(f"'{member}' in {name}"):
            try:
                members[member] = _read(place, member, f"'{member}' in {name}", declared)
                places[member] = place
            except UnknownFormat as error:
                unread.append(f"its model '{member}' cannot be read: {error}")
    if not members:
        raise ModelError(f"cannot read {name}: {unread[0] if unread else 'it holds no .tflite model'}")
    warnings = tuple(f"{why}. It was kept as it is" for why in unread)
    return PackedBundle(name, members, {}, warnings, container, places)


def _read(place: Member, namespace: str, name: str, declared: Mapping[str, CustomOperator]) -> TfliteModel:
    weights = None if place.weights is None else np.frombuffer(place.weights, np.uint8)
    graph = read_model(place.content, None if weights is None else lambda _: weights, namespace)
    view = TfliteView(graph, name, declared, TfliteModel)
    if weights is None:
        return TfliteModel(view, np.frombuffer(place.content, np.uint8))
    return TfliteModel(view, size=len(place.content) + len(weights))
