"""What `inspect` ends with: the kind of model, and the commands that suit it, each with the size to expect."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from quantizer.api.expected_size import Sizes
from quantizer.core.encoding import FLOAT16, UNCHANGED
from quantizer.core.errors import ModelError, OptionError, QuantizerError
from quantizer.core.model import Model, Prepared
from quantizer.data.export import Export
from quantizer.data.roles import find_roles, is_realistic
from quantizer.data.tokenizers import FILE_NAMES
from quantizer.formats.metadata import read_metadata, read_tokenizer
from quantizer.formats.opening import members_of, target_for
from quantizer.formats.tflite.model import TfliteModel
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.preparing import prepare
from quantizer.pipeline.qat import has_trained_ranges
from quantizer.recipe.rules import Recipe, Settings, flag
from quantizer.report.shell import command_line
from quantizer.targets.micro import Micro
from quantizer.workloads.decoder.signatures import Undrivable, find_decoder
from quantizer.workloads.encoder_decoder.linking import find_linked

_MICRO_BYTES = 500_000  # half the flash of a typical Cortex-M4 or M7 board
_WORTH_IT = 0.95  # of the size, for a command that has no other purpose
_ATTENTION = {"Attention", "MultiHeadAttention", "GroupQueryAttention"}
_SAMPLES = ("--data", "SAMPLES")


@dataclass(frozen=True)
class _Idea:
    goal: str
    options: Mapping[str, Any] = field(default_factory=dict)  # those that shape the plan
    words: tuple[str, ...] = ()  # the rest of the command
    is_search: bool = False  # it then gives at least the size of 4 bits
    is_for_device: bool = False


_DEFAULT = _Idea("Smaller, with no data")
_HALF = _Idea("Almost no loss", {"scheme": "float16"})
_ACCURATE = "The smallest that stays accurate, measured"
_BLOCKS = {"bits": 4, "granularity": "block"}


def advice(original: Model, prepared: Prepared, sizes: Sizes, path: str, export: Export) -> dict[str, Any]:
    """`path` is the model as a command names it."""
    try:
        original.check()
    except ModelError as error:
        return {"kind": "other", "remarks": [f"{error}."], "suggestions": []}
    kind, remarks = _kind(original, prepared, sizes.default, export)
    suggestions = []
    # Fake quantization becomes ranges only as a model is prepared for integers.
    for_integers = prepare(original, Recipe(Settings("int8"))) if kind == "trained" else prepared
    for idea in _ideas(kind, for_integers.model, export, is_drivable=not remarks):
        recipe = Recipe().with_options({"bits": 4} if idea.is_search else idea.options, ())
        try:
            target_for(original, recipe.targeting).check(())
        except OptionError:  # the backends of a bundle rule it out
            continue
        size = (Sizes(for_integers) if kind == "trained" and idea.is_for_device else sizes).expected(recipe)
        is_useful = idea.is_for_device or size < original.size * (1 if idea is _DEFAULT else _WORTH_IT)
        if is_useful and not (idea.options.get("target") == "micro" and size > _MICRO_BYTES):
            options = [word for key, value in idea.options.items() for word in (flag(key), str(value))]
            command = command_line([path, *options, *idea.words])
            suggestions.append({"goal": idea.goal, "command": command, "bytes": size, "is_lower_bound": idea.is_search})
    if kind == "quantized":
        command = command_line(["diff", "FLOAT", path, *_SAMPLES])
        suggestions.append({"goal": "What it lost", "command": command, "bytes": None, "is_lower_bound": False})
    return {"kind": kind, "remarks": [*remarks, *_remarks(original, kind)], "suggestions": suggestions}


def _kind(original: Model, prepared: Prepared, default: Choices, export: Export) -> tuple[str, list[str]]:
    """And why a language model cannot be given text, if so."""
    layers = prepared.model.layers
    if prepared.qat_layers:
        return "trained", []
    if all(choice.encoding == UNCHANGED for choice in default.values()):
        return "quantized" if any(x.weights and x.encoding.has_integer_weights for x in layers) else "other", []
    try:
        if find_linked(original, export):
            return "encoder-decoder", []
        if (decoder := find_decoder(original, export)) and decoder.cache:  # one without may be an encoder
            return "decoder", []
    except Undrivable as error:
        return "decoder", [f"{error}."]
    if len(members_of(original)) > 1:
        return "bundle", []
    weightless = {layer.operator.replace("_", "").lower() for layer in layers if not layer.weights}
    has_attention = "softmax" in weightless and not weightless.isdisjoint(("batchmatmul", "matmul"))
    if has_attention or any(layer.operator in _ATTENTION for layer in layers):
        return "transformer", []
    return "convolutional" if any(w.kernel_axes for layer in layers for w in layer.weights) else "other", []


def _ideas(kind: str, model: Model, export: Export, is_drivable: bool) -> Iterator[_Idea]:
    if kind == "quantized" or not any(layer.weights for layer in model.layers):
        return
    yield _DEFAULT
    if kind == "trained":
        yield from _in_integers(model, () if has_trained_ranges(model) else _SAMPLES)
        return
    if kind == "decoder" and is_drivable:
        text = (
            "--data",
            "TEXT.txt",
            *(() if _has_tokenizer(model) or export.file(*FILE_NAMES) else ("--tokenizer", "tokenizer.json")),
        )
        yield _Idea("4 bits, calibrated on text", _BLOCKS, text)
        yield _Idea(_ACCURATE, words=(*text, "--max-kl", "0.1"), is_search=True)
    elif kind == "encoder-decoder":
        yield _Idea(_ACCURATE, words=(*_SAMPLES, "--max-drop", "1"), is_search=True)
    elif kind == "bundle" and _takes_generated(model):  # each of its models would need samples of its own
        yield _Idea(f"{_ACCURATE} on generated samples", words=("--synthetic", "--min-snr", "30"), is_search=True)
    elif kind != "decoder":
        yield _Idea(_ACCURATE, words=(*_SAMPLES, "--min-snr", "30"), is_search=True)
    if kind in ("transformer", "encoder-decoder"):
        yield _Idea("4 bits, calibrated", _BLOCKS, _SAMPLES)
    if kind == "convolutional" and model.format == "tflite":
        yield _Idea("For a phone's GPU", {"target": "gpu"})
    # Sparse or quantized weights would be encoded again, at a size that the plan does not know.
    if kind in ("convolutional", "other") and not any(layer.weights and layer.fixed for layer in model.layers):
        yield from _in_integers(model, _SAMPLES)
    yield _HALF


def _in_integers(model: Model, words: tuple[str, ...]) -> Iterator[_Idea]:
    yield _Idea("Full-integer, for a CPU or an NPU", {"scheme": "int8"}, words, is_for_device=True)
    if isinstance(model, TfliteModel) and model.size < 4 * _MICRO_BYTES:
        try:
            Micro().review_cpu(list(model.graph.operators()), model.name, ())
        except ModelError:
            return
        yield _Idea("For a microcontroller", {"target": "micro"}, words, is_for_device=True)


def _takes_generated(bundle: Model) -> bool:
    """Tell whether generated samples stand for real ones in every model, as they must to prove a budget."""
    try:
        return all(
            is_realistic(find_roles(member.layers, entry, read_metadata(member)))
            for member in members_of(bundle).values()
            for entry in member.entry_points
        )
    except QuantizerError:  # such as for an input of strings
        return False


def _has_tokenizer(model: Model) -> bool:
    try:
        return read_tokenizer(model) is not None
    except ModelError:
        return False


def _remarks(model: Model, kind: str) -> Iterator[str]:
    if kind == "trained":
        yield "Its weights keep the scales that they were trained with."
    elif kind == "quantized":
        yield "For fewer bits, start from the float model."
    elif 2 * sum(x.elements for x in model.layers if x.encoding == FLOAT16) > sum(x.elements for x in model.layers):
        yield "Its weights are float16 already, so 8 bits can at best halve it."
