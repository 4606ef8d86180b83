"""Score a model folder on ONNX Runtime, for the task that its settings show.

speech        greedy transcripts of the clips in DATA: word error rates, and KL along the float model's tokens
text to text  the same, without references, for English to German on the reviews
decoder       KL over 8 windows of 192 tokens of the text in DATA, and over the last 64 of each
encoder       the worst output's SNR on reviews, photos or clips, and a classifier of reviews' top-1 accuracy

Bytes count the files that an application loads: model.onnx, or the encoder and the merged decoder.
"""

import csv
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import soundfile
from PIL import Image

from benchmarks.scorers.figures import Array, divergence, report, top1, worst_snr_db
from benchmarks.scorers.runtimes import onnx_session

os.environ["TRANSFORMERS_VERBOSITY"] = "error"
import transformers

_MOST_TOKENS, _WINDOWS, _WINDOW, _LAST = 64, 8, 192, 64
_TRANSLATED, _PHOTOS, _CLIPS, _REVIEWS, _UNLABELLED_REVIEWS = 48, 48, 12, 300, 150


class Folder:
    """The models of a folder, with the bytes of those that were loaded and the time that they have run."""

    def __init__(self, path: Path) -> None:
        self.path, self.bytes, self.seconds, self._sessions = path, 0, 0.0, dict[str, Any]()

    def run(self, name: str, **feeds: Array | None) -> dict[str, Array]:
        if name not in self._sessions:
            self._sessions[name] = onnx_session(self.path / f"{name}.onnx")
            self.bytes += sum(part.stat().st_size for part in self.path.glob(f"{name}.onnx*"))
        session = self._sessions[name]
        for port in session.get_inputs():
            if port.name.startswith("past_key_values"):
                feeds.setdefault(port.name, np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32))
        started = time.process_time()
        values = session.run(None, {port.name: feeds[port.name] for port in session.get_inputs()})
        self.seconds += time.process_time() - started
        return dict(zip((port.name for port in session.get_outputs()), values, strict=True))


