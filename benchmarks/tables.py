"""The tables of the docs. A job is run because one of them shows it."""

from collections.abc import Sequence
from itertools import product

from benchmarks import cells
from benchmarks.cells import Cell, Show, Table, code
from benchmarks.corpus import MEDIAPIPE
from benchmarks.jobs import Job, Race
from benchmarks.models import LANDMARKERS, MOBILE, UNSEEN
from benchmarks.tools import LITERT, LLAMA_CPP, NNCF, ONNXRUNTIME, OURS

_PUBLISHED = [f"{x}.tflite" for x in ("anomaly", "resnet8", "vww", "mnist_lstm", *MEDIAPIPE, "resnet18", "minilm")]
_FLOAT16 = set(MEDIAPIPE) - {"iris_landmark"}
_INT8, _INT4, _BLOCKS = "--scheme int8 --data", "--bits 4 --data", "--bits 4 --granularity block --data"
_MICRO = "--target micro --input-type int8 --output-type int8 --data"
Jobs = Sequence[Job]


def _ours(model: str, options: str = "") -> Jobs:
    return [Job(model, options)]


def _best(model: str, tool: str, *settings: str) -> Jobs:
    return [Job(model, each, tool) for each in settings]


def _cells(jobs: Sequence[Job | Race], *shows: Show) -> list[Cell]:
    return [Cell(jobs, show) for show in shows]


def _name(model: str) -> str:
    name = model.removesuffix(".tflite")
    return f"{name}\\*" if name in _FLOAT16 else name


def _hybrid(model: str) -> Jobs:
    return _best(model, LITERT, "dynamic_wi8_afp32", "dynamic_wi8_afp32:OCTAV")


def _int4(model: str) -> Jobs:
    recipes = "dynamic_wi4_afp32", "dynamic_wi4_afp32:OCTAV", "dynamic_wi4_afp32:GPTQ --data", "dynamic_wi4b32_afp32"
    return _best(model, LITERT, *recipes)


def _integer(model: str) -> Jobs:
    return _best(model, LITERT, "static_wi8_ai8 --data", "static_wi8_ai8:OCTAV --data")


def _dynamic(model: str) -> Jobs:
    return _best(model, ONNXRUNTIME, "dynamic", "dynamic per_channel", "dynamic per_channel uint8")


def _by_tool(*rows: Jobs) -> Table:
    """Return a row for each tool's result. A model is named in the first of its rows."""
    shows = cells.settings, cells.megabytes, cells.accuracy, cells.time, cells.cpu
    named = [at == 0 or jobs[0].model != rows[at - 1][0].model for at, jobs in enumerate(rows)]
    firsts = (
        Cell(jobs, lambda x, name=jobs[0].model: f"{name}: {cells.in_float(x)}") if is_named else ""
        for jobs, is_named in zip(rows, named, strict=True)
    )
    body = [[first, jobs[0].tool, *_cells(jobs, *shows)] for first, jobs in zip(firsts, rows, strict=True)]
    return Table(["model, in float", "tool", "options", "size", "accuracy", "time", "CPU"], body)


def _passes(model: str, options: str, turns: int = 1) -> list[str | Cell]:
    shows: Sequence[Show] = (
        lambda x: f"{x['seconds'] / x['rival_seconds']:.1f}",
        lambda x: f"{x['cpu_seconds'] / x['rival_seconds']:.1f}",
        lambda x: f"{x['seconds']:.0f} s, {x['mebibytes']:,.0f} MiB",
    )
    return [_name(model), code(options), *_cells([Race(model, options, turns)], *shows)]


def _plain_run(model: str, turns: int) -> list[str | Cell]:
    shows: Sequence[Show] = (
        lambda x: f"{x['rival_seconds']:.2f} s, {x['rival_mebibytes']:,.0f} MiB",
        lambda x: f"{x['seconds']:.2f} s, {x['mebibytes']:,.0f} MiB",
        lambda x: f"{x['rival_seconds'] / x['seconds']:.1f}",
    )
    return [model, *_cells([Race(f"{model}.tflite", "--no-check", turns, LITERT)], *shows)]


_PERCENTILES = (f"static method=Percentile percentile={x} --data" for x in (99.9, 99.99))
_STATIC = "static method=MinMax --data", *_PERCENTILES, "static method=Percentile percentile=99.9 float_nodes=5 --data"
_SMALL = "mobilenetv3_small.onnx"
MOBILENET = (
    _ours(_SMALL, _INT8),
    _best(
        _SMALL,
        NNCF,
        *(
            f"static preset={x} accurate_bias float_nodes={n} --data"
            for x, n in product(("mixed", "performance"), (0, 5))
        ),
    ),
    _best(_SMALL, ONNXRUNTIME, *_STATIC),
)
SMOLLM2 = (
    _ours("smollm2"),
    _ours("smollm2", _BLOCKS),
    _best("smollm2", LLAMA_CPP, "IQ4_NL --pure --data"),
    _best("smollm2", LLAMA_CPP, "IQ4_NL --token-embedding-type=q8_0 --data"),
    _best("smollm2", LLAMA_CPP, "Q4_K_M --data"),
    _best("smollm2", NNCF, "int4 group=32 awq scale_estimation --data"),
    _best("smollm2", ONNXRUNTIME, "nbits=k_quant", "nbits=default"),
)
_WHISPER = _ours("whisper-tiny", "--data --max-drop 1")

