"""What `quantize` returns."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantizer.core.errors import OptionError, QuantizerError
from quantizer.core.files import together, write_text
from quantizer.core.ledger import current
from quantizer.core.plan import LayerPlan
from quantizer.core.timing import Latency
from quantizer.core.verdict import Check, Verdict
from quantizer.data.export import Export
from quantizer.formats.opening import members_of
from quantizer.formats.tflite.c_array import write_c_array
from quantizer.formats.tflite.model import TfliteModel
from quantizer.pipeline.latency import latency_of
from quantizer.pipeline.replay import exact_recipe
from quantizer.recipe.files import as_toml, recipe_content
from quantizer.report.stored import plain
from quantizer.report.warnings import leading_check, result_notes, result_warnings
from quantizer.runtimes.engines import Runtime
from quantizer.search.budget import Budget
from quantizer.search.outcome import Outcome
from quantizer.version import __version__

if TYPE_CHECKING:
    from quantizer.report.findings import OutputReport
    from quantizer.report.report import Report

JSON_VERSION = 1


class Result:
    """A quantized model, what was done to it and, if there were samples, how it measured.

    Weights that were left alone are read from the input when it is saved, so saving fails if the input has changed.
    """

    def __init__(self, outcome: Outcome, budget: Budget, signature: str | None, export: Export) -> None:
        job, built, measured = outcome.job, outcome.built, outcome.measured
        held_out = measured.subject.baseline.samples if measured and measured.subject.baseline else None
        #: Each layer: what was done, or why not.
        self.plan: tuple[LayerPlan, ...] = built.plan
        #: What was shown of the model, over all its signatures.
        self.verdict: Verdict = outcome.verdict
        self.warnings = tuple(dict.fromkeys(result_warnings(outcome, budget)))
        self.notes = tuple(dict.fromkeys(result_notes(outcome)))
        #: The measurements of each judged output, on `samples` samples that did not calibrate.
        self.outputs: tuple[OutputReport, ...] = ()
        #: The task's own measures that apply, by name, each for its worst output.
        self.metrics: dict[str, float] = {}
        self._measurement = measured.measurement if measured else None
        if self._measurement:
            from quantizer.report.outputs import output_reports, task_metrics

            self.outputs, self.metrics = output_reports(self._measurement), task_metrics(self._measurement)
        self.samples = len(held_out or ())
        self.is_held_out = not (held_out and held_out.repeats_calibration)
        #: How it measured on generated samples, where none were given. None if it was not checked.
        self.check: Check | None = None if measured else leading_check(outcome)
        self.bytes_before = job.original.size
        #: The working memory that it needs on the targets "micro" and "ethos-u"; None on the others.
        self.arena_bytes = built.arena_bytes
        self._model, self._curve, self._ledger = built.model, outcome.curve, current()
        # These read the model's file, so they are taken while it is known to be whole.
        self._size, self._runtime, self._releases = self._model.size, self._model.runtime, self._model.releases
        if isinstance(self._model, TfliteModel):  # external weights move into the file even if nothing else changes
            self._size = self._model.image.size
        self._recipe, self._passes = exact_recipe(job, built), built.passes
        self._original, self._held_out, self._signature = job.original, held_out, signature
        self._export = export
        self._prepared = job.model if built.passes else job.original
        self._target, self._phases, self._timed_ratio = job.target, job.phases, outcome.timed_ratio
        self._engine, self._progress, self._latency = job.runtime.engine, job.progress, outcome.latency

    @property
    def bytes_after(self) -> int:
        return self._size

    @property
    def format(self) -> str:
        """Either "tflite" or "onnx"."""
        return self._model.format

    @property
    def runtime(self) -> str:
        """The oldest runtime that loads the model."""
        return self._runtime

    @property
    def snr_db(self) -> float | None:
        """The SNR of the worst output, or part of one; None if nothing was measured."""
        return min((output.snr_db for output in self.outputs), default=None)

    @cached_property
    def latency(self) -> Latency:
        """Its time over the float model's: measured under `max_latency`, and else estimated."""
        return self._latency or latency_of(self._original, self._model, self._target, self._phases, self._timed_ratio)

    @cached_property
    def report(self) -> Report:
        """The layer-by-layer comparison that `compare` gives, made when first asked for."""
        from quantizer.evaluation.comparison import Pair
        from quantizer.report.build import build_report

        samples = [self._held_out] if self._held_out else []
        count = sum(map(len, samples))
        with (
            self._ledger.watching(),
            Runtime(self._engine, covers_arm=True).for_job(self._original, self._phases, count) as runtime,
        ):
            pair = Pair(self._original, self._prepared, self._model, runtime, self._progress)
            comparison = pair.compare(samples, self._measurement, self._signature)
            return build_report(
                comparison,
                plan=self.plan,
                curve=self._curve,
                warnings=self.warnings,
                notes=self.notes,
                latency=self.latency,
                check=self.check,
                verdict=self.verdict,
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model whole or not at all, and never over an input."""
        with together(self._ledger):
            self._model.save(Path(path))

    def to_bytes(self) -> bytes:
        with self._ledger.watching(samples=False):
            return self._model.to_bytes()

    def save_c_array(self, path: str | os.PathLike[str]) -> None:
        """Write a .tflite model as an aligned C array, named after the file."""
        if self.format != "tflite" or members_of(self._model):
            raise OptionError("--c-array is for .tflite models")
        with together(self._ledger):
            write_c_array(self.to_bytes(), Path(path))

    def save_recipe(self, path: str | os.PathLike[str]) -> None:
        """Write a recipe that, with the same samples, gives this model again: JSON if named so, or else TOML."""
        content = recipe_content(self._recipe)
        is_json = Path(path).suffix.lower() == ".json"
        with together(self._ledger):
            write_text(path, json.dumps(content, indent=2) + "\n" if is_json else as_toml(content))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "tool_version": __version__,
            "format": self.format,
            "bytes_before": self.bytes_before,
            "bytes_after": self.bytes_after,
            "arena_bytes": self.arena_bytes,
            "runtime": self.runtime,
            "releases": self._releases and self._releases.to_dict(),
            "snr_db": self.snr_db,
            "samples": self.samples,
            "outputs": [asdict(output) for output in self.outputs],
            "metrics": dict(self.metrics),
            "latency": plain(self.latency),
            "verdict": plain(self.verdict),
            "check": self.check and asdict(self.check),
            "layers": [_layer_content(layer) for layer in self.plan],
            "passes": [{"name": each.name, "layers": list(each.layers)} for each in self._passes],
            "curve": self._curve and asdict(self._curve),
            "warnings": list(self.warnings),
            "notes": list(self.notes),
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def to_html(self) -> str:
        return self.report.to_html()

    def __repr__(self) -> str:
        return f"<Result: {self.bytes_before:,} to {self.bytes_after:,} bytes, snr_db={self.snr_db}>"


class BudgetError(QuantizerError):
    """No mix of encodings meets the budget. `best` is the closest that was found."""

    def __init__(self, message: str, best: Result) -> None:
        super().__init__(message)
        self.best = best

    def __reduce__(self) -> tuple[type, tuple[str]]:
        # A result holds open files, so only the message crosses to another process.
        return QuantizerError, (str(self),)


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C ended a search that had already verified a model against the whole budget. `best` is the best such."""

    def __init__(self, best: Result) -> None:
        super().__init__()
        self.best = best

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return KeyboardInterrupt, ()


def _layer_content(layer: LayerPlan) -> dict[str, Any]:
    content = asdict(layer)
    details = content["encoding"] if layer.encoding.has_integer_weights else dict.fromkeys(content["encoding"])
    return {**content, **details, "encoding": str(layer.encoding), "scheme": layer.encoding.scheme}
