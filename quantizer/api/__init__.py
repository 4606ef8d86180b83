"""The functions and classes that `quantizer` exports."""
