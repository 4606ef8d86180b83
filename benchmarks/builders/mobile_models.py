#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = ["tensorflow-cpu==2.22.0", "huggingface_hub", "onnx", "safetensors"]
# ///
"""Build float mobile classifiers from timm's weights: mobile_models.py OUT_DIR [NAME...]

mobilenetv3_small   timm/mobilenetv3_small_100.lamb_in1k; the default
mobilenetv3_large   timm/mobilenetv3_large_100.ra_in1k
efficientnet_b0     timm/efficientnet_b0.ra_in1k

Each name gives NAME.tflite (1x224x224x3, by TensorFlow's converter) and NAME.onnx (1x3x224x224,
opset 17), with batch norm folded. Input "image": RGB 0..255; output: ImageNet logits.
"""

import sys
from itertools import count
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

MEAN, DEVIATION = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])

# The repository, each stage's stride, and how many leading stages use ReLU.
MODELS = {
    "mobilenetv3_small": ("timm/mobilenetv3_small_100.lamb_in1k", (2, 2, 2, 1, 2), 2),
    "mobilenetv3_large": ("timm/mobilenetv3_large_100.ra_in1k", (1, 2, 2, 2, 1, 2), 3),
    "efficientnet_b0": ("timm/efficientnet_b0.ra_in1k", (1, 2, 2, 2, 1, 2, 1), 0),
}


def network(name, w, ops, image):
    """The logits, built with `ops`: TensorFlow or Onnx."""
    _, strides, relu_stages = MODELS[name]
    efficientnet = name.startswith("efficientnet")
    swish = (lambda x: ops.mul(x, ops.sigmoid(x))) if efficientnet else ops.hard_swish
    squeeze, gate = (swish, ops.sigmoid) if efficientnet else (ops.relu, ops.hard_sigmoid)

    def conv(x, layer, norm=None, stride=1):
        kernel, bias = w[f"{layer}.weight"], w.get(f"{layer}.bias")
        if norm:
            gain = w[f"{norm}.weight"] / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
            kernel, bias = kernel * gain[:, None, None, None], w[f"{norm}.bias"] - w[f"{norm}.running_mean"] * gain
        return ops.conv(x, layer, kernel, bias, stride)

    def block(x, p, stride, activation):
        expands = f"{p}.conv_pwl.weight" in w
        y = activation(conv(x, f"{p}.conv_pw", f"{p}.bn1")) if expands else x
        y = activation(conv(y, f"{p}.conv_dw", f"{p}.bn2" if expands else f"{p}.bn1", stride))
        if f"{p}.se.conv_reduce.weight" in w:
            y = ops.mul(y, gate(conv(squeeze(conv(ops.pool(y), f"{p}.se.conv_reduce")), f"{p}.se.conv_expand")))
        last, norm = (f"{p}.conv_pwl", f"{p}.bn3") if expands else (f"{p}.conv_pw", f"{p}.bn2")
        y = conv(y, last, norm)
        same_shape = stride == 1 and len(w[f"{last}.weight"]) == w[f"{p}.conv_pw.weight"].shape[1]
        return ops.add(x, y) if same_shape else y

    x = swish(conv(ops.normalize(image), "conv_stem", "bn1", 2))
    for stage, stride in enumerate(strides):
        for index in count():
            p = f"blocks.{stage}.{index}"
            if f"{p}.conv_dw.weight" not in w:
                break
            x = block(x, p, stride if index == 0 else 1, ops.relu if stage < relu_stages else swish)
    if efficientnet:
        x = ops.pool(swish(conv(x, "conv_head", "bn2")))
    else:
        p = f"blocks.{len(strides)}.0"
        x = swish(conv(ops.pool(swish(conv(x, f"{p}.conv", f"{p}.bn1"))), "conv_head"))
    return ops.dense(x, "classifier", w["classifier.weight"], w["classifier.bias"])


