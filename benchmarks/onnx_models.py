"""The published models that onnx_peer.py measures, each with samples. Those already in the folder are kept.

python benchmarks/onnx_models.py WORK_DIR NAME
"""

# ruff: noqa: RUF001 (the phrases are in the phonetic alphabet)
import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import corpus
import numpy as np
import onnx
from onnx import helper, numpy_helper

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHRASES = [
    "ðə wˈɛðɚ tˈɜːnd kˈoʊld ˈoʊvɚnˌaɪt.",
    "plˈiːz klˈoʊz ðə wˈɪndoʊ bᵻfˈoːɹ juː lˈiːv.",
    "ɐ smˈɔːl bˈoʊt kɹˈɔst ðə ɹˈɪvɚ.",
    "wˈɛɹ dˈɪd juː pˈʊt ðə kˈiːz?",
    "ʃiː ɹˈiːdz ɐ bˈʊk ˈɛvɹi wˈiːk.",
    "ðə tɹˈeɪn ɚɹˈaɪvz æt sˈɛvən.",
    "fɹˈɛʃ bɹˈɛd smˈɛlz ɡˈʊd.",
    "wiː wˈɔːkt hˈoʊm θɹuː ðə pˈɑːɹk.",
]


def download(repository, name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, name))


def minilm(path):
    shutil.copyfile(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def minilm_samples():
    ids = np.load(corpus.file("data/sentences.npz"))["input_ids"].astype(np.int64)[:, None]
    samples = [{"input_ids": x, "attention_mask": (x > 0).astype(np.int64), "token_type_ids": 0 * x} for x in ids]
    return samples[:128], samples[128:]


def piper(path):
    shutil.copyfile(download("rhasspy/piper-voices", VOICE), path)


def piper_samples():
    numbers = json.loads(download("rhasspy/piper-voices", f"{VOICE}.json").read_bytes())["phoneme_id_map"]

    def sample(phrase):
        ids = [numbers[each][0] for phoneme in f"^{phrase}" for each in (phoneme, "_")] + numbers["$"]
        # The first and last scales are the strengths of its noise.
        return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.float32([0, 1, 0])}

    return [], [sample(phrase) for phrase in PHRASES]


def resnet18(path):
    """The graph that PyTorch's exporter writes for it: batch normalization folded into each convolution."""
    from safetensors.numpy import load_file

    weights, nodes, tensors = load_file(download("timm/resnet18.a1_in1k", "model.safetensors")), [], []

    def add(operator, *inputs, name=None, **attributes):
        name = name or f"{operator}_{len(nodes)}"
        arrays = {f"{name}.{at}": x for at, x in enumerate(inputs) if not isinstance(x, str)}
        tensors.extend(numpy_helper.from_array(x, key) for key, x in arrays.items())
        names = [x if isinstance(x, str) else f"{name}.{at}" for at, x in enumerate(inputs)]
        nodes.append(helper.make_node(operator, names, [name], **attributes))
        return name

    def conv(x, name, norm, stride=1):
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        kernel = weights[f"{name}.weight"] * gain[:, None, None, None]
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        geometry = {"kernel_shape": kernel.shape[2:], "strides": [stride] * 2, "pads": [kernel.shape[2] // 2] * 4}
        return add("Conv", x, kernel, bias, name=name, **geometry)

    x = add("MaxPool", add("Relu", conv("image", "conv1", "bn1", 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = conv(add("Relu", conv(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks)), f"{block}.conv2", f"{block}.bn2")
        x = add("Relu", add("Add", y, conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x))
    pooled = add("Flatten", add("GlobalAveragePool", x))
    add("Gemm", pooled, weights["fc.weight"], weights["fc.bias"], name="logits", transB=1)
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1000])
    graph = helper.make_graph(nodes, "resnet18", [image], [logits], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def resnet18_samples():
    from PIL import Image

    with zipfile.ZipFile(corpus.file("data/photos.zip")) as photos:
        pictures = [Image.open(io.BytesIO(photos.read(name))) for name in sorted(photos.namelist())[::4]]
    pixels = np.stack([np.asarray(picture.convert("RGB")) for picture in pictures]) / 255
    images = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2).astype(np.float32)
    samples = [{"image": np.ascontiguousarray(image[None])} for image in images]
    return samples[:32], samples[32:]


MODELS = {"minilm": (minilm, minilm_samples), "resnet18": (resnet18, resnet18_samples), "piper": (piper, piper_samples)}


def main(folder, name):
    make_model, make_samples = MODELS[name]
    if not (folder / f"{name}.onnx").exists():
        make_model(folder / f"{name}.onnx")
    if not (folder / f"{name}.evaluation").exists():
        for part, samples in zip(("calibration", "evaluation"), make_samples(), strict=True):
            (folder / f"{name}.{part}").mkdir(exist_ok=True)
            for number, sample in enumerate(samples):
                np.savez(folder / f"{name}.{part}" / f"{number:03}.npz", **{key: x[None] for key, x in sample.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
