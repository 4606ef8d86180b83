"""What each of a model's inputs is for, from its shape, its type, its name and the layers that read it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from quantizer.core.errors import DataError
from quantizer.core.layers import Layer, readers_by_label
from quantizer.core.metadata import InputMetadata, Metadata
from quantizer.core.model import EntryPoint, Port
from quantizer.data.generators.waveforms import USUAL_RATE, stretch
from quantizer.data.options import model_rate
from quantizer.numerics import transforms

Kind = Literal[
    "picture", "waveform", "spectrogram", "tokens", "mask", "causal mask", "positions", "length", "sample rate",
    "zeros", "state", "noise", "uniform",
]  # fmt: skip

_PICTURE = {"image", "images", "img", "pixel", "pixels", "picture", "photo", "rgb"}
_WAVEFORM = {"audio", "wav", "wave", "waveform", "pcm", "speech", "sound"}
_SPECTROGRAM = {"mel", "logmel", "melspectrogram", "spectrogram", "spec", "mfcc", "fbank", "stft"}
_STATE = {"state", "states", "cache", "past", "kv", "memory", "h", "c", "hx", "cx"}
_INTEGERS: tuple[tuple[set[str], Kind], ...] = (
    ({"mask"}, "mask"),
    ({"type", "segment", "segments"}, "zeros"),
    ({"pos", "position", "positions"}, "positions"),
    ({"len", "lens", "length", "lengths"}, "length"),
    ({"sr", "rate"}, "sample rate"),
)
# Operators are compared in lower case without underscores, so that one word serves both formats.
_LOOKUPS = {"gather", "embeddinglookup"}
_FOURIER = {"rfft2d", "stft", "dft", "audiospectrogram", "audiomicrofrontend"}
_READS_NO_VALUES = {"shape", "size", "rank"}
#: Their results are bounded by shapes, whatever values they read. Control flow has the benefit of the doubt.
_BOUNDED = _READS_NO_VALUES | {
    "equal", "notequal", "less", "lessequal", "lessorequal", "greater", "greaterequal", "greaterorequal", "sign",
    "argmax", "argmin", "nonzero", "nonmaxsuppression", "nonmaxsuppressionv4", "nonmaxsuppressionv5",
    "if", "loop", "scan", "while",
}  # fmt: skip
_RANDOM: set[Kind] = {"picture", "waveform", "spectrogram", "tokens", "state", "noise"}
_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 8
_SHORTEST_WAVEFORM = 4000  # a quarter of a second; a shorter vector may hold anything
_MOST_STEPS = 256  # layers followed from one input


@dataclass(frozen=True, slots=True)
class Role:
    port: Port  # with the shape to feed
    kind: Kind
    channel_axis: int | None = None  # of a picture that has one
    vocabulary: int = 0
    rate: int = USUAL_RATE  # of sound, in hertz

    @property
    def channels(self) -> int:
        return 1 if self.channel_axis is None else self.port.shape[self.channel_axis]


@dataclass(frozen=True, slots=True)
class Lengths:
    """What to give the axes that may have any length."""

    side: int
    samples: int  # at the usual rate
    sequence: int


def find_roles(layers: Sequence[Layer], entry: EntryPoint, metadata: Metadata, rate: int | None = None) -> list[Role]:
    """Return the role of each input. `rate` is the sample rate that the user gave."""
    readers = readers_by_label(layers)
    roles = [_role(port, _first_readers(port, readers), metadata.of(port)) for port in entry.inputs]
    rates = {port: known for port in entry.inputs if (known := model_rate(metadata.of(port).sample_rate, rate))}
    # A rate is often stated for the whole model, and says nothing of a threshold or an embedding beside the sound.
    longest = max((_time_length(role.port) for role in roles if role.kind != "state"), default=0)
    for at, role in enumerate(roles):
        port = role.port
        can_be_sound = role.kind in ("noise", "uniform") and (_is_real(port) or port.dtype == "int16")
        kind: Kind = "waveform" if can_be_sound and port in rates and _time_length(port) == longest > 0 else role.kind
        roles[at] = replace(role, kind=kind, rate=rates.get(port) or max(rates.values(), default=USUAL_RATE))
    return roles


def _time_length(port: Port) -> float:
    """Return the length of the axis that could be a waveform's time: infinite if it is free, and 0 if there is none."""
    lengths = [math.inf if axis in _free_axes(port) else n for axis, n in enumerate(port.shape)]
    long = [n for n in lengths if n > 2]  # an axis of 2 is stereo
    return max(long) if len(long) == 1 or _SHORTEST_WAVEFORM <= max(long, default=0) < math.inf else 0


