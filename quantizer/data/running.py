"""Taking samples through a model."""

from collections.abc import Collection, Iterator

from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Tap
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array
from quantizer.runtimes.engines import Executor


def run_samples(
    executor: Executor,
    samples: Samples,
    progress: Progress = silent,
    task: str = "Running",
    taps: Collection[str] = (),
    on_tap: Tap | None = None,
) -> Iterator[tuple[Sample, dict[str, Array]]]:
    """Each sample with its last call's outputs, from a fresh state each time unless the samples are stateful."""
    progress(task, 0, len(samples))
    for done, sample in enumerate(samples):
        if not (done and samples.stateful):
            executor.reset()
        for signature, feeds in sample.calls:
            outputs = executor[signature].run(feeds, taps, on_tap)
        yield sample, outputs
        progress(task, done + 1, len(samples))
