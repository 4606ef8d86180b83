"""ONNX models, beside onnxruntime.quantization.quantize_dynamic at its best settings in the same run.

uv run --with huggingface_hub --with safetensors python benchmarks/onnx_peer.py WORK_DIR [minilm] [resnet18] [piper]

A NAME.onnx that is not in WORK_DIR is downloaded. Times and memory are those of whole processes.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import corpus
from harness import HERE, print_table, timed

PEER_SETTINGS = [
    "per_channel=False",
    "per_channel=True",
    "per_channel=True, reduce_range=True",
    "per_channel=True, weight_type=QuantType.QUInt8",
]
# Our options for each model. Those that end in --data are given its calibration samples.
JOBS = {
    "minilm": [[], ["--scheme", "weight-only"], ["--min-snr", "28", "--data"]],
    "resnet18": [[], ["--scheme", "int8", "--data"]],
    "piper": [[]],
}
REPEATS = 3


def peer_command(model: Path, output: Path, settings: str) -> list[object]:
    script = f"import sys; from onnxruntime.quantization import *; quantize_dynamic(*sys.argv[1:], {settings})"
    return [sys.executable, "-c", script, model, output]


def score(folder: Path, name: str, outputs: list[Path]) -> list[dict[str, float]]:
    command = [sys.executable, HERE / "onnx_score.py", folder / f"{name}.evaluation", folder / f"{name}.onnx", *outputs]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def rows(folder: Path, name: str) -> Iterator[tuple[object, ...]]:
    if why := corpus.skipped(name):
        yield name, why
        return
    subprocess.run([sys.executable, HERE / "onnx_models.py", folder, name], check=True)
    model = folder / f"{name}.onnx"
    outputs = [folder / f"{name}.peer{number}.onnx" for number in range(len(PEER_SETTINGS))]
    costs = [timed(peer_command(model, *each)) for each in zip(outputs, PEER_SETTINGS, strict=True)]
    titles = [f"quantize_dynamic, `{settings}`" for settings in PEER_SETTINGS]
    for number, options in enumerate(JOBS[name]):
        data = [folder / f"{name}.calibration"] if "--data" in options else []
        outputs.append(folder / f"{name}.ours{number}.onnx")
        command = [Path(sys.executable).with_name("quantize-model"), model, "-o", outputs[-1], *options, *data]
        costs.append(timed(command, 1 if data else REPEATS))
        titles.append(f"`{' '.join(['quantize-model', *options])}`")
    scores = score(folder, name, outputs)
    best = max(range(len(PEER_SETTINGS)), key=lambda number: scores[number]["snr"])
    for number in (best, *range(len(PEER_SETTINGS), len(outputs))):
        size, snr, latency = (scores[number][key] for key in ("size", "snr", "latency"))
        yield corpus.title(name), titles[number], f"{size:.3f}", f"{snr:.1f}", f"{latency:.2f}", costs[number]


if __name__ == "__main__":
    work = Path(sys.argv[1])
    work.mkdir(parents=True, exist_ok=True)
    header = ("model", "tool", "size", "dB", "latency", "to quantize")
    print_table(header, (row for name in sys.argv[2:] or JOBS for row in rows(work, name)))
