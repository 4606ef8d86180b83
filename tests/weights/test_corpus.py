"""Other people's models go through, and those that ran on stock LiteRT still do."""

import functools
import io
import zipfile

import pytest

import quantizer
from support import corpus, litert, reading


@functools.cache
def inputs_that_run(path):
    try:
        inputs = litert.random_inputs(path)
        for kernels in litert.REQUIRED:
            litert.run(path, inputs, kernels)
    except (RuntimeError, ValueError):
        return None
    return inputs


@pytest.mark.parametrize("scheme", ["hybrid", "weight-only", "float16"])
@pytest.mark.parametrize("path", corpus.models("conformance", "real"))
def test_a_model_keeps_its_interface_and_its_answers(path, scheme):
    before = path.read_bytes()
    after = quantizer.quantize(path, scheme=scheme, min_elements=16).to_bytes()
    if after == before:
        return
    described = [quantizer.inspect(model) for model in (before, after)]
    for key in ("inputs", "outputs", "signatures"):
        assert described[0][key] == described[1][key]
    assert reading.metadata(before) | {"min_runtime_version": 0} == reading.metadata(after) | {"min_runtime_version": 0}
    assert zipfile.is_zipfile(io.BytesIO(after)) == zipfile.is_zipfile(path)
    assert len(after) < len(before)
    if (inputs := inputs_that_run(path)) is not None:
        # Noise is far from what the real models were trained on, so those need only stay finite.
        assert litert.agreement(before, after, inputs) >= (15 if "conformance" in path.parts else -40)
