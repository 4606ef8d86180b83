"""Measuring decoders by KL divergence, and searching by it."""

import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, rel_entr

import quantizer
from quantize_model.main import cli
from quantizer.numerics.divergence import BROKEN_NATS, divergences
from support import bundles, onnx_graphs
from support.decoders import TinyDecoder, softmax
from support.networks import FASHION_MODEL, FASHION_SAMPLES
from tflite_schema.writer import to_bytes

TINY = TinyDecoder(prefills=(16,))
MODEL, WINDOW = TINY.tflite(), 16 + 32 + 1
TEXT, FRESH = TINY.write(16 * WINDOW), TINY.write(6 * WINDOW, seed=1)
INT4 = {"bits": 4, "rounding": "nearest"}


def on_litert(model, tokens):
    """The logits of one window, by LiteRT's own interface."""
    prefill, decode = map(Interpreter(model_content=model).get_signature_runner, ("prefill_16", "decode"))

    def feeds(start, stop):
        places = np.arange(start, stop, dtype=np.int32)
        mask = np.where(np.arange(TINY.cache) <= places[:, None], 0, -np.inf).astype(np.float32)
        return {"tokens": tokens[None, start:stop], "input_pos": places, "mask": mask[None, None]}

    empty = {name: np.zeros(x["shape"], np.float32) for name, x in decode.get_input_details().items() if "kv" in name}
    cache, rows = prefill(**feeds(0, 16), **empty), []
    for at in range(16, len(tokens) - 1):
        cache = decode(**feeds(at, at + 1), **cache)
        rows.append(cache.pop("logits").ravel())
    return np.array(rows)


def true_kl(model, window):
    return rel_entr(softmax(TINY.logits(window)[16:-1]), softmax(on_litert(model, window))).sum(-1).mean()


def true_metrics(model, text):
    windows = text.reshape(-1, WINDOW)
    before = softmax(np.array([TINY.logits(each)[16:-1] for each in windows]))
    after = softmax(np.array([on_litert(model, each) for each in windows]))
    kl = rel_entr(before, after).sum(-1).mean(-1)
    perplexities = (np.exp(-np.log(np.take_along_axis(x, windows[:, 17:, None], -1)).mean()) for x in (before, after))
    return {
        "kl": kl.mean(),
        "kl_error": kl.std(ddof=1) / len(kl) ** 0.5,
        "top1": (before.argmax(-1) == after.argmax(-1)).mean(),
        **dict(zip(("float_perplexity", "perplexity"), perplexities, strict=True)),
    }


@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), size=st.floats(0, 3), shift=st.floats(-100, 100))
def test_divergence_is_that_of_the_probabilities(seed, size, shift):
    first, noise = np.random.default_rng(seed).standard_normal((2, 3, 20))
    first[:, 0] = -np.inf
    expected = rel_entr(*(np.exp(log_softmax(x, -1)) for x in (first, first + size * noise))).sum(-1)
    np.testing.assert_allclose(divergences(first, first + size * noise + shift), expected, atol=1e-10)
    assert divergences(first, first * np.nan).tolist() == divergences(first, noise[:, 1:]).tolist() == [BROKEN_NATS] * 3


@pytest.fixture(scope="module")
def int4():
    return quantizer.quantize(MODEL, data=TEXT, eval_data=FRESH, engine="litert", **INT4)


def test_the_figures_are_those_of_the_real_runtime(int4):
    true = true_metrics(int4.to_bytes(), FRESH)
    # So few windows can agree by chance, so their own scatter is only the least that is stated.
    assert 0.999 * true["kl_error"] <= int4.metrics["kl_error"] < 0.2 * true["kl"]
    assert int4.metrics == pytest.approx(true | {"kl_error": int4.metrics["kl_error"]}, rel=1e-3)
    assert [(output.name, output.tokens) for output in int4.outputs] == [("logits", 6 * 32)]
    assert json.loads(int4.to_json())["metrics"] == int4.metrics
    assert len(int4.warnings) == 1 and "poor: a KL divergence" in int4.warnings[0]


