"""Looking inside a written model."""

from tflite_schema.reader import read_model


def operators(model):
    return list(read_model(model).operators())


def kinds(model):
    return [operator.kind for operator in operators(model)]


def only(model, kind):
    (operator,) = (operator for operator in operators(model) if operator.kind == kind)
    return operator


def large_buffers(model, least=512):
    """The lengths of the distinct buffers of at least that many bytes."""
    buffers = {id(tensor.data): len(tensor.data) for tensor in read_model(model).tensors() if tensor.data is not None}
    return sorted(length for length in buffers.values() if length >= least)


def metadata(model):
    return {name: data.tobytes() for name, data in read_model(model).metadata}
