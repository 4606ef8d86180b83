"""Giving each channel of an activation a factor and an offset of its own, while the model's outputs stay the same."""

#: Names the entry of a model's metadata that tells how its activations were rescaled.
RECORD = "quantize_model.rescaling"
#: Ends the name of a product that takes the factors out of a layer's output again.
UNSCALED = "/unscaled"
