"""Which samples calibrate and which measure, so that none does both."""

from dataclasses import replace

import numpy as np

from quantizer.data.duplicates import digest
from quantizer.data.samples import Samples, common_rates, joined

_MANY_DUPLICATES = 0.25  # the share that is held out; real data sets have a few percent, which needs no warning


def calibration_and_evaluation(
    data: Samples | None, eval_data: Samples | None, for_budget: bool = True
) -> tuple[Samples | None, Samples | None]:
    """A signature with no evaluation samples of its own has a quarter of its `data` held out.

    Warnings are added to the samples that are returned. An empty side is None.
    """
    if data and eval_data:
        common_rates((data, eval_data))
        data, eval_data = _without_repeats(data, eval_data, for_budget)
    data, eval_data = (with_duplicates_named(each) if each else None for each in (data, eval_data))
    if not data:
        return None, eval_data
    measured = eval_data.signature_positions() if eval_data else {}
    parts = data.signature_positions()
    unmeasured = sorted(at for signature, part in parts.items() if signature not in measured for at in part)
    if not unmeasured:
        return data, eval_data
    calibration, held = data.select(unmeasured).split()
    left_out = set(held.indices)
    calibration = data.select(at for at, index in enumerate(data.indices) if index not in left_out)
    for signature in parts.keys() - measured.keys() - held.signature_positions().keys():
        count, name = len(parts[signature]), f" for {signature!r}" if len(parts) > 1 else ""
        if count > 1 or len(parts) > 1:
            cause = (
                f"{count} samples{name} that are all copies or near-copies of one" if count > 1 else f"one sample{name}"
            )
            calibration = calibration.with_warnings(
                f"{data.source} has {cause}, so none could be held out to measure on; give more varied samples"
            )
    evaluation = [each for each in (eval_data, held) if each]
    return calibration, joined(evaluation) if evaluation else None


def _without_repeats(data: Samples, eval_data: Samples, for_budget: bool) -> tuple[Samples, Samples]:
    if data.workload.is_serial:
        # No step can be taken out of a stream, and two real streams may well share some, such as silence.
        known = {digest(sample.calls) for sample in data}
        count = sum(digest(sample.calls) in known for sample in eval_data)
        warning = f"{count} of the {len(eval_data)} steps of --eval-data repeat --data, so the result may flatter"
        eval_data = replace(eval_data, repeats_calibration=count == len(eval_data))
        return data, eval_data.with_warnings(warning) if 2 * count > len(eval_data) else eval_data
    ours, theirs = np.split(joined([data, eval_data]).groups(), [len(data)])
    fresh = eval_data.with_groups(theirs).select(np.flatnonzero(~np.isin(theirs, ours)).tolist())
    data, count = data.with_groups(ours), len(eval_data) - len(fresh)
    found = f"{count} of the {len(eval_data)} samples of --eval-data repeat or nearly repeat --data"
    if not (fresh or for_budget):  # the user asked to calibrate on all of them, and nothing rests on the figures
        eval_data = replace(eval_data.with_groups(theirs), repeats_calibration=True)
        return data, eval_data.with_warnings(f"{found}, so the figures flatter the model")
    if not fresh:
        return data.with_warnings(f"{found}, so samples were held out of --data instead"), fresh
    return data, fresh.with_warnings(f"{found}, and were left out") if count else fresh


def with_duplicates_named(samples: Samples) -> Samples:
    groups = samples.groups()
    distinct = int(groups.max()) + 1
    if distinct > (1 - _MANY_DUPLICATES) * len(samples):
        return samples
    pair = np.flatnonzero(groups == np.bincount(groups).argmax())[:2].tolist()
    first, second = (sample.name for sample in samples.select(pair))
    return samples.with_warnings(
        f"only {distinct} of the {len(samples)} samples in {samples.source} are distinct: the rest are duplicates or "
        f"near-duplicates, as {second!r} is of {first!r}. Each group counts once; give more varied samples"
    )
