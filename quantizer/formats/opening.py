"""Opens a model. Its format is told by its content, not its name."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, TypeAlias

from quantizer.core.errors import ModelError, OptionError
from quantizer.core.layers import CustomOperator
from quantizer.core.ledger import current
from quantizer.core.model import EntryPoint, Model
from quantizer.core.target import Target
from quantizer.formats.signs import SAVED_MODEL, is_onnx, what_it_is
from quantizer.formats.tflite.model import open_tflite
from quantizer.targets.backends import constrained_target
from quantizer.targets.registry import find_target
from tflite_schema.graph import printable
from tflite_schema.reader import is_tflite

if TYPE_CHECKING:
    from onnx import ModelProto

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto"


def open_model(source: ModelSource, custom_operators: Sequence[CustomOperator] = ()) -> Model:
    content: Any = source
    path, name = None, "the model"
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        name = printable(str(path))
        if os.path.exists(path / "saved_model.pb"):  # noqa: PTH110 (unlike Path's, it never raises)
            raise ModelError(f"cannot read {name}: {SAVED_MODEL}")
        if os.path.isdir(path):  # noqa: PTH112
            from quantizer.formats.folders.folder import open_folder

            return open_folder(path, custom_operators)
        content = current().map_model(path)
    elif isinstance(source, bytes | bytearray | memoryview):
        content = bytes(source)
    elif type(source).__name__ != "ModelProto":
        raise ModelError(f"a model is a path, bytes or an onnx.ModelProto, not {type(source).__name__}")
    is_message = hasattr(content, "SerializeToString")
    if not is_message and is_tflite(content[:8]):
        return open_tflite(content, name, custom_operators, path)
    if is_message or is_onnx(content):
        from quantizer.formats.onnx.model import open_onnx  # slow to import, and of no use for .tflite

        return open_onnx(content, name, path, custom_operators)
    from quantizer.formats.containers.registry import open_bundle

    if bundle := open_bundle(memoryview(content), name, custom_operators):
        return bundle
    raise ModelError(f"cannot read {name}: {what_it_is(content[:4096])}")


def members_of(model: Model) -> Mapping[str, Model]:
    """Return a bundle's models by name, the main one first. Any other model has none."""
    return getattr(model, "members", {})


def target_for(model: Model, options: Mapping[str, Any]) -> Target:
    """Return the target that the options name, within the backends that a bundle allows each of its models."""
    backends = getattr(model, "backends", None)
    return constrained_target(options, backends) if backends else find_target(model.format, options)


def member_for(model: Model, entry: EntryPoint) -> Model:
    """Return the model of a bundle that has this entry point. Any other model has them all itself."""
    return members_of(model).get((entry.signature or "").partition("/")[0], model)


def entries_named(model: Model, name: str) -> list[EntryPoint]:
    """Return the entry points that a name stands for.

    In a bundle, `member/signature` also answers to its signature alone, and a member's first to the member.
    """
    if exact := [entry for entry in model.entry_points if entry.signature == name]:
        return exact[-1:]
    members = members_of(model)
    bare = [x for member, y in members.items() for x in y.entry_points if x.signature == f"{member}/{name}"]
    return bare or ([members[name].entry_points[0]] if name in members else [])


def entry_point(model: Model, signature: str | None = None) -> EntryPoint:
    if signature is None:
        return model.entry_points[0]
    found = entries_named(model, signature)
    if len(found) != 1:
        names = ", ".join(printable(x.signature) for x in found or model.entry_points if x.signature) or "none"
        problem = "more than one" if found else "no"
        raise OptionError(f"{model.name} has {problem} signature '{printable(signature)}'; it has: {names}")
    return found[0]


def name_of_entry(model: Model, entry: EntryPoint) -> str:
    """Return what a message calls an entry point: its signature, or its model where that has no other."""
    if entry.signature is None:
        return PureWindowsPath(model.name).name  # this class splits at either kind of slash
    is_alone = members_of(model) and len(member_for(model, entry).entry_points) == 1
    return entry.signature.partition("/")[0] if is_alone else entry.signature
