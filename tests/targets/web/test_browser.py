"""What `--target web` and `wasm` write, in Chromium: on wasm and on both of onnxruntime-web's WebGPU backends."""

import json

import numpy as np
import onnx
import pytest

import quantizer
from quantizer.formats.opening import open_model
from support import browser as browsers
from support import litert
from support.layers import layer_model
from support.onnx_graphs import large_floats, model, node, normal, operators, quantized, run, snr

IDS = np.int64([[3, 0, 39, 7]])


def picture_model():
    window = {"dilations": [1, 1], "strides": [1, 1], "pads": [1] * 4, "kernel_shape": [3, 3]}  # jsep needs them all
    nodes = [
        node("Conv", ["x", "w", "b"], ["c"], "conv", **window),
        node("Conv", ["c", "d"], ["e"], "depthwise", group=128, **window),
        node("ConvTranspose", ["e", "t"], ["f"], "up", **window),
        node("Flatten", ["f"], ["g"]),
        node("Gemm", ["g", "v", "o"], ["h"], "gemm", transB=1),
        node("MatMul", ["g", "one"], ["z"], "one output"),
    ]
    weights = {"w": normal(128, 8, 3, 3), "d": normal(128, 1, 3, 3), "t": normal(128, 32, 3, 3), "b": normal(128)}
    weights |= {"v": normal(37, 1152), "o": normal(37), "one": normal(1152, 1)}
    return model(nodes, feeds := {"x": normal(1, 8, 6, 6)}, ("h", "z"), **weights), feeds


def text_model(opset=17):
    nodes = [
        node("Gather", ["words", "x"], ["e"], "table"),
        node("MatMul", ["e", "w"], ["h"], "dense"),
        node("Gather", ["kinds", "x"], ["k"], "second table"),
        node("Add", ["h", "k"], ["s"]),
        node("Transpose", ["words"], ["head"]),
        node("MatMul", ["s", "head"], ["y"], "tied head"),
    ]
    weights = {"words": normal(300, 192), "w": normal(192, 192) / 14, "kinds": normal(40, 192)}
    return model(nodes, {"x": IDS}, opset=opset, **weights), {"x": IDS}


MODELS = {"pictures": picture_model, "text": text_model, "text in opset 11": lambda: text_model(11)}
OPTIONS = {
    "default": {},
    "per tensor": {"granularity": "tensor"},
    "8-bit blocks": {"granularity": "block"},
    "float16": {"scheme": "float16"},
    "4 bits": {"bits": 4},
    "4 bits, rotated": {"bits": 4, "rotation": "hadamard"},
    "4 bits in long blocks": {"bits": 4, "block_size": 64, "scheme": "weight-only"},
    "2 bits": {"bits": 2},
}


@pytest.fixture(scope="module")
def browser():
    with browsers.opened() as opened:
        yield opened


def agreement(written, feeds, found):
    return snr(np.concatenate([each.reshape(-1) for each in run(written, feeds)]), np.concatenate(found.outputs[0]))


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("kind", MODELS)
def test_it_is_right_everywhere_and_every_weight_stays_on_webgpu(browser, kind, option):
    source, feeds = MODELS[kind]()
    result, written = quantized(source, target="web", **OPTIONS[option])
    for provider in browsers.PROVIDERS:
        found = browser.onnx(result.to_bytes(), [feeds], provider)
        # Each kernel for narrow weights rounds the activations in its own way.
        assert agreement(written, feeds, found) > (30 if "bits" in OPTIONS[option] else 90), provider
        if provider != "wasm":
            assert {each.partition(" ")[0] for each in found.on_cpu} <= {"Shape", "Concat"}, provider


@pytest.mark.parametrize("option", ["default", "float16", "8-bit blocks"])
@pytest.mark.parametrize("kind", ["pictures", "text"])
def test_the_form_for_wasm_is_right_there(browser, kind, option):
    source, feeds = MODELS[kind]()
    result, written = quantized(source, target="wasm", **OPTIONS[option])
    assert agreement(written, feeds, browser.onnx(result.to_bytes(), [feeds], "wasm")) > 40


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"scheme": "float16"}], ids=str)
@pytest.mark.parametrize("name", ["dense", "conv", "depthwise", "embedding"])
def test_a_tflite_model_is_right_in_litert_js(browser, name, options):
    source = layer_model(name)
    written, inputs = (
        quantizer.quantize(source, target="web", check=False, **options).to_bytes(),
        litert.random_inputs(source),
    )
    for accelerator in ("wasm", "webgpu"):
        found = browser.tflite(written, [inputs], accelerator)
        assert litert.snr(litert.run(written, inputs)[0].reshape(-1), found.outputs[0][0]) > 35 and not found.on_cpu


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("kind", MODELS)
def test_each_form_is_small_and_is_read_back(kind, option):
    source, feeds = MODELS[kind]()
    result, written = quantized(source, target="web", **OPTIONS[option])
    assert not set(large_floats(written.graph)) & {each.name for each in source.graph.initializer}
    assert [layer.name for layer in open_model(result.to_bytes()).layers if layer.weights] == [
        x.name for x in result.plan
    ]
    least = {2: 4, 4: 14}.get(OPTIONS[option].get("bits"), 35)
    assert all(row.weight_snr_db > least for row in quantizer.compare(source, result.to_bytes(), data=[feeds]).layers)


