"""Generated samples in place of the user's: for `--synthetic`, for a repair, and for a recipe saved from either."""

from collections.abc import Iterator
from dataclasses import replace

from quantizer.core.encoding import FLOAT16
from quantizer.core.errors import OptionError
from quantizer.core.model import EntryPoint, Model
from quantizer.data.generators.pixel_range import PixelRange
from quantizer.data.generators.source import Source, open_source
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Samples
from quantizer.evaluation.options import Judging
from quantizer.pipeline.job import Job
from quantizer.recipe.rules import Generated, Recipe
from quantizer.runtimes.engines import Runtime
from quantizer.search.budget import Budget
from quantizer.search.found import Found
from quantizer.search.measured import find_model

_CALIBRATING, _HELD_OUT = 96, 64
#: Generated samples flatter a model whose ranges they set: by up to 5 dB in the benchmarks.
MARGIN_DB = 6.0
#: A guess. A decoder's own text is much like real text, so it flatters far less.
_TEXT_MARGIN_DB = 1.0
_FITTED = "--rounding calibrated fits the weights to generated samples, so real ones can miss the budget by far"
_CALIBRATION_SEED = 1000  # after the seeds that measure


def source_and_plan(
    model: Model, entry: EntryPoint, options: SampleOptions, runtime: Runtime, stored: Generated | None
) -> tuple[Source, Generated]:
    return planned(open_source(model, entry, options, runtime), options, stored)


def planned(source: Source, options: SampleOptions, stored: Generated | None) -> tuple[Source, Generated]:
    """The image options take the place of a recipe's `stored` ranges."""
    if stored is None or options.scales_pixels or not (stored.black and source.origin):
        return source, calibration_plan(source, stored.samples if stored else _CALIBRATING)
    for role in source.roles:
        if role.kind == "picture" and len(stored.black) not in (1, role.channels):
            raise OptionError(f"the recipe has pixel values for {len(stored.black)} channels, not {role.channels}")
    return replace(source, ranges=[PixelRange(stored.black, stored.white)], origin="by the recipe"), stored


def calibration_plan(source: Source, count: int) -> Generated:
    """At the likeliest range alone. A few pictures at a wrong one can outweigh the rest in every statistic."""
    return Generated(count, source.ranges[0].black, source.ranges[0].white) if source.origin else Generated(count)


def calibration_samples(source: Source, plan: Generated) -> Samples:
    return source.samples(range(_CALIBRATION_SEED, _CALIBRATION_SEED + plan.samples))


def held_out_samples(source: Source) -> Samples:
    return source.samples(range(_HELD_OUT))


def for_budget(recipe: Recipe) -> Recipe:
    """Weights that are calibrated on generated samples can read 12 dB high on others like them, which no margin
    covers. So a budget rounds them without samples, except in full int8, where the activations' error is the larger."""
    settings, encoding = recipe.settings, recipe.settings.encoding()
    is_int8 = encoding.is_full_integer and encoding.bits == 8
    if settings.rounding not in (None, "auto") or encoding == FLOAT16 or is_int8:
        return recipe
    return replace(recipe, settings=replace(settings, rounding="balanced"))


def search_on(held_out: Samples, job: Job, budget: Budget, judging: Judging) -> Found:
    """A budget search with a margin, whose figures are moved to where they are called generated."""
    margin_db = _TEXT_MARGIN_DB if held_out.decoder else MARGIN_DB
    share = 10 ** (-margin_db / 20)  # of the error that the budget allows
    floors = {
        name: x + margin_db if name in ("snr", "kl") else 1 - (1 - x) * share for name, x in budget.floors.items()
    }
    widened = replace(budget, floors=floors, max_drop=budget.max_drop and budget.max_drop * share)
    found = find_model(job, widened, held_out, judging)
    measured = found.measurement
    assert measured is not None
    if budget.needs_samples:
        found = found.with_note(f"Generated samples can flatter, so the budget was given {margin_db:g} dB of margin.")
    if budget.needs_samples and job.recipe.settings.rounding == "calibrated" and not held_out.decoder:
        found = replace(found, warnings=(*found.warnings, _FITTED))
    margin = f" and with {margin_db:g} dB of margin" * budget.needs_samples
    return replace(
        found,
        measurement=None,
        check=measured.as_check(held_out.source),
        curve=found.curve and replace(found.curve, measure=f"{found.curve.measure} on generated samples"),
        miss=found.miss and f"on generated samples{margin}, {found.miss}",
    )


def doubts(source: Source) -> Iterator[str]:
    """What had to be guessed, where a wrong guess would spoil the calibration."""
    if len(source.ranges) > 1:
        yield f"the samples are {source.description}; give --image-range to be sure"
    for role in source.roles:
        if role.kind in ("spectrogram", "noise", "uniform") and role.port.dtype.kind == "f":
            yield (
                f"nothing says what values input '{role.port.name}' takes, so values of about 1 were generated. "
                "If real ones are unlike them, the model will be wrong; give --data"
            )
