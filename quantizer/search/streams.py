"""Layers' sensitivities over a stream, where a small error in the state can grow far beyond what one step shows."""

from collections.abc import Sequence

import numpy as np

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.layers import Layer
from quantizer.data.running import run_samples
from quantizer.data.samples import Samples
from quantizer.data.spool import Spool
from quantizer.evaluation.outputs import Criterion
from quantizer.evaluation.probes import SMALL_WORK, run_work
from quantizer.numerics import Array
from quantizer.numerics.snr import energies, relative_noise
from quantizer.pipeline import planning
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.stages import build

#: Each group and encoding takes a rewrite and a run of the stream, which get about half a minute in all.
_WORK = 8 * SMALL_WORK
_MOST_REWRITES = 400
_FEWEST_STEPS, _MOST_STEPS = 32, 512


def stream_noise(
    job: Job, plans: Sequence[Choices], criteria: Sequence[Criterion], samples: Samples
) -> dict[tuple[Layer, Encoding], Array]:
    """From running the stream with one group of layers quantized at a time.

    Empty if the samples are no stream, or if that is too much work. Single steps then have to do.
    """
    if not samples.stateful:
        return {}
    groups = planning.sharing_groups(job.requests)
    trials = {
        tuple((layer, plan[layer].encoding) for layer in group): {layer: plan[layer] for layer in group}
        for plan in plans
        for group in groups
        if any(plan[layer].encoding != UNCHANGED for layer in group)
    }
    signature, feeds = next(iter(samples)).calls[-1]
    work = run_work(job.reference[signature], job.model.layers, feeds).sum()
    steps = min(int(_WORK / max(work * len(trials), 1)), _MOST_STEPS)
    if len(trials) > _MOST_REWRITES or steps < _FEWEST_STEPS:
        return {}
    samples, expected, reached = samples.spread(steps), Spool(), set[str]()
    taps = {label for layer in job.requests for label in layer.outputs}
    for _, results in run_samples(job.reference, samples, taps=taps, on_tap=lambda label, _: reached.add(label)):
        expected.append(results)
    known: dict[tuple[Layer, Encoding], Array] = {}
    for done, (keys, choices) in enumerate(trials.items()):
        job.progress("Ranking layers over the stream", done, len(trials))
        if keys := tuple(key for key in keys if key[1] != UNCHANGED and not reached.isdisjoint(key[0].outputs)):
            sums = np.zeros((len(criteria), 2))
            with job.runtime.load(build(job, choices).model) as quantized:
                for step, (sample, results) in enumerate(run_samples(quantized, samples)):
                    exact, signature = expected[step], sample.calls[-1].signature
                    sums += [
                        energies(c.view(exact), c.view(results)) if c.signature == signature else (0, 0)
                        for c in criteria
                    ]
            known |= dict.fromkeys(keys, np.array([relative_noise(*pair) for pair in sums]) / len(keys))
    return known
