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
from quantizer.targets.web import LiteRTJs, Wasm, WebGpu

#: What `--target` takes, each with its class for each format that it is for.
TARGETS: dict[str, tuple[type[Target], ...]] = {
    "litert": (LiteRT, OnnxRuntime),  # the default may be named for any model, so that one set of options serves all
    "gpu": (Gpu,),
    "web": (LiteRTJs, WebGpu),
    "wasm": (LiteRT, Wasm),
    "micro": (Micro,),
    "ethos-u": (EthosU,),
}


def find_target(model_format: str, options: Mapping[str, Any]) -> Target:
    """Return the target that `options` names as `target`, or the format's default, with the others as its fields."""
    fields = dict(options)
    name = fields.pop("target", None) or "litert"
    if kind := next((each for each in TARGETS[name] if each.format == model_format), None):
        return kind(**fields)
    raise OptionError(f"--target {name} is for .tflite models, and has no meaning for ONNX; leave it out")
