"""The `quantize-model` command: parse, call the API, print."""
