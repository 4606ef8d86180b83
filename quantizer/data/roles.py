"""What each of a model's inputs is for, from its shape, its type, its name and the layers that read it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantizer.core.errors import DataError
from quantizer.core.layers import Layer, Weight, readers_by_label
from quantizer.core.metadata import InputMetadata, Metadata
from quantizer.core.model import EntryPoint, Port
from quantizer.data.layouts import USUAL_RATE, fixed_sizes, layout_of, stretch
from quantizer.data.names import CACHE_WORDS, Kind, is_real, named_kind, words_of
from quantizer.data.options import model_rate
from quantizer.data.state import state_pairs
from quantizer.numerics import transforms

#: The kinds that can be generated much as they are in life, with what a summary calls samples of each.
NOUNS: dict[Kind, str] = {
    "picture": "pictures", "waveform": "sounds", "spectrogram": "spectrograms", "tokens": "token sequences",
}  # fmt: skip
# Operators are compared in lower case without underscores, so that one word serves both formats.
_LOOKUPS = {"gather", "embeddinglookup", "embedlayernormalization", "torchembedding"}
_FOURIER = {"rfft2d", "stft", "dft", "audiospectrogram", "audiomicrofrontend"}
_READS_NO_VALUES = {"shape", "size", "rank"}
#: Their results are bounded by shapes, whatever values they read. Control flow has the benefit of the doubt.
_BOUNDED = _READS_NO_VALUES | {
    "equal", "notequal", "less", "lessequal", "lessorequal", "greater", "greaterequal", "greaterorequal", "sign",
    "argmax", "argmin", "nonzero", "nonmaxsuppression", "nonmaxsuppressionv4", "nonmaxsuppressionv5",
    "if", "loop", "scan", "while",
}  # fmt: skip
_RANDOM: set[Kind] = {"picture", "waveform", "spectrogram", "tokens", "state", "noise"}
_FEWEST_BANDS = 13  # of a spectrogram; MFCCs have the fewest
_MEL_BANDS = (40, 64, 80, 128)
_SHORTEST_WAVEFORM = 4000  # a quarter of a second; a shorter vector may hold anything
_MOST_STEPS = 256  # layers followed from one input


@dataclass(frozen=True, slots=True)
class Role:
    port: Port  # with the shape to feed
    kind: Kind
    channel_axis: int | None = None  # of a picture that has one, or a spectrogram's bands if they are known
    vocabulary: int = 0
    rate: int = USUAL_RATE  # of sound, in hertz
    sides: tuple[int, int] | None = None  # of a picture, where the input takes any and its usual ones are known

    @property
    def channels(self) -> int:
        return 1 if self.channel_axis is None else self.port.shape[self.channel_axis]


@dataclass(frozen=True, slots=True)
class Lengths:
    """What to give the axes that may have any length."""

    side: int
    samples: int  # at the usual rate
    sequence: int


USUAL_LENGTHS = Lengths(side=224, samples=16_000, sequence=64)


def find_roles(layers: Sequence[Layer], entry: EntryPoint, metadata: Metadata, rate: int | None = None) -> list[Role]:
    """Return the role of each input. `rate` is the sample rate that the user gave."""
    readers = readers_by_label(layers)
    fed_back = {name for name, _ in state_pairs(entry)}
    roles = []
    for port in entry.inputs:
        reached = _first_readers(port, readers)
        roles.append(_role(_with_channels(port, reached), reached, metadata.of(port), port.name in fed_back))
    rates = {port.name: known for port in entry.inputs if (known := model_rate(metadata.of(port).sample_rate, rate))}
    # A rate is often stated for the whole model, and says nothing of a threshold or an embedding beside the sound.
    longest = max((_time_length(role.port) for role in roles if role.kind != "state"), default=0)
    for at, role in enumerate(roles):
        port = role.port
        can_be_sound = role.kind in ("noise", "uniform") and (is_real(port) or port.dtype == "int16")
        kind: Kind = (
            "waveform" if can_be_sound and port.name in rates and _time_length(port) == longest > 0 else role.kind
        )
        roles[at] = replace(role, kind=kind, rate=rates.get(port.name) or max(rates.values(), default=USUAL_RATE))
    return roles


def _time_length(port: Port) -> float:
    """Return the length of the axis that could be a waveform's time: infinite if it is free, and 0 if there is none."""
    lengths = [math.inf if axis in _free_axes(port) else n for axis, n in enumerate(port.shape)]
    long = [n for n in lengths if n > 2]  # an axis of 2 is stereo
    return max(long) if len(long) == 1 or _SHORTEST_WAVEFORM <= max(long, default=0) < math.inf else 0


