"""The recipes and recipe names of Google's litert-quantizer, in this tool's terms."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from quantizer.core.encoding import Granularity, Rotation, Scheme
from quantizer.core.errors import OptionError
from quantizer.numerics.rotation import LARGEST_GROUP
from quantizer.recipe.rules import Recipe, Rule, Settings, shown, suggestion, truth, whole_number
from quantizer.recipe.table import regex, table, text
from tflite_schema.enums import Op

_HYBRID_8, _HYBRID_4, _HYBRID_2 = (
    Settings("hybrid", bits, "channel", min_elements=0, rotation="none") for bits in (8, 4, 2)
)
NAMES = {
    "dynamic_wi8_afp32": _HYBRID_8,
    "dynamic_wi8c_afp32": _HYBRID_8,
    "dynamic_wi8_afp32_litertlm": _HYBRID_8,
    "dynamic_legacy_wi8_afp32": replace(_HYBRID_8, min_elements=1024),
    "dynamic_wi4_afp32": _HYBRID_4,
    "dynamic_wi4c_afp32": _HYBRID_4,
    "dynamic_wi4b32_afp32": replace(_HYBRID_4, granularity="block", block_size=32),
    "dynamic_wi4b64_afp32": replace(_HYBRID_4, granularity="block", block_size=64),
    "dynamic_wi2c_afp32": _HYBRID_2,
    "dynamic_wi2b32_afp32": replace(_HYBRID_2, granularity="block", block_size=32),
    "dynamic_wi2b64_afp32": replace(_HYBRID_2, granularity="block", block_size=64),
    "dynamic_wi8c_hr_afp32": replace(_HYBRID_8, rotation="hadamard"),
    "dynamic_wi8_afp32_hadamard": replace(_HYBRID_8, rotation="hadamard"),
    "dynamic_wi4c_hr_afp32": replace(_HYBRID_4, rotation="hadamard"),
    "dynamic_wi4_afp32_hadamard": replace(_HYBRID_4, rotation="hadamard"),
    "dynamic_wi2c_hr_afp32": replace(_HYBRID_2, rotation="hadamard"),
    "weight_only_wi8_afp32": replace(_HYBRID_8, scheme="weight-only"),
    "weight_only_wi4_afp32": replace(_HYBRID_4, scheme="weight-only"),
    "static_wi8_ai8": Settings("int8"),
    "default_a8w8": Settings("int8"),
    "static_wi8_ai16": Settings("int16x8"),
    "default_a16w8": Settings("int16x8"),
}
#: The recipes for Gemma 4 bundles, each with the one that it gives most layers.
GEMMA_NAMES = {
    "gemma4_mixed48": "dynamic_wi4c_afp32",
    "gemma4_mixed48_hr": "dynamic_wi4c_hr_afp32",
    "gemma4_mixed48_b32": "dynamic_wi4b32_afp32",
    "gemma4_mixed48_b64": "dynamic_wi4b64_afp32",
}
_REFUSED_NAMES = {
    r"dynamic_wi8b\d+_afp32": "8-bit weights in blocks",
    r"default_af32w[48]float": "asymmetric weights (weight_only_wi8_afp32 and weight_only_wi4_afp32 are symmetric)",
}
# These only choose scales and roundings, which `--rounding` does here.
_ROUNDINGS = ("min_max_uniform_quantize", "octav", "mse", "gptq")
# Both are written in built-in operators: the first one's custom operator is slow, and no GPU has it.
_ROTATIONS = ("hadamard_rotation", "decomposed_hadamard_rotation")
_OPERATIONS = {"CONV_2D_TRANSPOSE": "TRANSPOSE_CONV", "CUSTOM_OP": "CUSTOM"}
_RULE_KEYS = ("regex", "operation", "algorithm_key", "op_config")
_CONFIG_KEYS = (
    *("weight_tensor_config", "activation_tensor_config", "compute_precision"),
    *("explicit_dequantize", "skip_checks", "min_weight_elements"),
)
_TENSOR_KEYS = ("num_bits", "symmetric", "granularity", "dtype", "block_size", "channel_wise", "algorithm_params")


def named_recipe(name: str) -> Recipe | None:
    key = name.strip().lower().removesuffix("_recipe")
    for pattern, feature in _REFUSED_NAMES.items():
        if re.fullmatch(pattern, key):
            raise _no_equivalent(f"the recipe {name!r}", feature)
    if key in GEMMA_NAMES and (narrow := named_recipe(GEMMA_NAMES[key])):
        return _for_gemma(narrow.settings)
    return Recipe(NAMES[key]) if key in NAMES else None


def _for_gemma(narrow: Settings) -> Recipe:
    """Tables and dense layers are narrow, except the projections of the per-layer embeddings."""
    tables, dense = ("op:EMBEDDING_LOOKUP",), ("op:FULLY_CONNECTED",)
    rules = (
        Rule(narrow, tables, member="embedder"),
        Rule(narrow, tables, member="per_layer_embedder"),
        Rule(narrow, dense, member="prefill_decode"),
        Rule(_HYBRID_8, dense, re.compile("per_layer"), member="prefill_decode"),
    )
    return Recipe(Settings("unchanged"), rules)


def is_by_model(content: Mapping[Any, Any]) -> bool:
    """Whether it gives a recipe for each model of a .litertlm, by the model's type."""
    return all(str(key) == "default" or str(key).startswith("tf_lite_") for key in content)


