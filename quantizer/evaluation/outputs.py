"""Which outputs are judged."""

from collections.abc import Sequence

from quantizer.core.errors import OptionError
from quantizer.core.model import EntryPoint


def judged_outputs(entry: EntryPoint, names: str | Sequence[str] | None = None) -> tuple[str, ...]:
    """The port names of the outputs that `--output-name` selects, in the model's order; all if it names none."""
    wanted = [names] if isinstance(names, str) else list(names or ())
    for name in wanted:
        if not any(name in (port.name, port.label) for port in entry.outputs):
            raise OptionError(f"no output is named {name!r}; there are: {', '.join(p.name for p in entry.outputs)}")
    return tuple(port.name for port in entry.outputs if not wanted or port.name in wanted or port.label in wanted)
