"""Size and accuracy on stock LiteRT, as yardstick.py scores them.

uv run python benchmarks/accuracy.py WORK_DIR [--peer] [int8] [int4] [snr30] [budgets] [full-integer] [MODEL...]

With --peer each table gets a column for litert-quantizer: the most accurate of its algorithms that works.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import corpus
from harness import HERE, Workshop, print_table

DATA = "--data"
NEAR_SMALLEST = 1.25
MODELS = """anomaly resnet8 vww iris_landmark face_detection_short_range face_landmark hand_landmark_lite
    palm_detection_lite selfie_segmentation pose_detection resnet18 minilm mnist_lstm""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Table:
    models: Sequence[str]
    columns: Sequence[str]  # our options
    peer_recipes: Sequence[str] = ()


TABLES = {
    "int8": Table(
        MODELS, ("--rounding nearest --no-check", "--no-check", DATA), ("dynamic_wi8_afp32", "dynamic_wi8_afp32:OCTAV")
    ),
    "int4": Table(
        ("anomaly", "resnet8", "vww", "resnet18", "minilm"),
        ("--bits 4 --no-check", f"--bits 4 {DATA}"),
        ("dynamic_wi4_afp32", "dynamic_wi4_afp32:OCTAV", "dynamic_wi4_afp32:GPTQ", "dynamic_wi4b32_afp32"),
    ),
    "snr30": Table(MODELS, (f"--min-snr 30 {DATA}",)),
    "full-integer": Table(MODELS, (f"--scheme int8 {DATA}",), ("static_wi8_ai8", "static_wi8_ai8:OCTAV")),
}


#: One model each, at the edge of what it can give.
BUDGETS = {
    "anomaly": "--min-snr 35",
    "resnet8": "--min-snr 20",
    "vww": "--max-size 230kB",
    "resnet18": "--min-snr 22",
    "minilm": "--min-snr 28",
}


def score(shop: Workshop, name: str, command: Sequence[object]) -> dict[str, float] | None:
    """`command` writes `shop.out`. None if it fails, or if LiteRT does not run what it wrote."""
    try:
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        found: dict[str, float] = json.loads(shop.yardstick("score", name, shop.model(name), shop.out))
    except subprocess.CalledProcessError:
        return None
    return found


def cell(found: dict[str, float] | None) -> str:
    if found is None:
        return "fails"
    return f"{found['size_ratio']:.3f}, {found['snr_db']:.1f} dB" + (
        f", {found['top1']:.1%}" if "top1" in found else ""
    )


def most_accurate(scores: Sequence[dict[str, float]]) -> dict[str, float] | None:
    """Of those near the smallest, since a recipe that does not suit a model leaves most of it in float."""
    limit = NEAR_SMALLEST * min((found["size_ratio"] for found in scores), default=0)
    return max((x for x in scores if x["size_ratio"] <= limit), key=lambda found: found["snr_db"], default=None)


def cells(shop: Workshop, table: Table, name: str, with_peer: bool) -> Iterator[str]:
    model, out = shop.model(name), shop.out
    if with_peer:
        script = [shop.peer / "python", HERE / "peer.py", model, out]
        scores = (score(shop, name, [*script, recipe, shop.samples(name)]) for recipe in table.peer_recipes)
        yield cell(most_accurate(list(filter(None, scores))))
    for options in table.columns:
        data = [shop.samples(name)] if options.endswith(DATA) else []
        yield cell(score(shop, name, [shop.ours / "quantize-model", model, "-o", out, *options.split(), *data]))


def print_budgets(shop: Workshop, models: Sequence[str]) -> None:
    def row(name: str) -> tuple[str, ...]:
        return f"`{BUDGETS[name]}`", *cells(shop, Table([name], [f"{BUDGETS[name]} {DATA}"]), name, False)

    print_table(("model", "budget", "result"), corpus.rows((name for name in BUDGETS if name in models), row))


if __name__ == "__main__":
    chosen = [word for word in sys.argv[2:] if word not in ("--peer", *MODELS)] or [*TABLES, "budgets"]
    models = [word for word in sys.argv[2:] if word in MODELS] or MODELS
    if len(sys.argv) < 2 or not set(chosen) <= {*TABLES, "budgets"}:
        sys.exit(__doc__)
    workshop = Workshop(Path(sys.argv[1]))
    for each in (TABLES[key] for key in chosen if key in TABLES):
        has_peer = "--peer" in sys.argv and bool(each.peer_recipes)
        titles = ("model", *["litert-quantizer"] * has_peer, *(f"`{x}`" if x else "default" for x in each.columns))
        names = (name for name in each.models if name in models)
        print_table(titles, corpus.rows(names, partial(cells, workshop, each, with_peer=has_peer)))
    if "budgets" in chosen:
        print_budgets(workshop, models)
