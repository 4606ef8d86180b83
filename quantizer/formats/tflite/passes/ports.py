"""What the user has to know about integer inputs and outputs."""

from quantizer.core.model import Model
from quantizer.core.target import Target
from tflite_schema import graph as schema

_METADATA = "TFLITE_METADATA"


def describe_ports(before: Model, after: Model, graph: schema.Model, target: Target) -> tuple[list[str], list[str]]:
    """Return the warnings and the notes about the inputs and outputs of a rewritten model."""
    warnings, notes = [], []
    for old, new in zip(before.entry_points, after.entry_points, strict=True):
        where = f" of signature '{new.signature}'" if len(after.entry_points) > 1 else ""
        for kind, wanted, olds, news in (
            ("input", target.input_type, old.inputs, new.inputs),
            ("output", target.output_type, old.outputs, new.outputs),
        ):
            for was, port in zip(olds, news, strict=True):
                if port.dtype != was.dtype and port.quantization:
                    scale, zero_point = port.quantization
                    notes.append(
                        f"{kind} '{port.name}'{where} is {port.dtype}: scale {scale:.9g}, zero point {zero_point}"
                    )
                elif wanted != "float32" and port.dtype != wanted and port.dtype.kind == "f":
                    warnings.append(f"{kind} '{port.name}'{where} stays {port.dtype}: the samples give it no range")
                elif wanted != "float32" and port.dtype != wanted and port.quantization:
                    warnings.append(f"{kind} '{port.name}'{where} stays {port.dtype}: it is already quantized")
    if _METADATA not in dict(graph.metadata):
        return warnings, notes
    refused = [port for entry in after.entry_points for port in entry.inputs if port.dtype == target.input_type]
    if refused and target.input_type in ("int8", "int16"):
        warnings.append(
            "the model has the metadata that MediaPipe Tasks reads, but Tasks takes only float32 and uint8 inputs, "
            f"and input '{refused[0].name}' is now {target.input_type}. To run it there, leave out --input-type"
        )
    if notes:
        warnings.append(
            "the model's metadata still describes float inputs and outputs, so libraries that read it, "
            "such as MediaPipe Tasks, may prepare them wrongly"
        )
    return warnings, notes