TABLES = {
    "headline": Table(
        ["model, in float", "options", OURS, "the nearest peer"],
        [
            [
                Cell(ours, lambda x, title=title: f"{title}: {cells.in_float(x)}"),
                Cell(ours, cells.settings),
                Cell(ours, lambda x: f"**{cells.megabytes(x)}, {cells.task(x) or cells.error(x)}**"),
                Cell(
                    peer,
                    lambda x, tool=peer[0].tool: f"{tool}: {cells.megabytes(x)}, {cells.task(x) or cells.error(x)}",
                ),
            ]
            for title, ours, peer in (
                ("ResNet-18", _ours("resnet18.tflite", _INT4), _int4("resnet18.tflite")),
                ("MobileNetV3-Small", *MOBILENET[:2]),
                ("Whisper-tiny", _WHISPER, _dynamic("whisper-tiny")),
                ("SmolLM2-135M", *SMOLLM2[1:3]),
            )
        ],
    ),
    "hybrid": Table(
        ["model", LITERT, "no options", "its verdict", "`--data`", "`--data --min-snr 30`"],
        [
            [
                _name(x),
                Cell(_hybrid(x), cells.brief),
                *_cells(_ours(x), cells.brief, cells.claim),
                *(Cell(_ours(x, options), cells.brief) for options in ("--data", "--data --min-snr 30")),
            ]
            for x in _PUBLISHED
        ],
    ),
    "int4": Table(
        ["model", LITERT, "`--bits 4 --no-check`", code(_INT4), "time"],
        [
            [
                _name(x),
                Cell(_int4(x), cells.scored),
                Cell(_ours(x, "--bits 4 --no-check"), cells.scored),
                *_cells(_ours(x, _INT4), cells.scored, cells.time),
            ]
            for x in (f"{name}.tflite" for name in ("anomaly", "resnet8", "vww", "resnet18", "minilm"))
        ],
    ),
    "full-integer": Table(
        ["model", LITERT, code(_INT8), "time"],
        [
            [_name(x), Cell(_integer(x), cells.scored), *_cells(_ours(x, _INT8), cells.scored, cells.time)]
            for x in (*_PUBLISHED, *(f"{name}.tflite" for name in MOBILE))
        ],
    ),
    "onnx": _by_tool(
        *MOBILENET,
        _ours("minilm.onnx"),
        _ours("minilm.onnx", "--no-check"),
        _dynamic("minilm.onnx"),
    ),
    "language-model": _by_tool(
        *SMOLLM2,
        _ours("smollm2.litertlm"),
        _ours("smollm2.litertlm", _BLOCKS),
        *(_best("smollm2.tflite", LITERT, recipe) for recipe in ("dynamic_wi8_afp32", "dynamic_wi4b32_afp32")),
    ),
    "folders": _by_tool(
        _ours("whisper-tiny"),
        _WHISPER,
        _ours("whisper-tiny", "--data --max-kl 0.03"),
        _ours("whisper-tiny", _BLOCKS),
        _dynamic("whisper-tiny"),
        _ours("t5-small"),
        _ours("sst2"),
        _ours("sst2", "--data --max-drop 2"),
        _dynamic("sst2"),
        _ours("sst2-fused"),
        *(_ours("dinov2-small", options) for options in ("", "--data", _INT8)),
        _dynamic("dinov2-small"),
    ),
    "unseen": Table(
        ["model, in float", "size", "its verdict", "fresh samples"],
        [
            [
                Cell(_ours(x.name), lambda y, name=x.name: f"{name}: {cells.in_float(y)}"),
                *_cells(_ours(x.name), cells.ratio, cells.claim, cells.accuracy),
            ]
            for x in UNSEEN
        ],
    ),
    "tasks": Table(
        ["bundle", "size", "found again", "newly found", "points moved"],
        [
            [
                x,
                *_cells(
                    _ours(x),
                    cells.ratio,
                    "{found_again} of {found}".format_map,
                    "{newly_found}".format_map,
                    "{moved:.1%}".format_map,
                ),
            ]
            for x in LANDMARKERS
        ],
    ),
    "gpu": Table(
        ["model", "on the CPU", "on the GPU", "operators left to the CPU"],
        [
            [
                _name(x),
                *_cells(
                    [Job(x, "--target gpu", also="gpu")],
                    "{cpu_snr_db:.1f} dB".format_map,
                    "{gpu_snr_db:.1f} dB".format_map,
                    "{operators_on_cpu}".format_map,
                ),
            ]
            for x in ("resnet8.tflite", "vww.tflite", "face_landmark.tflite", "minilm.tflite")
        ],
    ),
    "micro": Table(
        ["model", "result", "arena reported", "smallest that loads"],
        [
            [
                _name(x),
                *_cells(
                    [Job(x, _MICRO, also="arena")],
                    cells.scored,
                    "{claimed_arena:,}".format_map,
                    "{smallest_arena:,}".format_map,
                ),
            ]
            for x in _PUBLISHED[:4]
        ],
    ),
    "plain-runs": Table(
        ["model", LITERT, "`--no-check`", "times faster"],
        [
            *(_plain_run(x, 15) for x in ("resnet8", "resnet18", "minilm")),
            *(_plain_run(x, 3) for x in ("wide", "huge", "deep10")),
        ],
    ),
    "passes": Table(
        ["model", "command", "passes", "in CPU time", "time and memory"],
        [
            *(
                _passes("whisper_encoder.tflite", x)
                for x in ("diff --data --no-layers", "diff --data", "--data --min-snr 25")
            ),
            *(
                _passes("resnet18.tflite", x)
                for x in ("--data", _INT4, "--data --min-snr 22", "run --data --engine reference")
            ),
        ],
    ),
}
