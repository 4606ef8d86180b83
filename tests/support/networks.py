"""Small networks with samples, for tests of whole jobs."""

from pathlib import Path

import numpy as np

from support import litert
from support.builder import Builder
from tflite_schema.enums import Activation

SAMPLE_MODELS = Path(__file__).parents[2] / "sample_models"
FASHION_MODEL, FASHION_SAMPLES = SAMPLE_MODELS / "fashion_cnn.tflite", SAMPLE_MODELS / "fashion_samples.npz"
WIDTH = 64


def perceptron(names=("first", "second", "third")):
    b = Builder()
    x = b.input((1, WIDTH), name="x")
    for name in names:
        x = b.dense(x, WIDTH, name=name, fused_activation_function=Activation.RELU * (name != names[-1]))
    return b.build(x, signature="main")


def vectors(count, seed=0):
    """Correlated inputs with a mean, as real ones are."""
    mixing = np.random.default_rng(99).standard_normal((WIDTH, WIDTH)) / (1 + np.arange(WIDTH))[:, None]
    return (np.random.default_rng(seed).standard_normal((count, 1, WIDTH)) @ mixing + 0.5).astype(np.float32)


def outputs_on(model, samples):
    interpreter = litert.load(model)
    return np.stack([litert.invoke(interpreter, [sample])[0] for sample in samples])


def snr_on(float_model, quantized_model, samples):
    """On stock LiteRT."""
    return litert.snr(outputs_on(float_model, samples), outputs_on(quantized_model, samples))
