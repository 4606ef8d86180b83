"""The project's tables against the bindings that LiteRT ships, so that a new release shows what is missing."""

import inspect
import re

import pytest
from ai_edge_litert import schema_py_generated as bindings

from tflite_schema import enums
from tflite_schema.tables import SCALARS, TABLES, UNIONS, fields

SOURCE = inspect.getsource(bindings)
KINDS = {"Bool": "bool", "Float32": "f32", "UOffsetTRelative": None}
KINDS |= {f"{word}{bits}": f"{word[0].lower()}{bits}" for word in ("Int", "Uint") for bits in (8, 16, 32, 64)}


def members(enum):
    return {name: value for name, value in vars(enum).items() if isinstance(value, int) and name[0] != "_"}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (enums.Op, "BuiltinOperator"),
        (enums.TensorType, "TensorType"),
        (enums.Padding, "Padding"),
        (enums.Activation, "ActivationFunctionType"),
        (enums.MirrorPadMode, "MirrorPadMode"),
        (enums.DimensionType, "DimensionType"),
    ],
)
def test_enumerations_match(ours, theirs):
    assert {member.name: member.value for member in ours} == members(getattr(bindings, theirs))


@pytest.mark.parametrize("union", UNIONS)
def test_unions_match(union):
    assert {name: tag for tag, name in enumerate(["NONE", *UNIONS[union]])} == members(getattr(bindings, union))


def test_every_table_is_described():
    assert set(re.findall(r"def (\w+)Start\(builder\):", SOURCE)) == set(TABLES)


def test_fields_have_the_same_slots_types_and_defaults():
    pattern = r"def (\w+?)Add([A-Z]\w*)\(builder, \w+\):\s+builder.Prepend(\w+)Slot\((\d+), .*?([-\w.]+)\)\n"
    theirs = {(t, n.lower()): (int(s), KINDS[k], float(d)) for t, n, k, s, d in re.findall(pattern, SOURCE)}
    widths = {(t, n.lower()): int(w) for t, n, w in re.findall(r"def (\w+?)Start(\w+)Vector.*\s+.*?\((\d+),", SOURCE)}
    ours = {}
    for table in TABLES:
        for field in fields(table):
            key = table, field.name.replace("_", "")
            if field.type in UNIONS:
                ours[table, key[1] + "type"] = (field.slot - 1, "u8", 0)
            if not field.name.startswith("deprecated_") or key in theirs:
                ours[key] = (field.slot, field.type if field.is_scalar else None, field.default or 0)
            if field.is_vector and field.type in SCALARS:
                assert widths[key] == (1 if field.type == "bool" else int(field.type[1:]) // 8), key
    assert ours == theirs
