"""Compiling for an Ethos-U55 with the real Vela."""

import tempfile
from pathlib import Path

import pytest

from quantizer.runtimes.vela import ARGUMENTS, read_results
from support.children import succeeds
from tflite_schema.reader import read_model


def compiled(model):
    """Vela's figures, and the names of the results that it leaves to the CPU. None if it stops."""
    vela = pytest.importorskip("ethosu.vela.vela")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.tflite").write_bytes(model)

        def run():
            assert not vela.main([str(folder / "model.tflite"), "--output-dir", name, *ARGUMENTS])

        if not succeeds(run):
            return None
        operators = read_model((folder / "model_vela.tflite").read_bytes()).operators()
        return read_results(folder), {t.name for o in operators if o.kind != "ethos-u" for t in o.outputs}
