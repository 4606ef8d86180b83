"""An encoder-decoder is run as its application runs it, and judged by its predictions and by its words."""

import json

import jiwer
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import quantizer
from quantize_model.main import cli
from quantizer.data.export import Export
from quantizer.evaluation.transcripts import aligned, words_in
from quantizer.workloads.encoder_decoder.generation import find_generation
from support.decoders import softmax
from support.exports import BANDS, FRAMES, OnOnnxRuntime, TinyWriter, clips, features_of

HEARER, READER = TinyWriter(), TinyWriter(hears=False)
#: With 8-bit activations, a measurement adds the rounding of Arm's kernel, which the runtime here does not have.
ALIKE_EVERYWHERE = {"bits": 4, "scheme": "weight-only", "check": False}


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(8, 128, rng.integers(4, 12)) for _ in range(count)]


def as_text(sources):
    return [" ".join(f"w{token}" for token in source) for source in sources]


def written(writer, logits, source):
    return writer.greedy(lambda tokens: logits(source, tokens)[-1])


def scored(writer, quantized, sources):
    """The mean divergence along the float model's texts, and both models' words, found without the product."""
    nats, before, after = [], [], []
    for source in sources:
        tokens = written(writer, writer.logits, source)
        p, q = (softmax(each(source, tokens[:-1])[len(writer.prompt) - 1 :]) for each in (writer.logits, quantized))
        nats.extend((p * np.log(p / q)).sum(-1))
        before.append(writer.words(tokens))
        after.append(writer.words(written(writer, quantized, source)))
    return np.mean(nats), before, after


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """A folder that hears, clips, and their features. Each reference is the float model's text with one word wrong."""
    root = tmp_path_factory.mktemp("speech")
    folder, sounds = HEARER.export(root / "model"), clips(root / "clips", 24)
    features = {path.name: features_of(path) for path in sorted(sounds.iterdir())}
    texts = {name: HEARER.words(written(HEARER, HEARER.logits, each)) for name, each in features.items()}
    truths = {name: " ".join(["wrong", *text.split()[1:]]) for name, text in texts.items()}
    rows = "".join(f'{name},"{text.upper()}, ..."\n' for name, text in truths.items())
    (sounds / "metadata.csv").write_text(f"file_name,transcription\n{rows}")
    return folder, sounds, list(features.values()), list(truths.values())