def rows_of(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def generate(
    folder: Folder,
    encoded: Mapping[str, Any],
    prompt: list[int],
    settings: Mapping[str, Any],
    forced: Sequence[int] = (),
) -> tuple[list[int], Array]:
    """Return greedy tokens, or else the forced ones, and the logits of each step."""
    feeds, tokens, rows = dict(encoded), list[int](), []
    for step in range(len(forced) or _MOST_TOKENS):
        ids = np.int64([tokens[-1:] or prompt])
        positions = np.arange(len(prompt) + step)[-ids.shape[1] :]
        own = {"input_ids": ids, "cache_position": positions, "use_cache_branch": np.array([step > 0])}
        out = folder.run("decoder_model_merged", **feeds, **own)
        rows.append(out.pop("logits")[0, -1])
        feeds |= {k.replace("present", "past_key_values"): v for k, v in out.items() if not step or "decoder" in k}
        allowed = rows[-1].copy()
        allowed[settings.get("suppress_tokens", [])] = -np.inf
        allowed[[] if step else settings.get("begin_suppress_tokens", [])] = -np.inf
        tokens.append(forced[step] if forced else int(allowed.argmax()))
        if tokens[-1] == settings["eos_token_id"]:
            break
    return tokens, np.stack(rows)


def sounds(old: Folder, data: Path) -> Iterator[Mapping[str, Array]]:
    prepare = transformers.AutoFeatureExtractor.from_pretrained(old.path)
    for clip in rows_of(data / "metadata.csv"):
        yield prepare(soundfile.read(data / clip["file_name"])[0], sampling_rate=16000, return_tensors="np")


def words(text: str) -> str:
    return " ".join(re.findall(r"[\w']+", text.lower())) or "nothing"


def sequences(old: Folder, new: Folder, data: Path) -> dict[str, float]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(old.path)
    settings = json.loads((old.path / "generation_config.json").read_text())
    prompt, references = [settings["decoder_start_token_id"]], []
    if data.is_dir():
        prompt += tokenizer.convert_tokens_to_ids(["<|en|>", "<|transcribe|>", "<|notimestamps|>"])
        samples, references = (
            list(sounds(old, data)),
            [words(x["transcription"]) for x in rows_of(data / "metadata.csv")],
        )
    else:
        tasks = (f"translate English to German: {row['sentence']}" for row in rows_of(data)[:_TRANSLATED])
        samples = [tokenizer(task, return_tensors="np") for task in tasks]

    def encode(folder: Folder, sample: Mapping[str, Array]) -> dict[str, Any]:
        states = folder.run("encoder_model", **sample)["last_hidden_state"]
        return {"encoder_hidden_states": states, "encoder_attention_mask": sample.get("attention_mask")}

    before, after, kl = [], [], []
    for sample in samples:
        tokens, expected = generate(old, encode(old, sample), prompt, settings)
        own, actual = generate(new, encoded := encode(new, sample), prompt, settings, tokens)
        if not np.array_equal(expected.argmax(-1), actual.argmax(-1)):
            seconds = new.seconds
            own, new.seconds = generate(new, encoded, prompt, settings)[0], seconds
        kl.extend(divergence(expected, actual))
        before.append(words(tokenizer.decode(tokens, skip_special_tokens=True)))
        after.append(words(tokenizer.decode(own, skip_special_tokens=True)))
    rates = {"float_wer": jiwer.wer(references, before), "wer": jiwer.wer(references, after)} if references else {}
    return {"kl": np.mean(kl), "wer_to_float": jiwer.wer(before, after), **rates}


def decoder(old: Folder, new: Folder, data: Path) -> dict[str, float]:
    tokenizer, kl = transformers.AutoTokenizer.from_pretrained(old.path), []
    others = {"attention_mask": np.ones((1, _WINDOW), np.int64), "position_ids": np.arange(_WINDOW)[None]}
    for part in np.array_split(np.int64(tokenizer(data.read_text(encoding="utf-8")).input_ids), _WINDOWS):
        kl.append(divergence(*(x.run("model", input_ids=part[None, :_WINDOW], **others)["logits"] for x in (old, new))))
    return {"kl": np.mean(kl), "kl_last_64": np.mean(np.array(kl)[..., -_LAST:])}


def encoder(old: Folder, new: Folder, data: Path) -> dict[str, float]:
    labels = []
    if data.is_file():
        tokenizer = transformers.AutoTokenizer.from_pretrained(old.path)
        is_labelled = "POSITIVE" in json.loads((old.path / "config.json").read_text()).get("label2id", ())
        rows = rows_of(data)[: _REVIEWS if is_labelled else _UNLABELLED_REVIEWS]
        samples = [tokenizer(row["sentence"], return_tensors="np") for row in rows]
        labels = [int(row["label"]) for row in rows if is_labelled]
    elif (data / "metadata.csv").exists():
        samples = list(sounds(old, data))[:_CLIPS]
    else:
        prepare = transformers.AutoImageProcessor.from_pretrained(old.path)
        samples = [prepare(Image.open(path), return_tensors="np") for path in sorted(data.iterdir())[:_PHOTOS]]
    turns = ([list(folder.run("model", **sample).values()) for folder in (old, new)] for sample in samples)
    expected, actual = zip(*turns, strict=True)
    figures = {"snr_db": worst_snr_db(expected, actual)}
    if labels:
        figures |= {"float_top1": top1((x[0] for x in expected), labels), "top1": top1((x[0] for x in actual), labels)}
    return figures


def score(float_path: Path, quantized_path: Path, data: Path) -> dict[str, float]:
    old, new = Folder(float_path), Folder(quantized_path)
    if (float_path / "encoder_model.onnx").exists():
        figures = sequences(old, new, data)
    else:
        figures = (decoder if (float_path / "generation_config.json").exists() else encoder)(old, new, data)
    return {"bytes": new.bytes, "float_bytes": old.bytes, "time_ratio": new.seconds / old.seconds, **figures}


if __name__ == "__main__":
    report(score(*map(Path, sys.argv[1:])))
