#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = ["tensorflow-cpu==2.22.0", "numpy"]
# ///
"""Train fashion_cnn.tflite and write fashion_samples.npz, both beside this script.

train_fashion_cnn.py [FOLDER]   FOLDER holds Fashion-MNIST's four .gz files (Debian: dataset-fashion-mnist)
"""

import gzip
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

HERE = Path(__file__).parent
EPOCHS = 4
BATCH = 128
SAMPLES = 400


def read(folder, part):
    def content(kind, header):
        return np.frombuffer(
            gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    return content("images-idx3", 16).reshape(-1, 28, 28, 1) / np.float32(255), content("labels-idx1", 8)


def network():
    def activated(x):
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    image = keras.Input((28, 28, 1), name="image")
    x = activated(layers.Conv2D(16, 3, strides=2, padding="same", use_bias=False, name="stem")(image))
    x = activated(layers.Conv2D(32, 3, strides=2, padding="same", use_bias=False, name="conv")(x))
    x = activated(layers.Conv2D(128, 1, use_bias=False, name="expand")(x))
    x = activated(layers.DepthwiseConv2D(3, strides=2, padding="same", use_bias=False, name="depthwise")(x))
    x = activated(layers.Conv2D(48, 1, use_bias=False, name="project")(x))
    x = layers.Dense(96, activation="relu", name="hidden")(layers.Reshape((4 * 4 * 48,), name="flatten")(x))
    return keras.Model(image, layers.Softmax()(layers.Dense(10, name="logits")(x)), name="fashion")


def convert(model):
    """With a signature, so that the input and the output have plain names."""
    archive = keras.export.ExportArchive()
    archive.track(model)
    signature = [tf.TensorSpec((1, 28, 28, 1), tf.float32, name="image")]
    archive.add_endpoint("serving_default", lambda image: {"probabilities": model(image)}, input_signature=signature)
    with tempfile.TemporaryDirectory() as folder:
        archive.write_out(folder, verbose=False)
        return tf.lite.TFLiteConverter.from_saved_model(folder).convert()


def main(folder="/usr/share/datasets/fashion-mnist"):
    keras.utils.set_random_seed(0)
    train, (images, labels) = read(Path(folder), "train"), read(Path(folder), "t10k")
    model = network()
    rate = keras.optimizers.schedules.CosineDecay(4e-3, EPOCHS * len(train[1]) // BATCH)
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(*train, batch_size=BATCH, epochs=EPOCHS, verbose=2)
    print(f"test accuracy: {model.evaluate(images, labels, batch_size=500, verbose=0)[1]:.4f}")
    (HERE / "fashion_cnn.tflite").write_bytes(convert(model))
    np.savez_compressed(HERE / "fashion_samples.npz", image=images[:SAMPLES], labels=labels[:SAMPLES])


if __name__ == "__main__":
    main(*sys.argv[1:])