class TensorFlow:
    add, mul, relu, sigmoid = map(staticmethod, (tf.add, tf.multiply, tf.nn.relu, tf.sigmoid))

    def normalize(self, x):
        return (x - MEAN) * (1 / DEVIATION)

    def hard_sigmoid(self, x):
        return tf.nn.relu6(x + 3) * (1 / 6)

    def hard_swish(self, x):
        return x * tf.nn.relu6(x + 3) * (1 / 6)

    def pool(self, x):
        return tf.reduce_mean(x, [1, 2], keepdims=True)

    def conv(self, x, name, kernel, bias, stride):
        if stride > 1:  # SAME would pad unevenly here, and timm pads both sides alike.
            pad = kernel.shape[2] // 2
            x = tf.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]])
        strides, padding = [1, stride, stride, 1], "VALID" if stride > 1 else "SAME"
        if kernel.shape[1] == 1:
            x = tf.nn.depthwise_conv2d(x, kernel.transpose(2, 3, 0, 1), strides, padding)
        else:
            x = tf.nn.conv2d(x, kernel.transpose(2, 3, 1, 0), strides, padding)
        return tf.nn.bias_add(x, bias, name=name)

    def dense(self, x, name, weight, bias):
        return tf.nn.bias_add(tf.reshape(x, [1, -1]) @ weight.T, bias, name=name)

    def export(self, name, w):
        module = tf.Module()
        module.forward = tf.function(lambda image: {"logits": network(name, w, self, image)}, autograph=False)
        function = module.forward.get_concrete_function(tf.TensorSpec([1, 224, 224, 3], tf.float32, "image"))
        return tf.lite.TFLiteConverter.from_concrete_functions([function], module).convert()


class Onnx:
    def __init__(self):
        self.nodes, self.constants = [], []

    def node(self, kind, *inputs, name=None, **attributes):
        name = name or f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, name, value):
        self.constants.append(numpy_helper.from_array(value, name))
        return name

    def add(self, x, y):
        return self.node("Add", x, y)

    def mul(self, x, y):
        return self.node("Mul", x, y)

    def relu(self, x):
        return self.node("Relu", x)

    def sigmoid(self, x):
        return self.node("Sigmoid", x)

    def normalize(self, x):
        x = self.node("Sub", x, self.constant("mean", MEAN.reshape(1, 3, 1, 1)))
        return self.mul(x, self.constant("gain", 1 / DEVIATION.reshape(1, 3, 1, 1)))

    def hard_sigmoid(self, x):
        return self.node("HardSigmoid", x, alpha=1 / 6, beta=0.5)

    def hard_swish(self, x):
        return self.node("HardSwish", x)

    def pool(self, x):
        return self.node("GlobalAveragePool", x)

    def conv(self, x, name, kernel, bias, stride):
        channels, depth, size, _ = kernel.shape
        inputs = x, self.constant(f"{name}.weight", kernel), self.constant(f"{name}.bias", bias)
        window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "strides": [stride] * 2}
        return self.node("Conv", *inputs, name=name, group=channels if depth == 1 else 1, **window)

    def dense(self, x, name, weight, bias):
        inputs = self.node("Flatten", x), self.constant(f"{name}.weight", weight), self.constant(f"{name}.bias", bias)
        return self.node("Gemm", *inputs, name=name, transB=1)

    def export(self, name, w):
        network(name, w, self, "image")
        self.nodes[-1].output[0] = "logits"
        image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 224, 224])
        logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [1, 1000])
        graph = helper.make_graph(self.nodes, name, [image], [logits], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.checker.check_model(model, full_check=True)
        return model.SerializeToString()


def main(out: Path, names: list[str]) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name in names:
        w = load_file(hf_hub_download(MODELS[name][0], "model.safetensors"))
        (out / f"{name}.tflite").write_bytes(TensorFlow().export(name, w))
        (out / f"{name}.onnx").write_bytes(Onnx().export(name, w))


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or not set(sys.argv[2:]) <= set(MODELS):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:] or ["mobilenetv3_small"])
