"""What `inspect` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from quantizer.report.columns import columns, counted
from quantizer.report.words import size_text
from tflite_schema.graph import printable

_KINDS = {
    "convolutional": " for a convolutional network",
    "transformer": " for a transformer",
    "decoder": " for a language model",
    "encoder-decoder": " for an encoder-decoder",
    "bundle": " for a bundle",
    "trained": " for a model that was trained with fake quantization",
    "quantized": " for a model that is quantized already",
    "other": "",
}
_PLACEHOLDERS = {
    "FLOAT": "FLOAT is the model that it was made from.",
    "SAMPLES": "SAMPLES is 100 or more real inputs: an .npz, a .csv, a folder of images or sounds, or text.",
    "TEXT.txt": "TEXT.txt is about 100 kB of the kind of text that it will meet.",
    "tokenizer.json": "tokenizer.json is its Hugging Face tokenizer, or else its SentencePiece model.",
}


def render_inspection(name: str, found: Mapping[str, Any], every_layer: bool = False) -> str:
    lines = [f"{printable(name)}: {size_text(found['bytes'])}, {found['format']}, needs {found['runtime']}"]
    lines += [f"Note that {fault}." for fault in (found["releases"] or {}).get("faults", ())]
    if members := found.get("members"):
        lines += ["", f"A {'folder' if found['format'] == 'onnx' else 'bundle'} of {counted(len(members), 'model')}"]
        lines += columns([(member["name"], size_text(member["bytes"])) for member in members], "<>")
    for entry in found["signatures"] or [{"name": None, **found}]:
        lines += ["", "No signature" if entry["name"] is None else f"Signature {printable(entry['name'])}"]
        lines += columns([_port(end[:-1], port) for end in ("inputs", "outputs") for port in entry[end]], "<<<<")
    layers, others = found["layers"], found["other_layers"]
    lines += ["", f"{counted(len(layers), 'layer')} with weights" + ("; --skip takes their names" if layers else "")]
    if layers:
        # Names come last and whole, since they are long and get copied.
        lines += columns(
            [("operator", "weights", "size", "stored as", "by default", "name"), *map(_layer, layers)], "<<><<<"
        )
    if others and every_layer:
        lines += ["", f"{counted(len(others), 'layer')} without weights"]
        lines += columns([(layer["operator"], layer["name"]) for layer in others], "<<")
    elif others:
        lines += ["", f"{counted(len(others), 'layer')} without weights; --all lists them"]
    return "\n".join(map(printable, [*lines, "", *_advice(found)]))


def _advice(found: Mapping[str, Any]) -> Iterator[str]:
    suggestions = found["suggestions"]
    heading = (
        f"What to run{_KINDS[found['kind']]}" if suggestions else "There is nothing to run that would make it smaller"
    )
    yield f"{heading}. {' '.join(found['remarks'])}" if found["remarks"] else heading
    for each in suggestions:
        size = size_text(each["bytes"])
        expected = "" if each["bytes"] is None else f": {size} or more" if each["is_lower_bound"] else f": about {size}"
        yield from (f"  # {each['goal']}{expected}", f"  {each['command']}")
    words = {word for each in suggestions for word in each["command"].split()}
    yield from (text for word, text in _PLACEHOLDERS.items() if word in words)


def _port(kind: str, port: Mapping[str, Any]) -> tuple[str, ...]:
    scale = f"scale {port['scale']:.9g}, zero point {port['zero_point']}" if port["scale"] else ""
    return kind, port["name"], f"{port['type']} {port['shape']}", scale


def _layer(layer: Mapping[str, Any]) -> tuple[str, ...]:
    weights = layer["weights"]
    shape = "x".join(map(str, weights[0]["shape"])) if len(weights) == 1 else counted(len(weights), "tensor")
    default = layer["reason"].partition(" (")[0] if layer["by_default"] == "unchanged" else layer["by_default"]
    return layer["operator"], shape, size_text(layer["bytes"]), layer["stored_as"], default, layer["name"]
