import pytest

import quantizer
from quantizer.formats.opening import open_container, open_model
from support.networks import perceptron


def test_a_plain_file_is_the_container_of_one_model_which_can_be_replaced(tmp_path):
    container, smaller = open_container(perceptron()), quantizer.quantize(perceptron()).to_bytes()
    assert [model.size for model in container.models] == [len(perceptron())]
    container.save([open_model(smaller)], tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == smaller


def test_a_file_that_no_container_takes_is_refused_as_what_it_is():
    with pytest.raises(quantizer.ModelError, match="GGUF"):
        open_container(b"GGUF" + bytes(100))
