"""What `quantize` returns."""

import json
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantizer.core.encoding import UNCHANGED
from quantizer.core.errors import OptionError, QuantizerError
from quantizer.core.files import refuse_overwriting, write_text
from quantizer.core.model import Model
from quantizer.core.plan import LayerPlan
from quantizer.pipeline.job import Built, Job
from quantizer.recipe.files import as_toml, recipe_content
from quantizer.recipe.rules import Recipe, Rule, Settings
from quantizer.version import __version__

if TYPE_CHECKING:
    from quantizer.report.model import Curve, OutputReport, Report

JSON_VERSION = 1


class Result:
    """A quantized model, what was done to it and, if there were samples, how it measured.

    Weights that were left alone are read from the input when it is saved, so the input must not change until then.
    """

    def __init__(
        self,
        job: Job,
        built: Built,
        *,
        inputs: tuple[object, ...],
        warnings: tuple[str, ...],
        outputs: tuple["OutputReport", ...],
        samples: int,
        curve: "Curve | None",
        make_report: Callable[[], "Report"],
    ) -> None:
        #: Each layer: what was done, or why not.
        self.plan: tuple[LayerPlan, ...] = built.plan
        self.warnings = warnings
        self.notes = built.notes
        #: The measurements of each judged output, on `samples` samples that did not calibrate.
        self.outputs = outputs
        self.samples = samples
        self.bytes_before = job.model.size
        self._model: Model = built.model
        self._inputs = inputs
        self._curve = curve
        self._make_report = make_report
        self._recipe = _exact_recipe(job, built)

    @property
    def bytes_after(self) -> int:
        return self._model.size

    @property
    def format(self) -> str:
        """Either "tflite" or "onnx"."""
        return self._model.format

    @property
    def runtime(self) -> str:
        """The oldest runtime that loads the model."""
        return self._model.runtime

    @property
    def snr_db(self) -> float | None:
        """The worst output's SNR; None if nothing was measured."""
        return min((output.snr_db for output in self.outputs), default=None)

    @cached_property
    def report(self) -> "Report":
        """The layer-by-layer comparison that `compare` gives, made when first asked for."""
        return self._make_report()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model whole or not at all, and never over an input."""
        refuse_overwriting(Path(path), *self._inputs)
        self._model.save(Path(path))

    def to_bytes(self) -> bytes:
        return self._model.to_bytes()

    def save_c_array(self, path: str | os.PathLike[str]) -> None:
        """Write a .tflite model as an aligned C array, named after the file."""
        from quantizer.formats.tflite.c_array import write_c_array

        if self.format != "tflite":
            raise OptionError("--c-array is for .tflite models")
        refuse_overwriting(Path(path), *self._inputs)
        write_c_array(self.to_bytes(), Path(path))

    def save_recipe(self, path: str | os.PathLike[str]) -> None:
        """Write a recipe that, with the same samples, gives this model again: JSON if named so, or else TOML."""
        refuse_overwriting(Path(path), *self._inputs)
        content = recipe_content(self._recipe)
        is_json = Path(path).suffix.lower() == ".json"
        write_text(path, json.dumps(content, indent=2) + "\n" if is_json else as_toml(content))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": JSON_VERSION,
            "tool_version": __version__,
            "format": self.format,
            "bytes_before": self.bytes_before,
            "bytes_after": self.bytes_after,
            "runtime": self.runtime,
            "snr_db": self.snr_db,
            "samples": self.samples,
            "outputs": [asdict(output) for output in self.outputs],
            "layers": [_layer_content(layer) for layer in self.plan],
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


def _layer_content(layer: LayerPlan) -> dict[str, Any]:
    content = asdict(layer)
    details = content["encoding"] if layer.encoding.has_integer_weights else dict.fromkeys(content["encoding"])
    return {**content, **details, "encoding": str(layer.encoding), "scheme": layer.encoding.scheme}


def _exact_recipe(job: Job, built: Built) -> Recipe:
    """One rule for each encoding, naming its layers."""
    names = defaultdict(list)
    for layer, choice in built.planned.items():
        names[choice.encoding, job.requests[layer].rounding].append(layer.name)
    rules = []
    for (encoding, rounding), layers in names.items():
        settings = Settings(encoding.scheme)
        if encoding.has_integer_weights:
            settings = Settings(encoding.scheme, encoding.bits, encoding.granularity, encoding.block_size or None)
        if encoding != UNCHANGED or rounding != "auto":
            settings = replace(settings, rounding=rounding)
        rules.append(Rule(settings, tuple(layers)))
    defaults = Settings(job.recipe.settings.scheme, min_elements=0)
    statistics = "sequential" if built.is_sequential else "float"
    return replace(job.recipe, settings=defaults, rules=tuple(rules), statistics=statistics)