def first_sized_by(role: Role, readers: Mapping[str, list[Layer]]) -> Layer | None:
    """A layer whose output grows with the values drawn for an input, as speech does with predicted durations."""
    if role.kind not in _RANDOM:
        return None
    pending, reached = [role.port.label], {role.port.label}
    for label in pending:
        for layer in readers.get(label, ()):
            if label in layer.sized_by:
                return layer
            if _operator(layer) not in _BOUNDED:
                pending += [each for each in layer.outputs if each not in reached]
                reached.update(layer.outputs)
    return None


def is_realistic(roles: Sequence[Role]) -> bool:
    """Tell whether samples for these inputs stand for real ones: most of their values are of a kind that is known."""
    known = sum(math.prod(role.port.shape) for role in roles if role.kind in NOUNS)
    return known > sum(math.prod(role.port.shape) for role in roles if role.kind == "noise")


def sized(role: Role, lengths: Lengths) -> Role:
    port = role.port
    samples = round(lengths.samples * stretch(role.rate))
    length = {"picture": lengths.side, "waveform": samples}.get(role.kind, lengths.sequence)
    if role.kind == "state":  # an attention cache starts empty, and a recurrent state's free axis is its batch
        length = 0 if len(port.shape) >= 4 else 1
    free = _free_axes(port)
    if role.kind == "waveform":
        free = free[-1:]
    elif role.kind in ("length", "sample rate", "uses cache"):
        free = []
    sizes = dict.fromkeys(free, length)
    if role.sides and lengths == USUAL_LENGTHS and len(free) == 2:
        sizes = dict(zip(free, role.sides, strict=True))
    shape = tuple(sizes.get(axis, 1) if port.dynamic[axis] else n for axis, n in enumerate(port.shape))
    return replace(role, port=replace(port, shape=shape))


def _free_axes(port: Port) -> list[int]:
    """All but a batch."""
    return [axis for axis, is_free in enumerate(port.dynamic) if is_free and (axis or len(port.shape) == 1)]


def _role(port: Port, reached: Sequence[Layer], stated: InputMetadata, is_fed_back: bool) -> Role:
    if port.dtype.kind not in "biufc":
        raise DataError(f"input {port.name!r} takes text, which cannot be made up; give samples with --data")
    named, real = named_kind(port), is_real(port)
    if named in ("mask", "zeros", "positions", "length", "sample rate", "uses cache") and not real:
        return Role(port, named)
    if len(port.shape) <= 3 and (tables := [x for x in reached if x.weights and _operator(x) in _LOOKUPS]):
        return Role(port, "tokens", vocabulary=min(_entries(table.weights[0]) for table in tables))
    if real and named == "state" and (is_fed_back or CACHE_WORDS.intersection(words_of(port))):
        return Role(port, "state")
    picture = _as_picture(port) if real or port.dtype.itemsize == 1 or named == "picture" else None
    if picture and (stated.normalization or (named == "picture" or "image" in words_of(port))):
        return replace(picture, sides=stated.sides)
    if named == "mask":
        return Role(port, "causal mask" if len(port.shape) == 4 and not picture and not port.quantization else "mask")
    long_axes = [axis for axis, n in enumerate(port.shape) if n > 1 or axis in _free_axes(port)]
    if (real or port.dtype == "int16") and long_axes and _is_waveform(port, long_axes, reached):
        return Role(port, "waveform")
    if real and len(long_axes) == 2:
        bands, is_oblong = _convolved_axis(port, reached), picture and _is_oblong_and_grey(picture)
        is_named = named == "spectrogram" or "features" in words_of(port)
        if bands and (port.shape[bands] >= _FEWEST_BANDS if is_named else _has_mel_shape(port, bands)):
            return Role(port, "spectrogram", bands)
        if named == "spectrogram" or is_oblong:
            return Role(port, "spectrogram" if len(port.shape) == 4 or named == "spectrogram" else "noise")
    return picture or Role(port, "noise" if port.dtype.kind == "f" else "uniform")


def _entries(table: Weight) -> int:
    """Return how many ids a table takes. A stack of matrices may have its scales along another axis."""
    return min(table.channels, table.shape[0]) if len(table.shape) > 2 else table.channels


def _has_mel_shape(port: Port, bands: int) -> bool:
    """Tell whether a convolution over time reads a usual number of mel bands, for longer than that."""
    is_long = max(port.shape) > port.shape[bands] or bool(_free_axes(port))
    return len(port.shape) == 3 and port.shape[bands] in _MEL_BANDS and is_long


