"""docs/operators.md says what the tables say. Run this file to write its table afresh."""

import textwrap
from pathlib import Path

import quantizer.runtimes.interpreter.kernels  # noqa: F401
from quantizer.runtimes.interpreter.registry import KERNELS
from quantizer.targets.tflite import firmware, npu
from quantizer.targets.tflite.operators import FLOAT, OPERATORS, facts_for
from tflite_schema.enums import Op

PAGE = Path(__file__).parents[4] / "docs" / "operators.md"
HEAD = """\
| operators | weights | int8 | int16x8 | TFLite Micro | Ethos-U |
| --- | --- | --- | --- | --- | --- |
"""
SCHEMES = {8: "int8", 16: "int16x8"}


def cells(code):
    facts = facts_for(code)
    weights, integer = facts.weights, facts.integer
    stored = "" if not weights else "hybrid" if weights.hybrid else "weight-only"
    forms = ["yes" if integer and integer.version(w) else "" for w in (8, 16)]
    forms[0] += "".join(f", int{bits}" for bits in (integer.packed if integer else ()))
    widths = [w for w in facts.micro or () if w == FLOAT or (integer and integer.version(w))]
    micro = ", ".join({**SCHEMES, FLOAT: "float" if integer else "as it is"}[w] for w in widths)
    micro = "as it is" if code in firmware.CUSTOM_METHODS else micro
    on_npu = [w for w in npu.WIDTHS.get(code, ()) if w != FLOAT and integer and integer.version(w)]
    name = code if isinstance(code, str) else Op(code).name
    return name, stored, *forms, micro, ", ".join(SCHEMES[w] for w in on_npu)


def table():
    """An operator that is never quantized would have an empty row, so those are only listed."""
    rows = sorted(map(cells, KERNELS))
    lists = {
        "These have no quantized form, and TFLite Micro runs them as they are": ("", "", "", "as it is", ""),
        "These have no quantized form, and TFLite Micro has no kernel for them": ("",) * 5,
    }
    kinds = dict.fromkeys(x[1:] for x in rows if x[1:] not in lists.values())
    grouped = ((", ".join(x[0] for x in rows if x[1:] == kind), *kind) for kind in kinds)
    text = HEAD + "".join(f"| {' | '.join(x)} |\n".replace("  ", " ") for x in grouped)
    for lead, rest in lists.items():
        text += "\n" + textwrap.fill(f"{lead}: {', '.join(x[0] for x in rows if x[1:] == rest)}.", 120) + "\n"
    return text


def test_the_page_matches_the_operator_table_and_the_interpreter():
    assert OPERATORS.keys() <= KERNELS.keys(), "the page says that the interpreter runs them all"
    assert PAGE.read_text().endswith(table()), f"run {Path(__file__).name} to bring it up to date"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEAD)[0] + table())
