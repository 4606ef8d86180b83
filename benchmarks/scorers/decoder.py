"""Score a language model, as a .tflite or in a .litertlm, on LiteRT.

In each of 8 windows spread over the text, 128 tokens go through prefill and the next 64 through decode, so 512
predictions are scored. tokenizer.json lies beside the float model.
"""

import io
import sys
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from litert_lm_builder import litertlm_peek
from tokenizers import Tokenizer

from benchmarks.scorers.figures import Array, divergence, log_softmax, report

WINDOWS, PREFILL, DECODE = 8, 128, 64


def load(path: Path) -> Interpreter:
    if path.suffix != ".litertlm":
        return Interpreter(model_path=str(path), num_threads=1)
    header = litertlm_peek.read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
    sections = map(header.Objects, range(header.ObjectsLength()))
    section = next(s for s in sections if litertlm_peek.get_model_type(s) == "tf_lite_prefill_decode")
    with path.open("rb") as file:
        file.seek(section.BeginOffset())
        return Interpreter(model_content=file.read(section.EndOffset() - section.BeginOffset()), num_threads=1)


def predict(path: Path, windows: Array) -> tuple[Array, float]:
    """Return the logits after each decoded token, by window and step, and the median seconds of a step."""
    prefill, decode = map(load(path).get_signature_runner, (f"prefill_{PREFILL}", "decode"))
    inputs = decode.get_input_details()
    slots = np.arange(inputs["mask"]["shape"][-1])

    def feed(window: Array, start: int, stop: int) -> dict[str, Array]:
        positions = np.arange(start, stop, dtype=np.int32)
        mask = np.where(slots <= positions[:, None], 0, -np.inf).astype(np.float32)
        return {"tokens": window[None, start:stop], "input_pos": positions, "mask": mask[None, None]}

    empty = {name: np.zeros(x["shape"], x["dtype"]) for name, x in inputs.items() if name.startswith("kv_cache")}
    rows, seconds = [], []
    for window in windows:
        cache = prefill(**feed(window, 0, PREFILL), **empty)
        for position in range(PREFILL, PREFILL + DECODE):
            started = time.thread_time()
            cache = decode(**feed(window, position, position + 1), **cache)
            seconds.append(time.thread_time() - started)
            rows.append(cache.pop("logits").ravel())
    return np.reshape(rows, (len(windows), DECODE, -1)), float(np.median(seconds))


def score(float_path: Path, quantized_path: Path, text: Path) -> dict[str, float]:
    tokenizer = Tokenizer.from_file(str(float_path.with_name("tokenizer.json")))
    tokens = np.array(tokenizer.encode(text.read_text(encoding="utf-8")).ids, np.int32)
    windows = np.stack([part[: PREFILL + DECODE + 1] for part in np.array_split(tokens, WINDOWS)])
    if not (cache := Path(f"{float_path.name}.outputs.npy")).exists():
        np.save(cache, predict(float_path, windows)[0])
    expected, float_seconds = np.load(cache), predict(float_path, windows[:1])[1]
    actual, seconds = predict(quantized_path, windows)

    def perplexity(logits: Array) -> float:
        return float(np.exp(-np.take_along_axis(log_softmax(logits), windows[:, PREFILL + 1 :, None], -1).mean()))

    return {
        "kl": divergence(expected, actual).mean(),
        "float_perplexity": perplexity(expected),
        "perplexity": perplexity(actual),
        "time_ratio": seconds / float_seconds,
    }


if __name__ == "__main__":
    report(score(*map(Path, sys.argv[1:])))
