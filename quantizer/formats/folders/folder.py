"""The ONNX models of a folder as one model. Its size is that of the files that an application loads."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from quantizer.core.errors import ModelError, OutputError
from quantizer.core.folders import replacing_folder
from quantizer.core.layers import CustomOperator
from quantizer.core.ledger import current
from quantizer.core.model import Rewritten
from quantizer.core.plan import Plan
from quantizer.formats.containers.bundle import Bundle
from quantizer.formats.folders.listing import Listing, list_files, models_among
from quantizer.formats.onnx import branches
from quantizer.formats.onnx.file import writer
from quantizer.formats.onnx.file.protos import pb
from quantizer.formats.onnx.file.reader import read
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.model import OnnxModel, open_onnx
from quantizer.formats.onnx.view import OnnxView, reading
from quantizer.formats.signs import is_onnx, what_it_is
from tflite_schema.graph import UniqueNames, printable

_FIRST, _LATER, _MERGED = "decoder_model", "decoder_with_past_model", "decoder_model_merged"


@dataclass(frozen=True)
class _Files:
    """Where one member is stored, relative to the folder."""

    own: Path | None  # None for a decoder that the folder has only as its two steps
    steps: Mapping[Path, pb.ModelProto] = field(default_factory=dict)  # the files that repeat one branch of it
    data: tuple[Path, ...] = ()  # the real paths of the external weights of all these


@dataclass(frozen=True, eq=False)
class Folder(Bundle):
    root: Path
    listing: Listing
    files: Mapping[str, _Files]
    spare: tuple[Path, ...]  # other forms of its models, which are only copied

    format = "onnx"
    releases = None

    @property
    def _models(self) -> Mapping[str, OnnxModel]:
        return cast(Mapping[str, OnnxModel], self.members)

    @cached_property
    def size(self) -> int:
        return sum(map(self._size_of, self.members))

    def _size_of(self, member: str) -> int:
        files = self.files[member]
        if files.own:
            return self.members[member].size
        if member in self.replaced:
            return sum(writer.size(stored) for _, stored in self._steps(member))
        return sum((self.root / path).stat().st_size for path in (*files.steps, *files.data))

    @property
    def runtime(self) -> str:
        return max(self._models.values(), key=lambda each: (each.release, len(each.runtime))).runtime

    def rewrite(self, plan: Plan) -> Rewritten:
        rewritten, notes = super().rewrite(plan), []
        if plan.target.companion:  # it gets another layout, with just the models that are loaded
            return rewritten
        if repeats := [str(path) for each in self.files.values() if each.own for path in each.steps]:
            notes.append(f"{' and '.join(repeats)} got the merged decoder's codes. Sizes count that one alone.")
        if self.spare:
            notes.append(f"{len(self.spare)} other form(s) of its models, such as {self.spare[0]}, stay as they are.")
        return replace(rewritten, notes=(*rewritten.notes, *notes))

    def _steps(self, member: str) -> Iterator[tuple[Path, Stored]]:
        for path, step in self.files[member].steps.items():
            yield path, branches.cut_out(self._models[member].graph, step)

    def save(self, path: Path) -> None:
        kept = {data for member, files in self.files.items() if member not in self.replaced for data in files.data}
        gone = {data for member in self.replaced for data in self.files[member].data} - kept
        written = {x for member in self.replaced for x in (self.files[member].own, *self.files[member].steps)}
        with replacing_folder(path, self.root) as folder:
            paths = (*self.listing.files, *self.listing.links)
            for each in paths:
                (folder / each).parent.mkdir(parents=True, exist_ok=True)
            self.copy(
                [x for x in paths if x not in written and Path(os.path.realpath(self.root / x)) not in gone], folder
            )
            for member in self.replaced:
                if own := self.files[member].own:
                    self.members[member].save(folder / own)
                for step, stored in self._steps(member):
                    writer.save(stored, folder / step)

    def copy(self, paths: Sequence[Path], folder: Path) -> None:
        for each in paths:
            (folder / each).parent.mkdir(parents=True, exist_ok=True)
            source = Path(os.path.realpath(self.root / each))
            if each in self.listing.links:
                (folder / each).symlink_to(source)
            else:
                shutil.copyfile(source, folder / each)

    def to_bytes(self) -> bytes:
        raise OutputError(f"{self.name} is a folder, which has no bytes of its own; save it to a path instead")


def open_folder(root: Path, custom_operators: Sequence[CustomOperator]) -> Folder:
    listing, names = list_files(root), UniqueNames()
    paths = [*listing.files, *listing.links]
    for path in paths:
        current().protect(root / path)
    found = models_among(root, paths)
    if not found:
        raise ModelError(f"cannot read {printable(str(root))}: {_why_no_model(paths)}")
    # A slash ends a namespace, and `=` ends the signature in --data SIGNATURE=PATH.
    places = {names.claim(re.sub("[/=]", ".", printable(name))): path for name, path in found.items()}
    models = {name: _open(root / path, name, custom_operators) for name, path in places.items()}
    files = {name: _Files(path, data=models[name].stored.data_files) for name, path in places.items()}
    for prefix in dict.fromkeys(name.removesuffix(x) for name in places for x in (_FIRST, _LATER) if name.endswith(x)):
        _join_steps(root, prefix, models, files)
    used = set(places.values())
    spare = tuple(path for path in paths if path.suffix.lower() == ".onnx" and path not in used)
    return Folder(printable(str(root)), models, {}, (), root.absolute(), listing, files, spare)


def _open(path: Path, namespace: str, custom_operators: Sequence[CustomOperator]) -> OnnxModel:
    name, content = printable(str(path)), current().map_model(path)
    if not is_onnx(content):
        raise ModelError(f"cannot read {name}: {what_it_is(content[:4096])}")
    return open_onnx(content, name, path, custom_operators, namespace)


def _join_steps(root: Path, prefix: str, models: dict[str, OnnxModel], files: dict[str, _Files]) -> None:
    """Make one member of a decoder's files. A step that is not a copy of its branch stays a model of its own."""
    whole, steps = (
        prefix + _MERGED,
        {x: own for x in (prefix + _FIRST, prefix + _LATER) if x in files and (own := files[x].own)},
    )
    if whole in models:
        steps = {name: path for name, path in steps.items() if branches.holds(models[whole].graph, models[name].stored)}
    elif len(steps) == 2:
        first, later = models[prefix + _FIRST], root / steps[prefix + _LATER]
        with reading(first.name):
            both = branches.merged(first.stored, read(current().map_model(later), later, first.stored.blobs))
        if both is None:
            return
        models[whole], files[whole] = OnnxModel(OnnxView(replace(both, namespace=whole), first.name)), _Files(None)
    else:
        return
    data = (*files[whole].data, *(each for name in steps for each in files.pop(name).data))
    files[whole] = _Files(files[whole].own, {path: models.pop(name).stored.proto for name, path in steps.items()}, data)


def _why_no_model(paths: Sequence[Path]) -> str:
    if own := next((path for path in paths if path.suffix.lower() in (".tflite", ".task", ".litertlm")), None):
        return f"it holds no .onnx file; for another format, give the file itself, such as {printable(str(own))}"
    if any(path.suffix.lower() in (".safetensors", ".bin", ".pt", ".pth") for path in paths):
        return "it holds a checkpoint but no .onnx file; export it first, with `optimum-cli export onnx`"
    return "it is a folder that holds no .onnx file"