def with_channels(port: Port, layers: Sequence[Layer]) -> Port:
    """Return the input with its channels fixed, if the file leaves them open and the layer that reads them does not."""
    return _with_channels(port, _first_readers(port, readers_by_label(layers)))


def _with_channels(port: Port, reached: Sequence[Layer]) -> Port:
    first = next((layer for layer in reached if layer.weights), None)
    if first is None or len(port.shape) < 2 or not is_real(port):
        return port
    weight, axis = first.weights[0], _convolved_axis(port, reached)
    if axis is None and first.operand and not weight.kernel_axes and port.label in first.inputs:
        axis = len(port.shape) - 1
    if axis is None or not port.dynamic[axis]:
        return port
    groups = first.operand.groups if first.operand else 1
    channels = groups * weight.columns // math.prod(weight.shape[each] for each in weight.kernel_axes)
    shape, dynamic = list(port.shape), list(port.dynamic)
    shape[axis], dynamic[axis] = channels, False
    return replace(port, shape=tuple(shape), dynamic=tuple(dynamic))


def _convolved_axis(port: Port, reached: Sequence[Layer]) -> int | None:
    """Return the input's axis of channels, if its first weights are a convolution's and it keeps its axes till then."""
    first = next((layer for layer in reached if layer.weights), None)
    if first is None or not first.weights[0].kernel_axes:
        return None
    is_first = first.operator.startswith("Conv")  # ONNX has channels first, and .tflite last
    # A .tflite has no convolution in one dimension, so its converter adds an axis.
    if len(first.weights[0].kernel_axes) + 2 != len(port.shape) + (not is_first and len(port.shape) == 3):
        return None
    turns = sum(_operator(layer) == "transpose" for layer in reached[: reached.index(first)])
    return 1 if is_first == (turns % 2 == 0) else len(port.shape) - 1


def _operator(layer: Layer) -> str:
    return layer.operator.lower().replace("_", "")


def _first_readers(port: Port, readers: Mapping[str, list[Layer]]) -> list[Layer]:
    """The layers that the input's values pass through, up to the first with weights on each path."""
    reached = dict.fromkeys(readers.get(port.label, ()))
    pending = list(reached)
    for layer in pending:
        if not layer.weights and _operator(layer) not in _READS_NO_VALUES and len(pending) < _MOST_STEPS:
            fresh = dict.fromkeys(x for label in layer.outputs for x in readers.get(label, ()) if x not in reached)
            reached |= fresh
            pending += fresh
    return pending


def _as_picture(port: Port) -> Role | None:
    """Any axes before those of one picture count pictures, or the frames of a video."""
    sizes, rank = fixed_sizes(port), len(port.shape)
    is_video = rank == 5 and layout_of([1, *sizes[2:]]) is None  # with its channels before its frames
    layout = layout_of(sizes if rank <= 3 else [1, sizes[1 if is_video else -3], *sizes[-2:]])
    if not layout or rank > 5 or port.dtype.kind == "b" or not layout.has_sides:
        return None
    if layout.channel_axis is None:
        return Role(port, "picture", 0 if sizes[0] else None) if sizes[0] or sizes[1] == sizes[2] else None
    if rank == 3 and layout.channel_axis == -1 and sizes[0] is None and sizes[1]:  # sequences of three channels
        return None
    return Role(port, "picture", 1 if is_video else rank - 3 + layout.channel_axis % 3)


def _is_oblong_and_grey(picture: Role) -> bool:
    """Most such inputs are spectrograms, or with three axes, sequences of vectors."""
    port = picture.port
    sides = [axis for axis in range(len(port.shape)) if axis != picture.channel_axis][-2:]
    return len({None if port.dynamic[axis] else port.shape[axis] for axis in sides}) > 1


def _is_waveform(port: Port, long_axes: Sequence[int], reached: Sequence[Layer]) -> bool:
    if any(_operator(layer) in _FOURIER for layer in reached) and len(port.shape) <= 3:
        return True
    if sum(port.shape[axis] != 2 for axis in long_axes) != 1:  # an axis of 2 is stereo
        return False
    first = [layer.weights[0] for layer in reached if layer.weights][:4]
    is_long = math.prod(port.shape) >= _SHORTEST_WAVEFORM or bool(_free_axes(port))
    if named_kind(port) == "waveform" or (is_long and any(weight.kernel_axes for weight in first)):
        return True
    return any(transforms.find_kind(weight.load()) == transforms.FOURIER for weight in first)
