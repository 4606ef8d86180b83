"""Text and token ids as samples."""

import io
import json

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from quantizer import DataError, OptionError
from quantizer.data.options import SampleOptions
from quantizer.data.tokenizers import open_tokenizer
from quantizer.formats.opening import open_model
from quantizer.workloads.registry import load_samples
from support import bundles, onnx_graphs
from support.decoders import START, TinyDecoder, text_samples

TINY = TinyDecoder(depth=1)
MODEL = open_model(TINY.tflite())
IDS = np.random.default_rng(0).integers(1, 256, 600)
WORDS = [f"w{n}" for n in IDS]


@pytest.fixture
def tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").write_text(TINY.tokenizer())
    return tmp_path / "tokenizer.json"


def read(data, model=MODEL, **options):
    return load_samples(data, model, SampleOptions(**options))


def tokens(samples):
    return np.concatenate([sample.tokens for sample in samples]).tolist()


def passages(samples):
    return {tuple(sample.tokens[at : at + 16]) for sample in samples for at in range(len(sample.tokens) - 15)}


def test_every_form_of_a_text_gives_the_same_tokens(tmp_path, tokenizer):
    halves = " ".join(WORDS[:300]), " ".join(WORDS[300:])
    records = {"text": halves[0], "id": "w9"}, {"messages": [{"role": "user", "content": halves[1]}]}
    files = {
        "plain.txt": "\n".join(halves),
        "windows.TXT": "\ufeff" + "\r\n".join(halves) + "\r\n",
        "records.jsonl": "\n\n".join(map(json.dumps, records)),
        "folder/2.txt": halves[0],
        "folder/10.jsonl": json.dumps(halves[1]),
        "folder/README.txt": "w3 w4",
    }
    (tmp_path / "folder").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_bytes(content.encode())
    padded = np.pad(IDS.reshape(6, -1), ((0, 0), (0, 3)))
    np.savez(tmp_path / "ids.npz", input_ids=padded, attention_mask=padded > 0)
    paths = [tmp_path / name for name in (*list(files)[:3], "folder", "ids.npz")]
    for data in (*paths, list(halves), IDS, IDS.reshape(4, -1).astype(np.uint8)):
        assert tokens(read(data, tokenizer=tokenizer)) == IDS.tolist()


def test_each_window_begins_with_the_start_token(tmp_path):
    (tmp_path / "tokenizer.json").write_text(TINY.tokenizer(starts=True))
    start = {"start_token": {"token_str": "<s>"}}
    bundle = bundles.litertlm({"prefill_decode": TINY.tflite()}, tokenizer=TINY.tokenizer().encode(), **start)
    for model, options in ((MODEL, {"tokenizer": tmp_path}), (open_model(bundle), {})):
        assert [each for each in tokens(read([" ".join(WORDS)], model, **options)) if each != START] == IDS.tolist()
        for samples in text_samples(model, [" ".join(WORDS)], **options):
            assert all(sample.tokens[0] == START and START not in sample.tokens[1:] for sample in samples)


def test_sentencepiece(tmp_path):
    stored = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS), model_writer=stored, vocab_size=40, model_type="bpe", minloglevel=3
    )
    (tmp_path / "any name").write_bytes(stored.getvalue())
    found = open_tokenizer(SampleOptions(tokenizer=tmp_path / "any name"), MODEL)
    ids = sentencepiece.SentencePieceProcessor(model_proto=stored.getvalue()).encode("w12 w7", add_bos=True)
    assert [*found.before, *found.encode("w12 w7")] == ids
    assert "".join(found.spelled(ids)) == "w12 w7"


