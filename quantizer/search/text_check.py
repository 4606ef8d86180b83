"""The check without data for a decoder: its predictions, on a little text that the float model writes."""

from dataclasses import replace

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.data.generators.writing import DESCRIPTION, Writer
from quantizer.data.spool import Spool
from quantizer.evaluation.measure import Baseline, measure
from quantizer.evaluation.options import Judging
from quantizer.evaluation.outputs import find_outputs
from quantizer.numerics.divergence import POOR_KL
from quantizer.pipeline.job import Job
from quantizer.search.found import Found
from quantizer.search.trial_run import TooLarge

#: The check is to take seconds, and 1e10 multiply-adds are about five when they come a token at a time.
_WORK, _TOKENS, _MOST_TEXTS, _MOST_WEIGHTS = 1e10, 24, 16, 2_000_000_000


def checked_text(job: Job, found: Found, writer: Writer) -> Found:
    """Nothing is repaired: a decoder that is poor in 4 bits needs text, and its size was the user's choice."""
    baseline = _baseline(job, writer)
    job.exact.set_down()
    try:
        with job.runtime.measuring(found.built.model, is_decoder=True) as quantized:
            measured = measure(baseline, quantized, job.progress, "Checking on generated text")
    except ModelError as error:
        return replace(found, warnings=(*found.warnings, f"the float model runs, but {error}"))
    check = measured.as_check(DESCRIPTION)
    assert check.kl is not None
    poor = (
        f"the result is poor on {DESCRIPTION}: a KL divergence of {check.kl:.2g} nats a token. "
        "Calibrating with --data TEXT would lower it, and --max-kl 0.1 would keep the sensitive layers in more bits"
    )
    return replace(found, check=check, warnings=(*found.warnings, *[poor] * (check.kl > POOR_KL)))


def _baseline(job: Job, writer: Writer) -> Baseline:
    """The float model's logits are those that it wrote the text by."""
    decoder, texts, values = writer.windows.decoder, [], Spool()
    if decoder.weights > _MOST_WEIGHTS:
        raise TooLarge(f"over {_MOST_WEIGHTS:,} weights")
    count = int(np.clip(_WORK / (_TOKENS * max(decoder.weights, 1)), 1, _MOST_TEXTS))
    outputs = find_outputs(job.original, job.exact, writer.samples([]), Judging())
    for tokens, logits in writer.written(job.exact, range(count), _TOKENS):
        texts.append(tokens)
        values.append({decoder.logits.name: logits[decoder.prompt_of(len(tokens)) :]})
    return Baseline(writer.samples(texts), outputs, values)