def by_model(recipes: Mapping[str, Recipe]) -> Recipe:
    """A model with a recipe of its own takes nothing from the default one."""
    default = recipes.get("default", Recipe(Settings("unchanged")))
    rules = list(default.rules)
    for kind, recipe in recipes.items():
        if kind != "default":
            own = Rule(recipe.settings), *recipe.rules
            rules += [replace(rule, member=kind.removeprefix("tf_lite_")) for rule in own]
    return replace(default, rules=tuple(rules))


def is_theirs(rules: Sequence[Any]) -> bool:
    keys = {str(key).strip().lower() for rule in rules if isinstance(rule, Mapping) for key in rule}
    return not keys.isdisjoint(_RULE_KEYS[1:])


def translate(content: Sequence[Any], name: str) -> Recipe:
    # That tool takes its rules in the order in which each regex first appears, and leaves unmatched layers alone.
    by_regex: dict[str, list[Rule]] = {}
    ends = {}
    for number, item in enumerate(content, 1):
        where = f"{name}, rule {number}"
        entries = table(item, _RULE_KEYS, where)
        pattern = regex(entries.get("regex"), f"{where}: regex")
        operation = text(entries.get("operation"), f"{where}: operation").strip().upper()
        operation = _OPERATIONS.get(operation, operation)
        settings = _settings(entries, where)
        if operation in ("INPUT", "OUTPUT"):
            if pattern.pattern != ".*":
                raise _no_equivalent(where, f"a type for only some of the {operation.lower()}s")
            types = {"int8": "int8", "int16x8": "int16"}
            ends[f"{operation.lower()}_type"] = types.get(settings.scheme or "", "float32")
        elif operation == "*" or operation in Op.__members__:
            patterns = () if operation == "*" else (f"op:{operation}",)
            rule = Rule(settings, patterns, None if pattern.pattern == ".*" else pattern, where, may_miss=True)
            by_regex.setdefault(pattern.pattern, []).append(rule)
        else:
            raise OptionError(
                f"{where}: no operation is named {shown(operation)}; {suggestion(operation, Op.__members__)}"
            )
    rules = [rule for same in by_regex.values() for rule in same]
    is_for_all = rules and not rules[0].patterns and rules[0].regex is None
    return Recipe(rules.pop(0).settings if is_for_all else Settings("unchanged"), tuple(rules), targeting=ends)


