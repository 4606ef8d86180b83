"""How close a quantized model's output is to the float one's. Each metric is one class."""
