"""Files of weights that a model names, and that lie beside it."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quantizer.core.ledger import current
from tflite_schema.graph import FormatError, printable


class DataFiles:
    """Maps each file once. One outside the model's folder is refused, or any file could be copied to the output."""

    def __init__(self, model: Path | None, error: type[Exception] = FormatError) -> None:
        self._model, self._error = model, error
        self.opened: dict[Path, NDArray[np.uint8]] = {}

    def open(self, location: str) -> NDArray[np.uint8]:
        shown = printable(location)
        if not location or "\0" in location:
            raise self._error("it has external weights, but names no file for them")
        if self._model is None:
            raise self._error(f"its weights are in the file {shown}; give the model's path, so that it can be found")
        file = Path(os.path.realpath(self._model.parent / location))
        if file not in self.opened:
            # In a download cache, the model and its data are both links into one other folder.
            folders = Path(os.path.realpath(self._model.parent)), Path(os.path.realpath(self._model)).parent
            if Path(location).anchor or not any(file.is_relative_to(folder) for folder in folders):
                raise self._error(f"its data file {shown} is outside the model's folder; save the model with it inside")
            if not os.path.isfile(file):  # noqa: PTH113 (it never raises)
                raise self._error(f"its data file {shown} is missing; put it beside the model")
            self.opened[file] = np.frombuffer(current().map_model(file), np.uint8)
        return self.opened[file]
