"""The targets, by name."""

from collections.abc import Mapping
from typing import Any

from quantizer.core.errors import OptionError
from quantizer.core.target import Target
from quantizer.targets.ethos_u import EthosU
from quantizer.targets.gpu import Gpu
from quantizer.targets.litert import LiteRT
from quantizer.targets.micro import Micro
from quantizer.targets.onnxruntime import OnnxRuntime

#: What `--target` takes.
TARGETS: dict[str, type[Target]] = {"litert": LiteRT, "gpu": Gpu, "micro": Micro, "ethos-u": EthosU}
_DEFAULTS: dict[str, type[Target]] = {kind.format: kind for kind in (LiteRT, OnnxRuntime)}


def find_target(model_format: str, options: Mapping[str, Any]) -> Target:
    """Return the target that `options` names as `target`, or the format's default, with the others as its fields."""
    fields = dict(options)
    name = fields.pop("target", None)
    # The default may be named for a model of any format, so that one set of options serves them all.
    kind = _DEFAULTS[model_format] if name is None or TARGETS[name] is LiteRT else TARGETS[name]
    if kind.format != model_format:
        raise OptionError(f"--target {name} is for .{kind.format} models, and has no meaning for ONNX; leave it out")
    return kind(**fields)
