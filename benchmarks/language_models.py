"""SmolLM2-135M beside litert-quantizer, and the memory that a decoder of a billion weights takes. Linux only.

uv run python benchmarks/language_models.py WORK_DIR [accuracy] [peer] [billion]
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness import HERE, Cost, Workshop, print_table, run_tables, timed, timed_with_children

BLOCKS, TEXT = ("--bits", "4", "--granularity", "block"), ("--data", "calibration.txt")
JOBS = [
    (),
    TEXT,
    (*BLOCKS, "--rounding", "nearest"),
    (*BLOCKS, "--no-check"),
    BLOCKS,
    (*BLOCKS, *TEXT),
    ("--bits", "4", *TEXT),
    ("--max-kl", "0.05", *TEXT),
]
#: Its GPTQ is left out: on this model it needs more than 23 GiB.
PEER_RECIPES = ["dynamic_wi8_afp32", "dynamic_wi4b32_afp32", "dynamic_wi4c_hr_afp32"]
COLUMNS = ["MB", "KL", "perplexity", "top-1 agreement", "tokens a second over float's", "time and memory"]
#: The shape of Llama 3.2 1B with a smaller vocabulary, and random weights.
BILLION = {
    "width": 2048,
    "hidden": 8192,
    "depth": 14,
    "heads": 32,
    "vocabulary": 32768,
    "cache": 256,
    "prefills": [128],
}


def smollm2(shop: Workshop, suffix: str) -> Path:
    if not (shop.folder / "smollm2.litertlm").exists():
        subprocess.run(["uv", "run", "--script", HERE / "build_language_model.py", shop.folder], check=True)
    return shop.folder / f"smollm2.{suffix}"


def scored(shop: Workshop, path: Path, cost: Cost) -> tuple[object, ...]:
    command = ["uv", "run", "--script", HERE / "score_language_model.py", smollm2(shop, "tflite"), path]
    score = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    speed = score["tokens_per_second"] / score["float_tokens_per_second"]
    return f"{score['bytes'] / 1e6:.1f}", score["kl"], score["perplexity"], score["top1"], f"{speed:.2f}", cost


def ours(shop: Workshop, model: Path, options: Sequence[object]) -> tuple[Path, Cost]:
    out = shop.out.with_suffix(model.suffix)
    located = [shop.folder / each if each == TEXT[1] else each for each in options]
    return out, timed_with_children([shop.ours / "quantize-model", model, "-o", out, *located])


def accuracy(shop: Workshop) -> None:
    rows = ((f"`{' '.join(job)}`", *scored(shop, *ours(shop, smollm2(shop, "litertlm"), job))) for job in JOBS)
    print_table(["options", *COLUMNS], rows)


def peer(shop: Workshop) -> None:
    def rows() -> Iterator[tuple[object, ...]]:
        for recipe in PEER_RECIPES:
            folder = shop.folder / f"peer-{recipe}"
            command = [shop.peer / "litert-quantizer", "--model_file", smollm2(shop, "tflite"), "--recipe", recipe]
            cost = timed([*command, "--output_dir", folder, "--overwrite_outputs"])
            yield f"`{recipe}`", *scored(shop, next(folder.glob("*.tflite")), cost)

    print_table(["the peer's recipe", *COLUMNS], rows())


def billion(shop: Workshop) -> None:
    model, tokens = shop.folder / "billion.tflite", shop.folder / "billion.npy"
    if not model.exists():
        subprocess.run([sys.executable, __file__, "--build", model, tokens], check=True)
    out, cost = ours(shop, model, [*BLOCKS, "--data", tokens])
    print_table(
        ["float MB", "MB", "time and memory"], [(model.stat().st_size // 10**6, out.stat().st_size // 10**6, cost)]
    )


def build_billion(model: Path, tokens: Path) -> None:
    """In a process of its own, since it holds all the weights."""
    sys.path.insert(0, str(HERE.parent / "tests"))
    import numpy as np

    from support.decoders import TinyDecoder

    TinyDecoder(**BILLION).save_tflite(model)
    np.save(tokens, np.random.default_rng(0).integers(1, BILLION["vocabulary"], 8192))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--build"]:
        build_billion(*map(Path, sys.argv[2:]))
    else:
        run_tables(__doc__, accuracy, peer, billion)