def test_divergence_and_error_rates_are_those_of_onnx_runtime(speech, tmp_path):
    folder, sounds, features, truths = speech
    quantizer.quantize(folder, **ALIKE_EVERYWHERE).save(tmp_path / "out")
    report = quantizer.compare(folder, tmp_path / "out", data=sounds)
    kl, before, after = scored(HEARER, OnOnnxRuntime(tmp_path / "out").logits, features)
    expected = {"wer": jiwer.wer(truths, after), "float_wer": jiwer.wer(truths, before)}
    expected |= {"kl": kl, "wer_to_float": jiwer.wer(before, after)}
    assert {name: report.metrics[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert 0 < expected["float_wer"] < expected["wer"] and "perplexity" not in report.metrics
    assert (report.verdict.evidence, report.verdict.quality) == ("measured", "poor") and "wer" in report.poor_metrics

    changed = {f"{at:02}.wav": pair for at, pair in enumerate(zip(before, after, strict=True)) if pair[0] != pair[1]}
    assert 0 < len(report.transcripts) == min(len(changed), 20)
    for each in report.transcripts:
        shown = tuple(
            " ".join(filter(None, side)) for side in zip(*((x.before, x.after) for x in each.runs), strict=True)
        )
        assert shown == changed[each.name]
    assert "<ins>" in report.to_html() and " -> " in str(report).partition("Transcripts that changed")[2]
    assert quantizer.Report.from_json(report.to_json()).transcripts == report.transcripts


@pytest.mark.parametrize("files", [("", "_with_past", "_merged"), ("", "_with_past"), ("",)])
def test_a_model_that_reads_text_is_driven_in_each_layout(tmp_path, files):
    folder, sources = READER.export(tmp_path / "model", files), sentences(12)
    result = quantizer.quantize(folder, eval_data=as_text(sources), **ALIKE_EVERYWHERE)
    quantizer.quantize(READER.export(tmp_path / "whole"), **ALIKE_EVERYWHERE).save(tmp_path / "out")
    kl, before, after = scored(READER, OnOnnxRuntime(tmp_path / "out").logits, sources)
    assert (result.metrics["kl"], result.metrics["wer_to_float"]) == pytest.approx(
        (kl, jiwer.wer(before, after)), rel=1e-3
    )
    assert "wer" not in result.metrics and result.verdict.evidence == "measured"


@pytest.mark.parametrize("engine", ["reference", "litert"])
def test_a_tflite_with_encode_and_decode_signatures_is_one_workload(speech, tmp_path, engine):
    from ai_edge_litert.interpreter import Interpreter

    _, sounds, features, truths = speech
    HEARER.settings(tmp_path)
    (tmp_path / "model.tflite").write_bytes(HEARER.tflite())
    result = quantizer.quantize(
        tmp_path / "model.tflite", eval_data=sounds, bits=4, scheme="weight-only", engine=engine
    )
    interpreter = Interpreter(model_content=result.to_bytes())
    encode, decode = map(interpreter.get_signature_runner, ("encode", "decode"))
    mask = np.where(np.tri(12), 0, -np.inf).astype("f4")[None, None]

    def logits(source, tokens):
        states, ids = encode(args_0=source[None])["output_0"], np.int32([np.pad(tokens, (0, 12 - len(tokens)))])
        return decode(args_0=states, args_1=ids, args_2=mask)["output_0"][0, : len(tokens)]

    kl, _, after = scored(HEARER, logits, features)
    assert (result.metrics["kl"], result.metrics["wer"]) == pytest.approx((kl, jiwer.wer(truths, after)), rel=1e-2)
    assert result.verdict.unjudged == ()


def test_a_tflites_signatures_can_still_be_fed_by_hand(tmp_path):
    rng, model = np.random.default_rng(0), HEARER.tflite()
    features = rng.standard_normal((8, BANDS, FRAMES), "f4")
    steps = {"args_0": rng.standard_normal((8, FRAMES, 64), "f4"), "args_1": rng.integers(0, 128, (8, 12))}
    steps["args_2"] = np.zeros((8, 1, 12, 12), "f4")
    for options in ({"data": features, "signature": "encode"}, {"data": steps}):
        assert "kl" not in quantizer.quantize(model, check=False, **options).metrics
    whole = quantizer.quantize(model, data=features)
    assert whole.metrics["kl"] > 0 and any("which token starts" in each for each in whole.warnings)


@pytest.mark.parametrize("form", ["folder", "tflite"])
def test_calibration_lowers_the_divergence_in_both_halves(speech, tmp_path, form):
    model, sounds, *_ = speech
    if form == "tflite":
        HEARER.settings(tmp_path)
        (model := tmp_path / "model.tflite").write_bytes(HEARER.tflite())
    fresh = clips(tmp_path / "fresh", seed=1)
    plain, fitted = (
        quantizer.quantize(model, bits=4, check=False, eval_data=fresh, **x) for x in ({}, {"data": sounds})
    )
    assert fitted.metrics["kl"] < plain.metrics["kl"] and fitted.snr_db > plain.snr_db + 2
    assert {x.rounding for x in fitted.plan if x.operator in ("MatMul", "FULLY_CONNECTED")} == {"calibrated"}


def test_rounding_suits_the_sound_and_not_its_padding(tmp_path):
    """The padding is large and alike in every frame, so unweighted it would set each layer's scaling."""
    from quantizer.calibration.calibrator import Calibrator
    from quantizer.core.progress import silent
    from quantizer.data.options import SampleOptions
    from quantizer.formats.opening import open_model
    from quantizer.runtimes.engines import Runtime
    from quantizer.workloads.registry import split_samples

    folder, features = HEARER.export(tmp_path / "model"), np.full((8, BANDS, FRAMES), -1, "f4")
    features[:, :, :8] = np.random.default_rng(0).normal(1, 1, (8, BANDS, 8))
    model, runtime = open_model(folder), Runtime()
    samples, _ = split_samples(features, None, model, SampleOptions(export=Export(folder)), runtime)
    first = next(layer.weights[0] for layer in model.layers if layer.weights)
    with runtime.load(model) as executor:
        (found,) = Calibrator(model, executor, samples, silent, runtime).statistics({first: "variance"})
    # Eight frames of sound around 1 and two of padding at -1, where all hundred would give -0.84.
    assert found.hessian.mean.mean() == pytest.approx(0.6, abs=0.1)


def test_a_budget_in_word_error_rate_holds_on_fresh_clips(speech, tmp_path):
    folder, sounds, *_ = speech
    loose, tight = (quantizer.quantize(folder, data=sounds, max_drop=points) for points in (60, 3))
    assert loose.bytes_after < tight.bytes_after
    assert tight.metrics["wer"] - tight.metrics["float_wer"] <= 0.03
    tight.save(tmp_path / "out")
    fresh = list(map(features_of, sorted(clips(tmp_path / "fresh", 24, seed=5).iterdir())))
    kl, before, after = scored(HEARER, OnOnnxRuntime(tmp_path / "out").logits, fresh)
    assert kl < 0.06 and jiwer.wer(before, after) < 0.15


def test_a_few_words_that_survive_by_luck_prove_no_budget(tmp_path):
    folder = READER.export(tmp_path / "model")
    quantizer.quantize(folder, bits=4, check=False).save(tmp_path / "plain")
    sources = sentences(60)
    _, before, after = scored(READER, OnOnnxRuntime(tmp_path / "plain").logits, sources)
    lucky = [source for source, *texts in zip(sources, before, after, strict=True) if texts[0] == texts[1]]
    assert lucky and jiwer.wer(before, after) > 0.2
    result = quantizer.quantize(folder, eval_data=as_text(lucky), max_drop=2)
    assert not any(layer.encoding.bits == 4 for layer in result.plan)


def test_the_gate_fails_on_a_rise_in_word_error_rate(speech, tmp_path):
    folder, sounds, *_ = speech
    quantizer.quantize(folder, bits=4, check=False).save(tmp_path / "out")
    arguments = ["diff", str(folder), str(tmp_path / "out"), "--data", str(sounds), "--max-drop"]
    failed, passed = (CliRunner().invoke(cli, [*arguments, points]) for points in ("1", "99"))
    assert (failed.exit_code, passed.exit_code) == (1, 0) and "Fail: a drop of" in failed.output


@pytest.mark.parametrize("name", ["encoder_model/mix/MatMul", "decoder_model_merged/cross_out/MatMul"])
def test_diff_finds_the_layer_at_fault_in_either_half(speech, tmp_path, name):
    folder, sounds, *_ = speech
    recipe = {"rules": [{"match": [f"{name}*"], "bits": 2}]}
    quantizer.quantize(folder, recipe=recipe, check=False).save(tmp_path / "out")
    worst = quantizer.compare(folder, tmp_path / "out", data=sounds).layers[0]
    assert worst.name == name and worst.error_share > 0.8 and not worst.is_estimated


@pytest.mark.parametrize("writer", [HEARER, READER], ids=["sound", "text"])
def test_without_data_a_ruined_encoder_shows_in_the_decoders_predictions(tmp_path, writer):
    folder = writer.export(tmp_path / "model")
    sound = quantizer.quantize(folder)
    ruined = quantizer.quantize(folder, recipe={"rules": [{"match": ["encoder_model/*"], "bits": 2}]})
    assert (sound.verdict.evidence, sound.verdict.quality, ruined.verdict.quality) == ("estimated", "good", "poor")
    assert ruined.check.kl > 10 * sound.check.kl
    assert ("sounds" if writer.hears else "token") in sound.check.inputs


def test_generated_samples_prove_no_word_error_rate(speech):
    with pytest.raises(quantizer.OptionError, match="encoder-decoders with --data"):
        quantizer.quantize(speech[0], synthetic=True, max_drop=1)


def test_a_decoder_without_its_encoder_asks_for_the_folder(speech):
    verdict = quantizer.quantize(speech[0] / "decoder_model_merged.onnx").verdict
    assert verdict.evidence == "none" and "give the folder that holds both" in verdict.causes[0]


def test_run_writes_each_samples_text(speech, tmp_path):
    folder, sounds, features, _ = speech
    arguments = ["run", str(folder), "--data", str(sounds), "-o", str(tmp_path / "out.npz")]
    assert CliRunner().invoke(cli, arguments, catch_exceptions=False).exit_code == 0
    texts = [" ".join(words_in(text)) for text in np.load(tmp_path / "out.npz")["text"]]
    assert texts == [HEARER.words(written(HEARER, HEARER.logits, each)) for each in features]


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({}, [(1,)]),
        ({"forced_bos_token_id": 0}, [(1,), (0,)]),
        ({"forced_decoder_ids": [[1, 9]], "no_timestamps_token_id": 9}, [(1,), (9,)]),
        ({"lang_to_id": {"<|en|>": 4, "<|de|>": 5}, "task_to_id": {"transcribe": 7}}, [(1,), (4, 5), (7,)]),
        (
            {
                "lang_to_id": {"<|en|>": 4, "<|de|>": 5},
                "task_to_id": {"translate": 6},
                "language": "de",
                "task": "translate",
            },
            [(1,), (5,), (6,)],
        ),
    ],
)
def test_the_prompt_follows_the_settings(tmp_path, settings, prompt):
    (tmp_path / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": 1, **settings}))
    assert list(find_generation(Export(tmp_path), None, 10).prompt) == prompt


def test_another_models_settings_are_refused(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"decoder_start_token_id": 50258}')
    with pytest.raises(quantizer.DataError, match="not this model's: they name token 50258"):
        find_generation(Export(tmp_path), None, 10)


def test_words_ignore_case_and_punctuation_in_any_script():
    assert words_in("Don\N{RIGHT SINGLE QUOTATION MARK}t STOP -- now!") == ["don't", "stop", "now"]
    assert words_in("नमस्ते दुनिया।") == ["नमस्ते", "दुनिया"]
    assert words_in("你好。ok") == ["你", "好", "ok"]


@given(st.lists(st.sampled_from("abc"), max_size=8), st.lists(st.sampled_from("abc"), max_size=8))
def test_an_alignment_holds_both_texts_whole(before, after):
    runs = list(aligned(before, after))
    assert [x for run, _ in runs for x in run] == before and [x for _, run in runs for x in run] == after