def _is_real(port: Port) -> bool:
    return port.dtype.kind == "f" or port.quantization is not None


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


def sized(role: Role, lengths: Lengths) -> Role:
    port = role.port
    samples = round(lengths.samples * stretch(role.rate))
    length = {"picture": lengths.side, "waveform": samples}.get(role.kind, lengths.sequence)
    if role.kind == "state":  # an attention cache starts empty, and a recurrent state's free axis is its batch
        length = 0 if len(port.shape) >= 4 else 1
    free = _free_axes(port)
    if role.kind == "waveform":
        free = free[-1:]
    elif role.kind in ("length", "sample rate"):
        free = []
    shape = tuple(length if axis in free else 1 if port.dynamic[axis] else n for axis, n in enumerate(port.shape))
    return replace(role, port=replace(port, shape=shape))


def _free_axes(port: Port) -> list[int]:
    """All but a batch."""
    return [axis for axis, is_free in enumerate(port.dynamic) if is_free and (axis or len(port.shape) == 1)]


def _role(port: Port, reached: Sequence[Layer], stated: InputMetadata) -> Role:
    if port.dtype.kind not in "biufc":
        raise DataError(f"input {port.name!r} takes text, which cannot be made up; give samples with --data")
    words = set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", port.name).lower()))
    tables = [x.weights[0].channels for x in reached if x.weights and _operator(x) in _LOOKUPS]
    is_real = _is_real(port)
    if not is_real and (named := next((kind for names, kind in _INTEGERS if words & names), None)):
        return Role(port, named)
    if tables and len(port.shape) <= 3:
        return Role(port, "tokens", vocabulary=min(tables))
    if is_real and words & _STATE:
        return Role(port, "state")
    picture = _as_picture(port) if is_real or port.dtype.itemsize == 1 or words & _PICTURE else None
    if picture and (stated.normalization or words & _PICTURE):
        return picture
    if is_real and "mask" in words:
        return Role(port, "causal mask" if len(port.shape) == 4 and not picture and not port.quantization else "mask")
    long_axes = [n for axis, n in enumerate(port.shape) if n > 1 or axis in _free_axes(port)]
    if (is_real or port.dtype == "int16") and long_axes and _is_waveform(port, long_axes, words, reached):
        return Role(port, "waveform")
    if is_real and len(long_axes) == 2 and (words & _SPECTROGRAM or (picture and _is_oblong_and_grey(picture))):
        return Role(port, "spectrogram" if len(port.shape) == 4 or words & _SPECTROGRAM else "noise")
    return picture or Role(port, "noise" if port.dtype.kind == "f" else "uniform")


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
    """Channels last or first, or none for a grey picture. Any further axes count pictures or frames."""
    rank = len(port.shape)
    is_side = [free or n >= _SMALLEST_SIDE for n, free in zip(port.shape, port.dynamic, strict=True)]
    for axis in (rank - 1, rank - 3, 1) if 3 <= rank <= 5 and port.dtype.kind != "b" else ():
        sides = [each for each in range(rank) if each != axis][-2:]
        is_batch = sides[0] == 0 and port.dynamic[0] and not port.dynamic[1]  # of sequences with three channels
        if port.shape[axis] in _CHANNELS and not (port.dynamic[axis] or is_batch) and all(is_side[n] for n in sides):
            return Role(port, "picture", axis)
    is_grey = rank == 3 and port.dynamic[0] and port.shape[1] == port.shape[2] and all(is_side)
    return Role(port, "picture") if is_grey and port.dtype.kind != "b" else None


def _is_oblong_and_grey(picture: Role) -> bool:
    """Most such inputs are spectrograms, or with three axes, sequences of vectors."""
    port = picture.port
    sides = [axis for axis in range(len(port.shape)) if axis != picture.channel_axis][-2:]
    return len({None if port.dynamic[axis] else port.shape[axis] for axis in sides}) > 1


def _is_waveform(port: Port, long_axes: Sequence[int], words: set[str], reached: Sequence[Layer]) -> bool:
    if any(_operator(layer) in _FOURIER for layer in reached) and len(port.shape) <= 3:
        return True
    if len([n for n in long_axes if n != 2]) != 1:  # an axis of 2 is stereo
        return False
    first = [layer.weights[0] for layer in reached if layer.weights][:4]
    is_long = math.prod(port.shape) >= _SHORTEST_WAVEFORM or bool(_free_axes(port))
    if words & _WAVEFORM or (is_long and any(weight.kernel_axes for weight in first)):
        return True
    return any(transforms.find_kind(weight.load()) == transforms.FOURIER for weight in first)
