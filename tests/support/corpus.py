"""Other people's models, used when QUANTIZE_MODEL_CORPUS names their folder."""

import json
import os
from pathlib import Path

import pytest

CORPUS = Path(os.environ["QUANTIZE_MODEL_CORPUS"]) if os.environ.get("QUANTIZE_MODEL_CORPUS") else None
needs_corpus = pytest.mark.skipif(CORPUS is None, reason="QUANTIZE_MODEL_CORPUS is not set")


def corpus_file(name):
    """Skips the test if the corpus lacks it or has a stand-in for it, since limits were set on the real file."""
    if CORPUS is None or not (CORPUS / name).exists():
        pytest.skip(f"the corpus has no {name}")
    if (record := CORPUS / "stand-ins.json").exists() and name in json.loads(record.read_text()):
        pytest.skip(f"the corpus has only a stand-in for {name}")
    return CORPUS / name


def models(*folders):
    """Parameters for every model under these folders of the corpus."""
    paths = [path for folder in folders for path in sorted((CORPUS / folder).rglob("*"))] if CORPUS else []
    return [pytest.param(path, id=path.name) for path in paths if path.suffix in (".tflite", ".bin")]
