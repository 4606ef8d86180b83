"""What a run without data gives and costs: the check, its repair and --synthetic, scored on real samples.

uv run python benchmarks/no_data.py WORK_DIR [default] [synthetic] [speed]
"""

import json
from collections.abc import Iterator

from harness import Workshop, print_table, run_tables, timed

from accuracy import MODELS, cell, score
from speed import cached, ours

RANGES = {"resnet8": "0,255", "vww": "0,1", "resnet18": "0,255"}
SYNTHETIC = ("--scheme int8", "--bits 4", "--min-snr 20")
SOUND = (
    "resnet8",
    "resnet18",
    "minilm",
    "palm_detection_lite",
    "wide",
    "deep10",
)  # which need no repair, or are too large to check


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
    rows = ((name, scored(shop, name, "--no-check")[0], *scored(shop, name), ours(shop, name)) for name in MODELS)
    print_table(("model", "`--no-check`", "default", "its check, dB", "its time"), rows)


def synthetic(shop: Workshop) -> None:
    def rows() -> Iterator[tuple[str, ...]]:
        for options in SYNTHETIC:
            for name, pixels in RANGES.items():
                real, _ = scored(shop, name, *options.split(), "--data", shop.samples(name))
                generated = scored(shop, name, *options.split(), "--synthetic", "--image-range", pixels)
                yield name, f"`{options}`", real, *generated

    print_table(("model", "options", "`--data`", "`--synthetic`", "its own figure, dB"), rows())


def speed(shop: Workshop) -> None:
    def rows() -> Iterator[tuple[object, ...]]:
        for name in SOUND:
            model, repeats = cached(shop.model(name)), 1 if name == "deep10" else 3
            command = [shop.peer / "litert-quantizer", "--model_file", model, "--recipe", "dynamic_wi8_afp32"]
            peer = timed([*command, "--output_dir", shop.folder / "peer-out", "--overwrite_outputs"], repeats)
            yield name, peer, ours(shop, name, "--no-check", repeats=repeats), ours(shop, name, repeats=repeats)

    (shop.folder / "peer-out").mkdir(exist_ok=True)
    print_table(("model", "litert-quantizer", "`--no-check`", "default"), rows())


if __name__ == "__main__":
    run_tables(__doc__, default, synthetic, speed)
