"""What these passes read of a model, and a change that two of them make."""

from collections.abc import Mapping
from typing import Protocol

from quantizer.core.layers import Layer
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from tflite_schema.graph import Model, Tensor


class Source(Protocol):
    @property
    def graph(self) -> Model: ...

    @property
    def constants(self) -> Mapping[Tensor, Constant]: ...

    @property
    def places(self) -> Mapping[Layer, Place]: ...


def outputs_of(model: Model) -> set[Tensor]:
    named = (tensor for signature in model.signatures for _, tensor in signature.outputs)
    return {*named, *(tensor for graph in model.subgraphs for tensor in graph.outputs)}


def redirect(draft: Draft, old: Tensor, new: Tensor) -> None:
    """Make the readers of a tensor of the original read one of the draft."""
    for reader in map(draft.twin, old.consumers):
        reader.inputs = [new if each is draft.twin(old) else each for each in reader.inputs]


def store_instead(draft: Draft, old: Tensor, stored: Tensor) -> None:
    """Replace a computed tensor with a constant, which takes its name if it has none."""
    new = Tensor(
        stored.name or old.name,
        stored.shape,
        stored.type,
        stored.data,
        stored.quantization,
        label="" if stored.name else old.label,
    )
    redirect(draft, old, draft.succeed(draft.twin(old), new))
    draft.twin(old).label = ""
