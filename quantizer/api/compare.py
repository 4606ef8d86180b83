"""`quantizer.compare`."""

import os
from collections.abc import Sequence

from quantizer.api.bundles import unmeasured_members
from quantizer.api.choosing import without_data
from quantizer.core.ledger import recording
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import DEFAULT_ENGINE, Engine
from quantizer.data.loading import load_samples
from quantizer.data.options import Data, Labels, Preprocess, SampleOptions, State
from quantizer.data.splitting import with_duplicates_named
from quantizer.data.windows import to_measure
from quantizer.evaluation.comparison import compare_models
from quantizer.evaluation.options import Judging
from quantizer.evaluation.recorded import as_recorded
from quantizer.formats.opening import ModelSource, entry_point, open_model
from quantizer.pipeline.preparing import prepared_like
from quantizer.report.build import build_report
from quantizer.report.outputs import measurement_warnings
from quantizer.report.report import Report
from quantizer.runtimes.engines import Runtime, checked_engine
from quantizer.search.budget import Budget
from quantizer.search.judge import refuse_empty


@recording()
def compare(
    float_model: ModelSource,
    quantized_model: ModelSource,
    *,
    data: Data | None = None,
    image_range: Sequence[float] | None = None,
    image_mean: float | Sequence[float] | None = None,
    image_std: float | Sequence[float] | None = None,
    image_fit: str | None = None,
    image_channels: str | None = None,
    labels: Labels | None = None,
    preprocess: Preprocess | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    sample_rate: int | None = None,
    signature: str | None = None,
    output_name: str | Sequence[str] | None = None,
    stateful: bool = False,
    state: State | None = None,
    engine: Engine = DEFAULT_ENGINE,
    min_snr: float | None = None,
    max_kl: float | None = None,
    metric: str | None = None,
    min_metric: float | None = None,
    score_threshold: float | None = None,
    progress: Progress | None = None,
) -> Report:
    """Measure how much a quantized model lost against its float original, and in which layers.

    Any tool may have quantized it. Without `data` the inputs are generated, which shows a ruined model but not a
    small loss. With `min_snr`, `max_kl` or `min_metric`, `Report.passed` says whether it was met; a miss raises
    nothing.
    """
    engine = checked_engine(engine)
    options = SampleOptions(
        image_range, image_mean, image_std, signature, stateful, state, image_fit, image_channels, labels, preprocess,
        tokenizer, sample_rate,
    )  # fmt: skip
    judging = Judging.checked(output_name, metric, score_threshold)
    budget = Budget.checked(min_snr, None, None, judging.metric, min_metric, max_kl=max_kl)
    original, quantized = open_model(float_model), open_model(quantized_model)
    if data is None:
        generated = without_data(original, entry_point(original, signature), options, progress or silent)
        samples = generated.compared_on(Runtime(engine))
    else:
        samples = as_recorded(load_samples(data, original, options), original, Runtime(engine))
        samples = to_measure(samples) if samples.decoder else with_duplicates_named(samples)
    budget.check_kl(samples.decoder is not None)
    prepared = prepared_like(original, quantized)
    found = compare_models(
        original, quantized, samples, judging, engine=engine, progress=progress or silent, prepared=prepared
    )
    assert found.measurement
    refuse_empty(budget, found.measurement)
    return build_report(
        found,
        notes=unmeasured_members(original, samples),
        min_snr=budget.min_snr,
        max_kl=budget.max_kl,
        metric=judging.metric,
        min_metric=budget.floors.get(judging.metric or ""),
        warnings=()
        if samples.is_random
        else measurement_warnings(found.measurement, [budget.task, "kl" * (max_kl is not None)]),
    )
