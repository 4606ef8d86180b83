"""What runs a model, with taps on its tensors."""
