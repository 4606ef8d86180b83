"""Gives each channel of an activation a factor and an offset of its own, while the model's outputs stay the same."""

from quantizer.core.model import Model

#: Names the entry of a model's metadata that tells how its activations were rescaled.
RECORD = "quantize_model.rescaling"
#: Ends the name of a product that takes the factors out of a layer's output again.
UNSCALED = "/unscaled"


def rescaling_record(model: Model) -> bytes:
    """Return what the model's metadata holds under `RECORD`, which is nothing unless it has been equalized."""
    return max((view.rescaling_record for view in model.views.values()), default=b"")
