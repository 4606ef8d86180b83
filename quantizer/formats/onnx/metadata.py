"""The conventions of ONNX's `metadata_props`: the standard's Image keys, Ultralytics' names and a sample rate."""

import re

from quantizer.core.metadata import InputMetadata, Metadata, Normalization
from quantizer.formats.onnx.model import OnnxModel

_PIXEL_RANGES = {
    "nominalrange_0_255": Normalization((0,), (1,)),
    "normalized_0_1": Normalization((0,), (255,)),
    "normalized_1_1": Normalization((127.5,), (127.5,)),
    "nominalrange_16_235": Normalization((-16 * 255 / 219,), (255 / 219,)),
}
# One item of a printed dict, such as {0: 'person', 1: "potter's wheel"}.
_CLASS_NAME = re.compile(r"""[{,] ?"?(\d{1,9})"?: ?(['"])(.{0,200}?)\2(?=[,}])""")


def read(model: OnnxModel) -> Metadata:
    props = {str(entry.key).lower(): str(entry.value) for entry in model.stored.proto.metadata_props}
    order, rate = props.get("image.bitmappixelformat", "")[:3].lower(), props.get("sample_rate", "")
    picture = InputMetadata(
        _PIXEL_RANGES.get(props.get("image.nominalpixelrange", "").lower()), order if order in ("rgb", "bgr") else None
    )
    other = InputMetadata(sample_rate=int(rate) if rate.isdecimal() else None)
    # The Image keys are about the inputs that are denoted as images. Few exporters denote any.
    denoted = {info.name for info in model.stored.proto.graph.input if info.type.denotation == "IMAGE"}
    inputs = {
        port: picture if (port.name in denoted if denoted else len(port.shape) == 4) else other
        for port in model.entry_points[0].inputs
    }
    names = {int(number): name for number, _, name in _CLASS_NAME.findall(props.get("names", ""))}
    is_whole = sorted(names) == list(range(len(names)))
    return Metadata(inputs, tuple(names[number] for number in sorted(names)) if is_whole else ())
