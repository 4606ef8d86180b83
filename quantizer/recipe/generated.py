"""The keys of a recipe that say which generated samples calibrate it."""

from collections.abc import Mapping
from typing import Any

from quantizer.core.errors import OptionError
from quantizer.recipe.rules import Generated, finite_number, truth, whole_number
from quantizer.recipe.table import listed, table, text

KEYS = ("generated_samples", "generated_black", "generated_white", "generated_fits_weights")
MEMBERS = "generated_members"
MAX_SAMPLES = 4096


def read(entries: Mapping[str, Any], where: str) -> Generated | None:
    if entries.keys().isdisjoint(KEYS):
        return None
    count = whole_number(entries.get(KEYS[0]), f"{where}: {KEYS[0]}", 1)
    if count > MAX_SAMPLES:
        raise OptionError(f"{where}: {KEYS[0]} is over the limit of {MAX_SAMPLES:,}")
    black, white = (
        tuple(finite_number(x, f"{where}: {key}") for x in listed(entries.get(key, []))) for key in KEYS[1:3]
    )
    if len(black) != len(white) or (black and black == white):
        raise OptionError(f"{where}: {KEYS[1]} and {KEYS[2]} must differ, and have as many values as each other")
    return Generated(count, black, white, truth(entries.get(KEYS[3], True), f"{where}: {KEYS[3]}"))


def read_members(entries: Mapping[str, Any], where: str) -> dict[str, Generated]:
    where = f"{where}: {MEMBERS}"
    tables = [table(each, ("member", *KEYS), where) for each in listed(entries.get(MEMBERS, []))]
    return {text(each.get("member"), f"{where}: member"): found for each in tables if (found := read(each, where))}


def members_content(members: Mapping[str, Generated]) -> dict[str, Any]:
    return {MEMBERS: [{"member": name, **content(each)} for name, each in members.items()]} if members else {}


def content(generated: Generated | None) -> dict[str, Any]:
    if generated is None:
        return {}
    values = generated.samples, generated.black, generated.white
    entries = {key: value for key, value in zip(KEYS, values, strict=False) if value}
    return entries if generated.fits_weights else entries | {KEYS[3]: False}
