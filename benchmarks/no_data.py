"""What a run without data gives and costs: the check, its repair and --synthetic, scored on real samples.

uv run python benchmarks/no_data.py WORK_DIR [default] [synthetic] [speed]
"""

import json
from functools import partial

import corpus
from accuracy import MODELS, cell, score
from harness import Workshop, print_table, run_tables
from speed import beside_peer

RANGES = {"resnet8": "0,255", "vww": "0,1", "resnet18": "0,255"}
SYNTHETIC = ("--scheme int8", "--bits 4", "--min-snr 20")
#: The fourth is near the default's floor, and the third and the last are repaired.
TIMED = ("resnet8", "resnet18", "minilm", "palm_detection_lite", "hand_landmark_lite")


def scored(shop: Workshop, name: str, *options: object) -> tuple[str, str]:
    """The yardstick's figures, and the check's."""
    told = shop.folder / "result.json"
    found = score(
        shop, name, [shop.ours / "quantize-model", shop.model(name), "-o", shop.out, "--json", told, *options]
    )
    check = json.loads(told.read_text())["check"] if found else None
    if not check:
        return cell(found), ""
    return cell(found), f"{check['snr_db']:.1f}" + (f", from {check['snr_db_before']:.1f}" if check["repaired"] else "")


def default(shop: Workshop) -> None:
    rows = corpus.rows(MODELS, lambda x: (scored(shop, x, "--no-check")[0], *scored(shop, x)))
    print_table(("model", "`--no-check`", "default", "its check, dB"), rows)


def synthetic(shop: Workshop) -> None:
    def cells(options: str, name: str) -> tuple[str, ...]:
        real, _ = scored(shop, name, *options.split(), "--data", shop.samples(name))
        return f"`{options}`", real, *scored(shop, name, *options.split(), "--synthetic", "--image-range", RANGES[name])

    rows = (row for options in SYNTHETIC for row in corpus.rows(RANGES, partial(cells, options)))
    print_table(("model", "options", "`--data`", "`--synthetic`", "its own figure, dB"), rows)


def speed(shop: Workshop) -> None:
    rows = corpus.rows(TIMED, lambda name: beside_peer(shop, name, 3, ["--no-check"], []), with_data=False)
    print_table(("model", "litert-quantizer", "`--no-check`", "default"), rows)


if __name__ == "__main__":
    run_tables(__doc__, default, synthetic, speed)
