import numpy as np
import pytest

from quantizer.evaluation.outputs import Output
from quantizer.evaluation.probes import Probe, choose_probes
from quantizer.evaluation.sensitivity import Probed, layer_sensitivities
from quantizer.formats.opening import open_model
from quantizer.numerics.snr import decibels
from support import litert
from support.builder import Builder
from support.runners import open_runner
from support.samples import random_samples
from tflite_schema.enums import Op


def chain(noises, last=None):
    """Dense layers whose weights are off by these amounts. They only rotate, but the last adds a large bias, so the
    others' noise all reaches the output with one gain, well below 1."""
    b, rng = Builder(), np.random.default_rng(1)
    x = b.input((1, 16), name="x")
    for n, noise in enumerate(noises[:last]):
        weights = np.linalg.qr(rng.standard_normal((16, 16)))[0] + noise * rng.standard_normal((16, 16))
        bias = n == len(noises) - 1 and b.constant([3.0] * 16)
        x = b.dense(x, b.constant(weights, np.float32), name=f"d{n}", bias=bias)
    return b.build(x)


class Counting:
    def __init__(self, runner):
        self.runner, self.resumed, self.known = runner, [], set()

    def __getattr__(self, name):
        return getattr(self.runner, name)

    def resume(self, known, label, value, taps=()):
        self.resumed.append(label)
        self.known.update(known)
        return self.runner.resume(known, label, value, taps)


def study(*noises, **options):
    original = open_model(chain([0] * len(noises[0])))
    entry, names = original.entry_points[0], [layer.name for layer in original.layers]
    reference, samples = Counting(open_runner(original, entry)), random_samples(entry.inputs, 4)
    candidates = [Probed(open_runner(open_model(chain(each)), entry), names) for each in noises]
    found = layer_sensitivities(
        reference, entry, original.layers, candidates, samples, Output(None, names[-1]).snrs, **options
    )
    return found, samples, reference.resumed


def test_each_figure_is_what_litert_gives_for_that_mix_of_layers():
    noises = [0.01, 0.03, 0, 0.002]
    (found,), samples, _ = study(noises)

    def snr(mix, last=None):
        models = chain([0] * 4, last), chain(mix, last)
        return litert.snr(*([litert.run(model, [s.feeds["x"]])[0] for s in samples] for model in models))

    for n, noise in enumerate(noises):
        alone, effect = [noise * (n == other) for other in range(4)], found[f"d{n}"]
        assert effect.is_measured
        assert decibels(effect.local) == pytest.approx(snr(alone, n + 1), abs=0.01)
        assert decibels(effect.cumulative) == pytest.approx(snr(noises, n + 1), abs=0.01)
        assert decibels(effect.worst) == pytest.approx(snr(alone), abs=0.01)


def test_past_the_cap_the_noisiest_are_measured_and_the_rest_estimated():
    noises = [0.001] * 40
    noises[7], noises[-1] = 0.01, 0
    (exact,), _, _ = study(noises)
    (capped,), _, resumed = study(noises, runs=8, least_work=0, cumulative=False)
    assert sum(40 - int(label[1:]) for label in resumed) <= 8 * 40
    assert {name for name, effect in capped.items() if effect.is_measured and effect.local} == set(resumed) > {"d7"}
    for name, effect in capped.items():
        assert effect.cumulative is None
        assert decibels(effect.worst) == pytest.approx(decibels(exact[name].worst), abs=1)


def test_a_layers_gain_carries_over_to_its_milder_candidate():
    (mild, harsh), _, _ = study([0.001] * 3, [0.01] * 3, runs=4.1, least_work=0)
    for name in harsh:
        assert (harsh[name].is_measured, mild[name].is_measured) == (True, False)
        assert decibels(mild[name].worst) == pytest.approx(decibels(harsh[name].worst) + 20, abs=0.01)


def test_attention_scores_are_not_held_and_the_figures_are_still_litert_s():
    def attention(noisy):
        b, rng = Builder(), np.random.default_rng(1)
        x = b.input((1024, 8), name="x")

        def dense(source, name):
            weights = rng.standard_normal((8, 8)) / 3 + 0.02 * rng.standard_normal((8, 8)) * (name in noisy)
            return b.dense(source, b.constant(weights, np.float32), name=name, bias=False)

        q, k, v = (dense(x, name) for name in "qkv")
        scores = b.op(Op.BATCH_MATMUL, [q, k], (1024, 1024), "BatchMatMul", name="scores", adj_y=True)
        shares = b.op(Op.SOFTMAX, [scores], (1024, 1024), "Softmax", name="shares", beta=1.0)
        return b.build(dense(b.op(Op.BATCH_MATMUL, [shares, v], (1024, 8), "BatchMatMul"), "o"))

    original = open_model(attention(""))
    entry = original.entry_points[0]
    reference, samples = Counting(open_runner(original, entry)), random_samples(entry.inputs, 2)
    probed = Probed(open_runner(open_model(attention("qkvo")), entry), list("qkvo"))
    (found,) = layer_sensitivities(reference, entry, original.layers, [probed], samples, Output(None, "o").snrs)
    assert reference.known >= set("qkvo") and reference.known.isdisjoint({"scores", "shares"})
    for name in "qkvo":
        outputs = ([litert.run(attention(x), [each.feeds["x"]])[0] for each in samples] for x in ("", name))
        assert decibels(found[name].worst) == pytest.approx(litert.snr(*outputs), abs=0.01)


@pytest.mark.parametrize(
    ("work", "output_size", "probes", "samples"), [(1e6, 1 << 20, 20, 4), (1e10, 2, 10, 4), (1e10, 1 << 20, 10, 1)]
)
def test_a_long_run_probes_each_layer_once_and_a_small_output_keeps_its_samples(work, output_size, probes, samples):
    local = {Probe(candidate, layer): 1 + candidate for candidate in range(2) for layer in range(10)}
    chosen, count = choose_probes(local, np.full(10, work), 4, 1e15, output_size)
    assert (len(chosen), count, {probe.layer for probe in chosen}) == (probes, samples, set(range(10)))
