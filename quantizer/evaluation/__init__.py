"""Metrics, and the comparison of a quantized model with its float original."""
