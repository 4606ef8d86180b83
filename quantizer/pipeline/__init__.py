"""The stages from an open model to a quantized one."""