def _settings(entries: Mapping[str, Any], where: str) -> Settings:
    algorithm = text(entries.get("algorithm_key", _ROUNDINGS[0]), f"{where}: algorithm_key").strip()
    if algorithm.lower() == "no_quantize":
        return Settings("unchanged")
    config = table(entries.get("op_config", {}), _CONFIG_KEYS, f"{where}: op_config")
    least = whole_number(config.get("min_weight_elements", 0), f"{where}: min_weight_elements")
    if algorithm.lower() == "float_casting":
        return Settings("float16", min_elements=least)
    if algorithm.lower() not in (*_ROUNDINGS, *_ROTATIONS):
        raise _no_equivalent(where, f"the algorithm {shown(algorithm)}")
    weights = table(config.get("weight_tensor_config"), _TENSOR_KEYS, f"{where}: weight_tensor_config")
    bits = whole_number(weights.get("num_bits"), f"{where}: num_bits")
    if bits not in (2, 4, 8) or _word(weights, "dtype", "INT", where) != "INT":
        raise _no_equivalent(where, f"{bits}-bit {_word(weights, 'dtype', 'INT', where)} weights")
    if not truth(weights.get("symmetric", True), f"{where}: symmetric"):
        raise _no_equivalent(where, 'asymmetric weights ("symmetric": false)')
    rotation: Rotation = "hadamard" if algorithm.lower() in _ROTATIONS else "none"
    _check_params(weights.get("algorithm_params") or {}, where)
    return Settings(_scheme(config, where), bits, *_granularity(weights, where), least, rotation=rotation)


def _check_params(params: Any, where: str) -> None:
    if not isinstance(params, Mapping) or params.keys() - {"max_hadamard_size"}:
        raise _no_equivalent(where, "algorithm_params")
    if 0 < whole_number(params.get("max_hadamard_size") or 0, f"{where}: max_hadamard_size") < LARGEST_GROUP:
        raise _no_equivalent(where, f"a max_hadamard_size under {LARGEST_GROUP}")


def _scheme(config: Mapping[str, Any], where: str) -> Scheme:
    precision = _word(config, "compute_precision", "FLOAT", where)
    if precision not in ("FLOAT", "INTEGER"):
        raise OptionError(f"{where}: compute_precision must be FLOAT or INTEGER, not {shown(precision)}")
    if "activation_tensor_config" not in config:
        return "hybrid" if precision == "INTEGER" else "weight-only"
    activations = table(config["activation_tensor_config"], _TENSOR_KEYS, f"{where}: activation_tensor_config")
    bits = whole_number(activations.get("num_bits"), f"{where}: num_bits")
    if bits not in (8, 16) or precision == "FLOAT":
        raise _no_equivalent(where, f"{bits}-bit activations with {precision} arithmetic")
    if bits == 8 and truth(activations.get("symmetric", False), f"{where}: symmetric"):
        raise _no_equivalent(where, 'symmetric int8 activations ("symmetric": true)')
    return "int8" if bits == 8 else "int16x8"


def _granularity(weights: Mapping[str, Any], where: str) -> tuple[Granularity, int | None]:
    by_channel = truth(weights.get("channel_wise", False), f"{where}: channel_wise")
    word = _word(weights, "granularity", "CHANNELWISE" if by_channel else "TENSORWISE", where)
    if blocks := re.fullmatch(r"BLOCKWISE(?:_([0-9]+))?", word):
        return "block", whole_number(blocks[1] or weights.get("block_size"), f"{where}: block_size", 1)
    if word not in ("CHANNELWISE", "TENSORWISE"):
        raise _no_equivalent(where, f"the granularity {shown(word)}")
    if size := whole_number(
        weights.get("block_size", 0), f"{where}: block_size"
    ):  # as its older recipes ask for blocks
        return "block", size
    return "channel" if word == "CHANNELWISE" else "tensor", None


def _word(entries: Mapping[str, Any], key: str, default: str, where: str) -> str:
    return text(entries.get(key, default), f"{where}: {key}").strip().upper()


def _no_equivalent(where: str, feature: str) -> OptionError:
    return OptionError(f"{where}: quantize-model has no equivalent of {feature}; see docs/switching.md")
