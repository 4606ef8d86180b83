"""Statistics of a model's activations on the samples."""
