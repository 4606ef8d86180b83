"""The model formats, each behind the `Model` protocol."""
