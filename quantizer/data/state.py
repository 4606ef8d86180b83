"""Checking `--state IN=OUT` against a model."""

from collections.abc import Sequence

from quantizer.core.errors import OptionError
from quantizer.core.model import EntryPoint, Port
from quantizer.data.feeds import name_for, shape_text
from quantizer.data.layouts import fixed_sizes
from quantizer.data.options import State, state_names


def checked_state(entries: Sequence[EntryPoint], state: State | None) -> dict[str, str]:
    """By port name, the output that feeds each input. Every entry point that has the input must have the output."""
    pairs = {}
    for name, output in state_names(state).items():
        owners = [(entry, port) for entry in entries for port in entry.inputs if name_for(port, [name])]
        if not owners:
            raise _no_such("input", name, [port for entry in entries for port in entry.inputs])
        for entry, port in owners:
            source = next((each for each in entry.outputs if name_for(each, [output])), None)
            if source is None:
                raise _no_such("output", output, entry.outputs)
            if not _can_feed(source, port):
                raise OptionError(
                    f"--state cannot feed output {source.name!r}, {source.dtype} {shape_text(source)}, "
                    f"into input {port.name!r}, {port.dtype} {shape_text(port)}"
                )
            pairs[port.name] = source.name
    return pairs


def _no_such(end: str, name: str, ports: Sequence[Port]) -> OptionError:
    names = ", ".join(dict.fromkeys(port.name for port in ports))
    return OptionError(f"--state takes IN=OUT, but no {end} is named {name!r}; there are: {names}")


def _can_feed(output: Port, port: Port) -> bool:
    """A quantized port stands for real values. An output may declare no shape at all."""
    if len({"f" if each.quantization else each.dtype.kind for each in (output, port)}) > 1:
        return False
    sizes = zip(fixed_sizes(output), fixed_sizes(port), strict=False)
    return not output.shape or (
        len(output.shape) == len(port.shape) and all(a == b or None in (a, b) for a, b in sizes)
    )
