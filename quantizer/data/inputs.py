"""All that is stated about an entry point's inputs: by the model, by the settings beside it, and by the user."""

from dataclasses import replace
from typing import Any

import numpy as np

from quantizer.core.errors import DataError, OptionError
from quantizer.core.metadata import InputMetadata, Metadata, Normalization
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.data.export import Export
from quantizer.data.feeds import name_for, shape_text
from quantizer.data.options import SampleOptions
from quantizer.formats.metadata import read_metadata
from quantizer.formats.opening import member_for


def described(model: Model, entry: EntryPoint, options: SampleOptions) -> tuple[EntryPoint, Metadata]:
    """Return the entry point with the shapes of `--input-shape`, and its metadata. The model's own comes first."""
    own = read_metadata(member_for(model, entry))
    ports = {port: with_given_shape(port, entry, options) for port in entry.inputs}
    try:
        inputs = {fixed: _with_settings(own.of(port), port, options.export) for port, fixed in ports.items()}
        labels = own.labels or _class_names(options.export.config)
    except (DataError, ValueError, TypeError, KeyError, AttributeError, ArithmeticError) as error:
        warning = f"the settings in {options.export.folder} are damaged, and were not used: {error}"
        inputs, labels = {fixed: own.of(port) for port, fixed in ports.items()}, own.labels
        own = replace(own, warnings=(*own.warnings, warning))
    return replace(entry, inputs=tuple(ports.values())), replace(own, inputs=inputs, labels=labels)


def check_shapes(model: Model, options: SampleOptions) -> None:
    """Raise OptionError unless each shape of `--input-shape` is for an input, and fits every input of that name."""
    ports = [port for entry in model.entry_points for port in entry.inputs]
    names = ", ".join(list(dict.fromkeys(port.name for port in ports))[:20])
    for name in options.shapes:
        if not name and all(len(entry.inputs) != 1 for entry in model.entry_points):
            raise OptionError(f"--input-shape needs NAME= for a model with several inputs; it has: {names}")
        if name and not any(name_for(port, [name]) for port in ports):
            raise OptionError(f"--input-shape: no input is named {name!r}; there are: {names}")
    for entry in model.entry_points:
        for port in entry.inputs:
            with_given_shape(port, entry, options)


def with_given_shape(port: Port, entry: EntryPoint, options: SampleOptions) -> Port:
    """Return the input as `--input-shape` fixes it, if it does."""
    name = name_for(port, options.shapes) or ("" if len(entry.inputs) == 1 else None)
    if name is None or name not in options.shapes:
        return port
    shape = options.shapes[name]
    axes = zip(shape, port.shape, port.dynamic, strict=False)
    if port.shape and (len(shape) != len(port.shape) or any(a != b and not free for a, b, free in axes)):
        raise OptionError(f"--input-shape gives {shape}, but input {port.name!r} takes {shape_text(port)}")
    return replace(port, shape=shape, dynamic=(False,) * len(shape))


def _with_settings(own: InputMetadata, port: Port, export: Export) -> InputMetadata:
    if port.dtype.kind != "f" and not port.quantization:
        return own
    if sound := export.preprocessor("feature_extractor"):
        return replace(own, sample_rate=own.sample_rate or int(sound["sampling_rate"]))
    settings = export.preprocessor("image_processor")
    if not settings or len(port.shape) < 4 or own.normalization or "mask" in port.name:
        return own
    return replace(own, normalization=_normalization(settings), sides=_sides(settings))


def _normalization(settings: dict[str, Any]) -> Normalization | None:
    unit = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    mean, std = (
        (settings.get("image_mean"), settings.get("image_std")) if settings.get("do_normalize", True) else (0, 1)
    )
    if mean is None or std is None:  # the processor's class has defaults of its own
        return None
    means, deviations = (tuple((np.array(each, float).reshape(-1) / unit).tolist()) for each in (mean, std))
    return Normalization(means, deviations)


def _sides(settings: dict[str, Any]) -> tuple[int, int] | None:
    size = (settings.get("do_center_crop", True) and settings.get("crop_size")) or settings.get("size")
    size = size if isinstance(size, dict) else {"shortest_edge": size}
    height, width = (int(size.get(side) or size.get("shortest_edge") or 0) for side in ("height", "width"))
    return (height, width) if min(height, width) > 0 else None


def _class_names(config: dict[str, Any]) -> tuple[str, ...]:
    names = config.get("id2label") or {}
    return tuple(str(names.get(str(number), number)) for number in range(len(names)))