@settings(max_examples=15, deadline=None, derandomize=True)
@given(count=st.integers(130, 1500), repeated=st.integers(0, 300))
def test_prompts_cover_the_text_that_is_not_held_out(count, repeated):
    ids = np.random.default_rng(count).integers(1, 256, count)
    calibration, held = text_samples(MODEL, np.r_[ids, ids[: min(repeated, count // 4)]])
    assert passages(calibration).isdisjoint(passages(held))
    prompts = np.concatenate([sample.tokens[: calibration.workload.decoder.prompt] for sample in calibration])
    assert len(prompts) + len(tokens(held)) >= count - 16
    assert set(prompts) | set(tokens(held)) == set(ids)


def test_evaluation_text_is_taken_out_of_the_calibration_text():
    data = read(IDS)
    calibration, held = data.workload.split(data, read(IDS[100:230]), False)
    assert tokens(held) == IDS[100:230].tolist() and passages(calibration).isdisjoint(passages(held))
    calibration, held = data.workload.split(data, read(IDS), False)
    assert "repeats --data" in calibration.warnings[0] and passages(calibration).isdisjoint(passages(held))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "only 0 token"),
        ("a.txt", b"w1 w2 w3 w4 w5 w6", "too short"),
        ("a.txt", b"w1 w2 w3 " * 400, "repeats itself"),
        ("a.txt", "w1 w2".encode("utf-16"), "not UTF-8"),
        ("a.txt", "w1 w2".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'"w1"\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", b'{"n": 3}', "line 1 holds no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_refused_with_its_cause(tmp_path, tokenizer, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        text_samples(MODEL, tmp_path / name, tokenizer=tokenizer)


def test_a_missing_or_wrong_tokenizer_is_named(tmp_path):
    (text := tmp_path / "a.txt").write_text("w1 w2 w300 w4")
    (larger := tmp_path / "larger.json").write_text(TinyDecoder(vocabulary=400).tokenizer())
    for path, cause in ((None, "give --tokenizer"), (text, "is not a Hugging Face"), (larger, "gives token 300")):
        with pytest.raises(DataError, match=cause):
            read(text, tokenizer=path)
    with pytest.raises(OptionError, match="cannot read"):
        read(text, tokenizer=tmp_path / "absent.json")


def test_an_encoder_gets_a_sample_for_each_line(tmp_path):
    (tmp_path / "tokenizer.json").write_text(TINY.tokenizer(starts=True))
    (tmp_path / "a.txt").write_text("w5 w6\n\nw1 w2 w3 w4 w5 w6 w7\n")
    feeds = {name: np.zeros((1, 5), np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")}
    nodes = [onnx_graphs.node("Gather", ["table", "input_ids"], ["y"])]
    fixed = open_model(onnx_graphs.model(nodes, feeds, table=onnx_graphs.normal(256, 8)))
    first, second = read(tmp_path / "a.txt", fixed, tokenizer=tmp_path)
    assert {name: values.tolist() for name, values in first.feeds.items()} == {
        "input_ids": [[START, 5, 6, 0, 0]],
        "attention_mask": [[1, 1, 1, 0, 0]],
        "token_type_ids": [[0] * 5],
    }
    assert (second.name, second.feeds["input_ids"].tolist()) == ("a.txt:3", [[START, 1, 2, 3, 4]])
    free = open_model(TINY.onnx(cache=False, causal=False))
    assert [x.feeds["position_ids"].shape for x in read(tmp_path / "a.txt", free, tokenizer=tmp_path)] == [
        (1, 3),
        (1, 8),
    ]


@pytest.mark.parametrize("model", [MODEL, open_model(TINY.onnx(cache=False, causal=False))], ids=["decoder", "encoder"])
@pytest.mark.parametrize("words", [{}, {"a": 0}], ids=["without a", "with a"])
def test_a_tokenizer_without_its_unknown_token_reads_the_words_that_it_has(tmp_path, model, words):
    settings = json.loads(TINY.tokenizer())
    settings["model"] |= {"unk_token": "[UNK]", "vocab": {f"w{n}": n for n in range(1, 256)} | words}
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(settings))
    assert list(read([" ".join(WORDS)], model, tokenizer=path))
    with pytest.raises(DataError, match=r"tokenizer\.json cannot encode the text: .*(?i:unk)"):
        list(read([" ".join(["stranger", *WORDS])], model, tokenizer=path))
