"""TFLite Micro: what it loads, and what a firmware needs to know to run a model."""
