"""Other people's models, used when QUANTIZE_MODEL_CORPUS names their folder."""

import os
from pathlib import Path

import pytest

CORPUS = Path(os.environ["QUANTIZE_MODEL_CORPUS"]) if os.environ.get("QUANTIZE_MODEL_CORPUS") else None
needs_corpus = pytest.mark.skipif(CORPUS is None, reason="QUANTIZE_MODEL_CORPUS is not set")


def models(*folders):
    """Parameters for every model under these folders of the corpus."""
    paths = [path for folder in folders for path in sorted((CORPUS / folder).rglob("*"))] if CORPUS else []
    return [pytest.param(path, id=path.name) for path in paths if path.suffix in (".tflite", ".bin")]