def test_the_report_shows_the_tokens_that_changed_most(int4):
    report = int4.report
    assert report.engine == "litert" and quantizer.Report.from_json(report.to_json()) == report
    windows = FRESH.reshape(-1, WINDOW)
    logits = [(TINY.logits(each)[16:-1], on_litert(int4.to_bytes(), each)) for each in windows]
    kl = np.array([rel_entr(softmax(before), softmax(after)).sum(-1) for before, after in logits])
    window, step = np.unravel_index(kl.argmax(), kl.shape)
    passage = report.passages[0]
    assert passage.worst.kl == pytest.approx(kl.max(), rel=1e-3)
    assert passage.before_worst.split()[-1] == str(windows[window, 16 + step])
    guesses = passage.worst.float_guess, passage.worst.guess
    assert [int(guess.text) for guess in guesses] == [each[step].argmax() for each in logits[window]]
    ranked = [layer.name for layer in report.layers if layer.error_share]
    assert len(ranked) == 12 and all(layer.encoding and layer.bytes_saved >= 0 for layer in report.layers)


def test_a_named_engine_is_kept(int4):
    report = quantizer.compare(MODEL, int4.to_bytes(), data=FRESH[:WINDOW], engine="reference")
    assert report.engine == "reference"
    assert report.kl == pytest.approx(true_kl(int4.to_bytes(), FRESH[:WINDOW]), rel=0.05)


def test_a_kl_budget_holds_on_fresh_text(int4):
    result = quantizer.quantize(MODEL, data=TEXT, max_kl=0.1, rounding="nearest")
    assert result.metrics["kl"] <= 0.1 and true_metrics(result.to_bytes(), FRESH)["kl"] < 0.11
    assert int4.bytes_after < result.bytes_after < quantizer.quantize(MODEL, check=False).bytes_after
    assert result.to_dict()["curve"]["min_value"] == pytest.approx(10)
    with pytest.raises(quantizer.BudgetError, match="the best model has a KL divergence of"):
        quantizer.quantize(
            MODEL, data=TEXT[:100], max_kl=0.01, max_size=result.bytes_after, rounding="nearest", engine="reference"
        )


@pytest.mark.parametrize("form", [{}, {"cache": False}])
def test_onnx_decoders(form):
    model = TINY.onnx(**form)
    text = FRESH[:161]
    result = quantizer.quantize(model, eval_data=text, scheme="weight-only", threads=1, **INT4)
    feeds = {"input_ids": text[None].astype(int), "attention_mask": np.ones((1, 161), int)}
    feeds["position_ids"] = np.arange(161)[None]
    feeds |= {x.name: np.zeros((1, TINY.heads, 0, TINY.head), "f4") for x in model.graph.input if "past" in x.name}
    after = onnx_graphs.run(result.to_bytes(), feeds)[0][0]
    kl = rel_entr(softmax(TINY.logits(text)), softmax(after)).sum(-1)[128:-1].mean()
    assert result.metrics["kl"] == pytest.approx(kl, rel=1e-3)


def test_without_data_the_check_goes_by_the_logits():
    good, poor = quantizer.quantize(MODEL), quantizer.quantize(MODEL, bits=2, rounding="balanced")
    for result in (good, poor):
        assert 0.6 < result.check.kl / true_metrics(result.to_bytes(), FRESH)["kl"] < 1.6
        assert result.snr_db is None and not result.check.repaired
    assert not good.warnings and "poor on texts that the float model wrote" in poor.warnings[0]
    assert max(layer.encoding.bits for layer in poor.plan if layer.encoding.has_integer_weights) < 8


def test_a_head_that_8_bit_activations_ruin_is_repaired():
    tiny = TinyDecoder(depth=1, prefills=(16,))
    tiny.weights["norm"][0] *= 1000
    tiny.weights["table"][:, 0] = 0
    result = quantizer.quantize(tiny.tflite())
    assert result.check.repaired and result.check.kl < 0.01 < 0.25 < result.check.kl_before
    assert [layer.name for layer in result.plan if "raised" in layer.reason and "FULLY" in layer.operator] == [
        "decode/head"
    ]
    asked = quantizer.quantize(tiny.tflite(), scheme="hybrid")
    assert asked.verdict.quality == "poor" and not any("raised" in layer.reason for layer in asked.plan)


