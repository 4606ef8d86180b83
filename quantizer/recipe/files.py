"""Reading and writing recipe files. docs/recipes.md describes the format."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from quantizer.core.errors import OptionError
from quantizer.core.layers import CustomOperator
from quantizer.core.ledger import current
from quantizer.recipe import generated, litert_quantizer
from quantizer.recipe.rules import (
    SETTINGS,
    TARGET_KEYS,
    Recipe,
    Rule,
    Settings,
    checked,
    finite_number,
    suggestion,
    truth,
    whole_number,
)
from quantizer.recipe.table import listed, regex, table, text, without_repeats
from quantizer.targets.tflite import numbering

VERSION = 1
MAX_BYTES = 16 << 20

RecipeSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]] | Recipe


def load_recipe(source: RecipeSource | None) -> Recipe:
    """From a file, one of litert-quantizer's names, or what a file would hold."""
    if source is None or isinstance(source, Recipe):
        return source or Recipe()
    if not isinstance(source, str | os.PathLike):
        return _recipe(source, "the recipe")
    try:
        return parse_recipe(_read(Path(source)), str(source))
    except OSError as error:
        name = str(source)
        if named := litert_quantizer.named_recipe(name):
            return named
        hint = "" if "." in name or "/" in name else f"; as a name, {suggestion(name, litert_quantizer.NAMES)}"
        raise OptionError(f"cannot read the recipe {name!r}: {error.strerror}{hint}") from error


def _read(path: Path) -> bytes:
    current().protect(path)
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def parse_recipe(content: bytes, where: str) -> Recipe:
    import tomllib

    if len(content) > MAX_BYTES:
        raise OptionError(f"{where} is larger than a recipe may be: {MAX_BYTES >> 20} MiB")
    try:
        source = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise OptionError(f"{where} is not UTF-8 text; save it as UTF-8") from error
    # A TOML file may open with a bracket too, but a name follows it.
    is_json = source.lstrip().removeprefix("[").lstrip().startswith(("{", "]")) or where.lower().endswith(".json")
    try:
        if is_json:
            return _recipe(json.loads(source, object_pairs_hook=lambda pairs: without_repeats(pairs, where)), where)
        return _recipe(tomllib.loads(source), where)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{where} is not valid {'JSON' if is_json else 'TOML'}: {error}") from error


def _for_one_model(given: Any, kind: str, where: str) -> Recipe:
    """From litert-quantizer's rules, one of its names, or a file of its rules beside the file at `where`."""
    if isinstance(given, str):
        path = Path(where).parent / given
        if not os.path.isfile(path) and (named := litert_quantizer.named_recipe(given.removesuffix(".json"))):  # noqa: PTH113
            return named
        try:
            given = json.loads(_read(path))
        except (OSError, ValueError, RecursionError) as error:
            raise OptionError(f"{where}, {kind}: {given!r} is neither a recipe's name nor a JSON file") from error
    return litert_quantizer.translate(listed(given), f"{where}, {kind}")


def _recipe(content: Any, where: str) -> Recipe:
    if not content:
        raise OptionError(f"{where} is empty")
    if isinstance(content, list | tuple):
        if litert_quantizer.is_theirs(content):
            return litert_quantizer.translate(content, where)
        content = {"rules": content}
    if isinstance(content, Mapping) and litert_quantizer.is_by_model(content):
        return litert_quantizer.by_model({kind: _for_one_model(each, kind, where) for kind, each in content.items()})
    # The version comes first, since a newer recipe's keys may well be unknown.
    stated = (
        [v for k, v in content.items() if str(k).strip().lower() == "version"] if isinstance(content, Mapping) else []
    )
    if stated and (version := whole_number(stated[0], f"{where}: version", 1)) > VERSION:
        raise OptionError(f"{where} has format version {version}; upgrade quantize-model, which reads up to {VERSION}")
    keys = ("version", *SETTINGS, *TARGET_KEYS, "statistics", "rules", "custom_operators", "ranges", *generated.KEYS)
    keys += ("equalize", "equalize_except")
    entries = table(content, (*keys, generated.MEMBERS), where)
    rules, customs = (enumerate(listed(entries.get(key, [])), 1) for key in ("rules", "custom_operators"))
    return Recipe(
        _settings(entries, where),
        tuple(_rule(rule, f"{where}, rule {number}") for number, rule in rules),
        tuple(_custom_operator(custom, f"{where}, custom operator {number}") for number, custom in customs),
        {key: checked(key, entries[key], f"{where}: {key}") for key in TARGET_KEYS if key in entries},
        checked("statistics", entries["statistics"], f"{where}: statistics") if "statistics" in entries else None,
        dict(
            _range(each, f"{where}, range {number}") for number, each in enumerate(listed(entries.get("ranges", [])), 1)
        ),
        generated.read(entries, where),
        generated.read_members(entries, where),
        truth(entries["equalize"], f"{where}: equalize") if "equalize" in entries else None,
        tuple(text(name, f"{where}: equalize_except") for name in listed(entries.get("equalize_except", []))),
    )


