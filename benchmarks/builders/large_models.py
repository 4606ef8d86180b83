#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = ["tensorflow-cpu==2.22.0", "huggingface_hub", "safetensors"]
# ///
"""Build the benchmark models that are too large to store: large_models.py OUT_DIR

resnet18.tflite   timm/resnet18.a1_in1k; input: RGB 0..255, 1x224x224x3; output: logits
minilm.tflite     all-MiniLM-L6-v2; inputs: 1x64 ids and mask; output: the mean-pooled embedding
*.tf_dynamic.tflite   the same two from TensorFlow's own dynamic-range quantization, as a baseline
minilm.onnx       Xenova/all-MiniLM-L6-v2 as published
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

SEQUENCE, HIDDEN, HEADS = 64, 384, 12


def resnet18():
    w = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def conv(x, name, norm, stride):
        gain = w[f"{norm}.weight"] / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
        kernel = w[f"{name}.weight"].transpose(2, 3, 1, 0) * gain
        pad = kernel.shape[0] // 2
        if pad:
            x = tf.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]])
        bias = w[f"{norm}.bias"] - w[f"{norm}.running_mean"] * gain
        return tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, "VALID"), bias, name=name)

    def forward(image):
        x = (image - [123.675, 116.28, 103.53]) * [1 / 58.395, 1 / 57.12, 1 / 57.375]
        x = tf.nn.relu(conv(x, "conv1", "bn1", 2))
        x = tf.nn.max_pool2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), 3, 2, "VALID")
        for stage in range(1, 5):
            for block in range(2):
                p = f"layer{stage}.{block}"
                stride = 2 if stage > 1 and block == 0 else 1
                y = tf.nn.relu(conv(x, f"{p}.conv1", f"{p}.bn1", stride))
                y = conv(y, f"{p}.conv2", f"{p}.bn2", 1)
                if stride == 2:
                    x = conv(x, f"{p}.downsample.0", f"{p}.downsample.1", 2)
                x = tf.nn.relu(x + y)
        return {"logits": tf.reduce_mean(x, [1, 2]) @ w["fc.weight"].T + w["fc.bias"]}

    return forward, [tf.TensorSpec([1, 224, 224, 3], tf.float32, "image")]


def minilm():
    w = load_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))

    def dense(x, name):
        return tf.nn.bias_add(x @ w[f"{name}.weight"].T, w[f"{name}.bias"], name=name)

    def norm(x, name):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-12) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def heads(x):
        return tf.transpose(tf.reshape(x, [SEQUENCE, HEADS, -1]), [1, 0, 2])

    def forward(input_ids, attention_mask):
        mask = tf.cast(attention_mask, tf.float32)
        x = tf.gather(w["embeddings.word_embeddings.weight"], tf.reshape(input_ids, [SEQUENCE]))
        x += w["embeddings.position_embeddings.weight"][:SEQUENCE] + w["embeddings.token_type_embeddings.weight"][0]
        x = norm(x, "embeddings.LayerNorm")
        for layer in range(6):
            p = f"encoder.layer.{layer}"
            q, k, v = (heads(dense(x, f"{p}.attention.self.{n}")) for n in ("query", "key", "value"))
            scores = tf.matmul(q, k, transpose_b=True) * (HIDDEN // HEADS) ** -0.5 + (mask - 1) * 1e4
            y = tf.reshape(tf.transpose(tf.nn.softmax(scores) @ v, [1, 0, 2]), [SEQUENCE, HIDDEN])
            x = norm(x + dense(y, f"{p}.attention.output.dense"), f"{p}.attention.output.LayerNorm")
            y = tf.nn.gelu(dense(x, f"{p}.intermediate.dense"))
            x = norm(x + dense(y, f"{p}.output.dense"), f"{p}.output.LayerNorm")
        pooled = tf.reduce_sum(x * tf.transpose(mask), 0, keepdims=True) / tf.reduce_sum(mask)
        return {"embedding": pooled}

    return forward, [tf.TensorSpec([1, SEQUENCE], tf.int32, n) for n in ("input_ids", "attention_mask")]


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for build in (resnet18, minilm):
        forward, specs = build()
        module = tf.Module()
        module.forward = tf.function(forward, input_signature=specs, autograph=False)
        function = module.forward.get_concrete_function()
        for suffix, optimizations in (("", []), (".tf_dynamic", [tf.lite.Optimize.DEFAULT])):
            converter = tf.lite.TFLiteConverter.from_concrete_functions([function], module)
            converter.optimizations = optimizations
            (out / f"{build.__name__}{suffix}.tflite").write_bytes(converter.convert())
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), out / "minilm.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