def test_a_decoder_that_cannot_be_driven_is_not_called_good():
    graph = TINY.graph()
    graph.signatures[0].outputs[0] = "unknown", graph.signatures[0].outputs[0][1]
    graph.signatures[1].outputs[1] = "unknown", graph.signatures[1].outputs[1][1]
    verdict = quantizer.quantize(to_bytes(graph)).verdict
    assert (verdict.evidence, verdict.quality) == ("none", "unknown") and "cannot be run on text" in verdict.causes[0]
    with pytest.raises(quantizer.ModelError, match="cannot be run on text"):
        quantizer.quantize(to_bytes(graph), data=TEXT)


def test_synthetic_text_is_seeded_and_likely(tmp_path):
    model = TinyDecoder(depth=1, prefills=(4,), cache=7).tflite()
    first = quantizer.quantize(model, synthetic=True, max_kl=0.05, engine="reference")
    assert 0 < first.check.kl < 0.05 and first.snr_db is None
    first.save_recipe(tmp_path / "recipe.toml")
    again = quantizer.quantize(model, recipe=tmp_path / "recipe.toml", check=False, engine="reference")
    assert again.to_bytes() == first.to_bytes()
    report = quantizer.compare(model, first.to_bytes(), engine="reference")
    assert report.samples.is_random and report.metrics["float_perplexity"] < TINY.vocabulary / 10


def test_a_full_integer_decoder_is_warned_of():
    result = quantizer.quantize(TINY.onnx(), data=TEXT[:400], scheme="int8", threads=1)
    assert any("wrong at later positions" in warning for warning in result.warnings)


def test_wrong_uses_are_named():
    for options, cause in (
        ({"max_kl": 0}, "above 0"),
        ({"max_kl": 0.1}, "need samples"),
        ({"data": TEXT, "metric": "cosine"}, "judged by output 'logits'"),
        ({"data": TEXT, "max_drop": 1}, "use --max-kl"),
    ):
        with pytest.raises(quantizer.OptionError, match=cause):
            quantizer.quantize(MODEL, **options)
    with pytest.raises(quantizer.OptionError, match="predicts the next token"):
        quantizer.quantize(FASHION_MODEL, data=FASHION_SAMPLES, max_kl=0.1)
    noise = np.random.default_rng(0).integers(256, size=WINDOW)
    assert "tokenizer is the model's own" in quantizer.quantize(MODEL, eval_data=noise).warnings[0]


def test_the_commands_on_a_bundle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = TINY.tokenizer().replace('"w2', '"<b>\\u001b2').encode()
    (tmp_path / "m.litertlm").write_bytes(bundles.litertlm({"prefill_decode": MODEL}, tokenizer=tokenizer))
    (tmp_path / "t.txt").write_text(TINY.text(4 * WINDOW + 9).replace("w2", "<b>\x1b2"))

    def run(line):
        done = CliRunner().invoke(cli, line.split(), catch_exceptions=False)
        return done.exit_code, done.output

    status, summary = run("m.litertlm -o q.litertlm --data t.txt --bits 4 --rounding nearest")
    assert status == 0 and "Measured on 32 tokens in 1 passage" in summary and "Perplexity" in summary
    status, text = run("diff m.litertlm q.litertlm --data t.txt --max-kl 0.01 --html r.html --engine litert")
    assert status == 1 and "is over the allowed 0.01" in text and "Most changed" in text and "\x1b2" not in text
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;\\x1b2" in page and "<b>\\x1b" not in page and "Engine: litert" in page
    assert run("run m.litertlm --data t.txt -o out.npz")[0] == 0
    with np.load("out.npz") as out:
        np.testing.assert_allclose(out["logits"], [TINY.logits(x)[16:-1] for x in out["tokens"]], atol=2e-3)
        assert out["tokens"].shape == (4, WINDOW)