def _settings(entries: Mapping[str, Any], where: str) -> Settings:
    return Settings(**{key: checked(key, entries[key], f"{where}: {key}") for key in SETTINGS if key in entries})


def _rule(content: Any, where: str) -> Rule:
    entries = table(content, ("match", "regex", *SETTINGS), where)
    patterns = tuple(text(pattern, f"{where}: match") for pattern in listed(entries.get("match", [])))
    if not patterns and "regex" not in entries:
        raise OptionError(f"{where} needs `match` or `regex` to say which layers it is for")
    settings = _settings(entries, where)
    if not settings.given():
        raise OptionError(f'{where} sets nothing; to leave its layers alone, give it scheme = "unchanged"')
    return Rule(settings, patterns, regex(entries["regex"], f"{where}: regex") if "regex" in entries else None, where)


def _range(content: Any, where: str) -> tuple[str, tuple[float, float]]:
    entries = table(content, ("tensor", "low", "high"), where)
    low, high = (finite_number(entries.get(end), f"{where}: {end}") for end in ("low", "high"))
    if low >= high:
        raise OptionError(f"{where}: low must be below high")
    return text(entries.get("tensor"), f"{where}: tensor"), (low, high)


def _custom_operator(content: Any, where: str) -> CustomOperator:
    entries = table(content, ("name", "weight_inputs", "channel_axis", "hybrid"), where)
    inputs = listed(entries.get("weight_inputs", []))
    if not inputs:
        raise OptionError(f"{where} needs `weight_inputs`: the positions of its weights, counted from 0")
    return CustomOperator(
        text(entries.get("name"), f"{where}: name"),
        tuple(dict.fromkeys(whole_number(position, f"{where}: weight_inputs") for position in inputs)),
        whole_number(entries.get("channel_axis", 0), f"{where}: channel_axis", least=-32),
        truth(entries.get("hybrid", False), f"{where}: hybrid"),
    )


def recipe_content(recipe: Recipe) -> dict[str, Any]:
    """What a file holds for a recipe whose rules have patterns only."""
    targeting = dict(recipe.targeting)
    if "runtime_version" in targeting:
        targeting["runtime_version"] = numbering.name_of(targeting["runtime_version"])
    customs = [
        {"name": c.name, "weight_inputs": list(c.weight_inputs), "channel_axis": c.channel_axis, "hybrid": c.hybrid}
        for c in recipe.custom_operators
    ]
    rules = [{**rule.settings.given(), "match": list(rule.patterns)} for rule in recipe.rules]
    ranges = [{"tensor": label, "low": low, "high": high} for label, (low, high) in recipe.ranges.items()]
    tables = {
        key: value for key, value in (("custom_operators", customs), ("ranges", ranges), ("rules", rules)) if value
    }
    tables |= generated.content(recipe.generated) | generated.members_content(recipe.generated_members)
    stages: dict[str, Any] = {"statistics": recipe.statistics, "equalize": bool(recipe.equalize)}
    stages |= {"equalize_except": recipe.equalize_except} if recipe.equalize_except else {}
    return {"version": VERSION, **recipe.settings.given(), **targeting, **stages, **tables}


def as_toml(content: Mapping[str, Any]) -> str:
    def lines(entries: Mapping[str, Any]) -> list[str]:
        # JSON's strings, numbers and arrays are TOML's too.
        return [f"{key} = {json.dumps(value, ensure_ascii=False, indent=2)}" for key, value in entries.items()]

    result = lines({key: value for key, value in content.items() if not isinstance(value, list)})
    for key, tables in content.items():
        for entries in tables if isinstance(tables, list) else ():
            result += ["", f"[[{key}]]", *lines(entries)]
    return "\n".join(result) + "\n"