def test_dense_weights_stay_codes_in_memory_and_the_cost_on_wasm_is_given(tmp_path):
    from support.onnx_graphs import session

    result, written = quantized(text_model()[0], target="web")
    session(written, tmp_path / "loaded.onnx")
    loaded = onnx.load(tmp_path / "loaded.onnx")
    assert not large_floats(loaded.graph) and "MatMulNBits" not in operators(loaded)
    assert result.latency.timed_on == "wasm" and result.latency.ratio > 1


def test_a_long_graph_for_wasm_hides_the_shapes_that_slow_its_loading(browser):
    nodes = [node("Neg", [f"h{at}"], [f"h{at + 1}"]) for at in range(2000)]
    nodes = [node("MatMul", ["x", "w"], ["h0"], "dense"), *nodes, node("Relu", ["h2000"], ["y"])]
    source = model(nodes, feeds := {"x": normal(2, 3, 256)}, w=normal(256, 256))
    result = quantizer.quantize(source, target="wasm", check=False)
    assert "Compress" in operators(onnx.load_from_string(result.to_bytes()))
    assert agreement(source, feeds, browser.onnx(result.to_bytes(), [feeds], "wasm")) > 35
    assert quantizer.compare(source, result.to_bytes(), data=[feeds]).layers[0].output_snr_db > 35


def test_full_integer_is_refused_for_onnx():
    source, feeds = picture_model()
    with pytest.raises(quantizer.OptionError, match="older WebGPU backend"):
        quantizer.quantize(source, target="web", scheme="int8", data=[feeds])


@pytest.fixture
def export(tmp_path):
    """A text classifier, as optimum lays it out."""
    words = {word: at for at, word in enumerate(["[UNK]", *"abcdefghij"])}
    nodes = [
        node("Gather", ["words", "input_ids"], ["e"]),
        node("MatMul", ["e", "w"], ["h"]),
        node("ReduceMean", ["h"], ["m"], axes=[1], keepdims=0),
        node("MatMul", ["m", "v"], ["logits"]),
    ]
    weights = {"words": normal(200, 128), "w": normal(128, 512) / 11, "v": normal(512, 2) / 20}
    built = model(nodes, {"input_ids": IDS, "attention_mask": IDS}, ["logits"], **weights)
    for port in built.graph.input:
        port.type.tensor_type.shape.dim[1].dim_param = "length"
    tokenizer = dict.fromkeys(("normalizer", "post_processor", "decoder")) | {"added_tokens": []}
    tokenizer |= {"pre_tokenizer": {"type": "Whitespace"}, "model": {"type": "WordPiece", "vocab": words}}
    tokenizer["model"] |= {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 9}
    config = {"model_type": "distilbert", "id2label": {"0": "no", "1": "yes"}}
    config["transformers.js_config"] = {"use_external_data_format": True}
    (folder := tmp_path / "export").mkdir()
    onnx.save(built, folder / "model.onnx")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "model.safetensors").write_bytes(b"float weights")
    for name, content in (("config", config), ("tokenizer", tokenizer), ("tokenizer_config", {"pad_token": "[UNK]"})):
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(("options", "on_gpu"), [({}, "model_int8.onnx"), ({"bits": 4}, "model_q4.onnx")], ids=str)
def test_a_folder_gets_a_file_for_each_device(export, tmp_path, options, on_gpu):
    result = quantizer.quantize(export, target="web", **options)
    result.save(out := tmp_path / "out")
    files = {path.name: operators(onnx.load(path)) for path in (out / "onnx").iterdir()}
    assert files.keys() == {on_gpu, "model_quantized.onnx"} and not (out / "model.safetensors").exists()
    assert "MatMulInteger" in files["model_quantized.onnx"] and "MatMulInteger" not in files[on_gpu]
    assert result.bytes_after == (out / "onnx" / on_gpu).stat().st_size
    assert any(note.startswith("model on wasm: ") for note in result.notes)
    assert json.loads((out / "tokenizer_config.json").read_text())["chat_template"] == "{{ messages }}"
    assert "use_external_data_format" not in (out / "config.json").read_text()
    assert "use_external_data_format" in (export / "config.json").read_text()


def test_a_size_that_only_narrow_weights_meet_gives_one_file_for_both(export, tmp_path):
    quantizer.quantize(export, target="web", max_size="70kB").save(out := tmp_path / "out")
    assert [path.name for path in (out / "onnx").iterdir()] == ["model_q4.onnx"]
    assert json.loads((out / "config.json").read_text())["transformers.js_config"]["dtype"] == "q4"


def test_a_folder_without_settings_is_refused(export):
    (export / "config.json").unlink()
    with pytest.raises(quantizer.ModelError, match=r"transformers.js needs the config\.json"):
        quantizer.quantize(export, target="web")


@pytest.mark.parametrize(("options", "file"), [({}, "model_quantized.onnx"), ({"device": "webgpu"}, "model_int8.onnx")])
def test_the_pipeline_of_transformers_js_picks_the_right_file(browser, export, tmp_path, options, file):
    quantizer.quantize(export, target="web").save(out := tmp_path / "out")
    (found,), fetched = browser.pipeline("text-classification", out, "a c e", options)
    logits = run(
        onnx.load(export / "model.onnx"), dict.fromkeys(("input_ids", "attention_mask"), np.int64([[1, 3, 5]]))
    )[0][0]
    assert fetched == [file] and found["label"] == ["no", "yes"][logits.argmax()]
    assert found["score"] == pytest.approx(np.exp(logits.max()) / np.exp(logits).sum(), abs=0.01)
