"""The factors and offsets that a model was given, as they are kept in its metadata.

Nothing needs them to run the model. They let its layers be compared with those of the float model later.
"""

import json
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from quantizer.core.flow import Flow
from quantizer.numerics import Array

#: A factor is this over a whole number, so that its inverse is exact in an int8 constant.
LARGEST_FACTOR = 255
_VERSION = 1
_MAX_BYTES = 64 << 20
_GROUPS = (16, 32, 64)
_LARGEST_EXPONENT = 160  # beyond any float32
_TYPES = ("u1", "<f2", "u1", "u1")


@dataclass(frozen=True, slots=True)
class Rescaling:
    """The factors and offsets that equalization chose, by the names of layers.

    The output `x` of a layer with weights becomes `(x - centre) * LARGEST_FACTOR / divisor`, channel by channel, and
    the other tensors follow. The product of a squeeze-and-excite block is multiplied by `divisor / LARGEST_FACTOR` as
    well.
    """

    divisors: Mapping[str, Array]
    centres: Mapping[str, Array]
    inputs: Mapping[str, Array]  # divisors that a product before the layer applies
    outputs: Mapping[str, Array]  # divisors that a product after the layer takes out again
    kept: Collection[str]  # the names of layers that had to stay as they were
    opens_gates: bool
    #: The group of a Hadamard rotation between the layer and its product, for some of `inputs` and of `outputs`.
    rotated_inputs: Mapping[str, int] = field(default_factory=dict)
    rotated_outputs: Mapping[str, int] = field(default_factory=dict)
    exponents: Mapping[str, int] = field(default_factory=dict)  # of a power of two for all of a layer's channels

    def to_bytes(self) -> bytes:
        tables = self.divisors, self.centres, self.inputs, self.outputs
        more = self.rotated_inputs, self.rotated_outputs, self.exponents
        head = json.dumps([_VERSION, self.opens_gates, sorted(self.kept), *map(list, tables), *more]).encode()
        body = (x.astype(dtype).tobytes() for table, dtype in zip(tables, _TYPES, strict=True) for x in table.values())
        return zlib.compress(b"".join([head, b"\n", *body]), 9)

    @classmethod
    def from_bytes(cls, record: bytes, flow: Flow) -> "Rescaling | None":
        """Read a record, or return None if it is damaged, of a later version, or about other layers than the flow's."""
        outputs = {each.layer.name: flow.channels(each.output) for each in flow.operations}
        inputs = {each.layer.name: flow.channels(each.inputs[0]) for each in flow.operations}
        try:
            head, _, body = zlib.decompressobj().decompress(record, _MAX_BYTES).partition(b"\n")
            version, opens_gates, kept, *listed = json.loads(head)
            listed, more = listed[: len(_TYPES)], [dict(each) for each in listed[len(_TYPES) :]]  # it may have none
            for groups, lengths in zip(more, (inputs, outputs), strict=False):
                if any(group not in _GROUPS or lengths[name] % group for name, group in groups.items()):
                    return None
            tables, start = list[dict[str, Array]](), 0
            for names, dtype, lengths in zip(listed, _TYPES, (outputs, outputs, inputs, outputs), strict=True):
                tables.append({})
                for name in names:
                    tables[-1][name] = values = np.frombuffer(body, dtype, lengths[name], start)
                    start += values.nbytes
            found = cls(tables[0], tables[1], tables[2], tables[3], frozenset(kept), bool(opens_gates), *more)
            if not all(abs(exponent) <= _LARGEST_EXPONENT for exponent in found.exponents.values()):
                return None
        except (ValueError, TypeError, KeyError, RecursionError, zlib.error):
            return None
        has_no_zero = all(
            each.all() for table in (found.divisors, found.inputs, found.outputs) for each in table.values()
        )
        return found if version == _VERSION and start == len(body) and has_no_zero else None
