"""Preprocessing as a Hugging Face model does it, by the `transformers` package's own classes and the model's settings.

Nothing is downloaded, and code that the settings name is never run.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from quantizer.core.errors import DataError, OptionError
from quantizer.core.model import Port
from quantizer.data import feeds
from quantizer.data.export import Export
from quantizer.numerics import Array
from tflite_schema.graph import printable

INSTALL = "pip install transformers"


@dataclass(frozen=True)
class Processor:
    """Turns one picture or one waveform into arrays by name, the main one first."""

    arrays: Callable[[Array], dict[str, Array]]
    rate: int = 0  # of the sound that it takes
    length: int | None = None  # of the sound that it cuts or pads to, in samples

    def feeds(self, values: Array, inputs: Sequence[Port]) -> dict[Port, Array] | None:
        """Return an array for each input, or None if it makes none that fits one of them."""
        arrays, fed = self.arrays(values), {}
        for port in inputs:
            name = feeds.name_for(port, arrays) or (next(iter(arrays)) if len(inputs) == 1 else None)
            array = arrays.get(name or "")
            # A converter to .tflite may have moved the channels last.
            forms = () if array is None else (array, np.moveaxis(array, min(1, array.ndim - 1), -1))
            if (fitting := next((each for each in forms if feeds.fitted_shape(each.shape, port)), None)) is None:
                return None
            fed[port] = fitting
        return fed


def is_installed() -> bool:
    return find_spec("transformers") is not None


def image_processor(export: Export) -> Processor | None:
    """Return what takes 8-bit RGB pixels as (height, width, 3), if the model has settings for pictures."""
    if not export.preprocessor("image_processor"):
        return None
    process = _loaded("AutoImageProcessor", export, "pictures", "or give --image-range, --image-mean and --image-std")

    def arrays(pixels: Array) -> dict[str, Array]:
        with _failing(f"the preprocessor of {export.folder} failed on a picture"):
            return _as_arrays(process(pixels, input_data_format="channels_last", return_tensors="np"))

    return Processor(arrays)


def sound_processor(export: Export) -> Processor | None:
    """Return what takes one channel of sound from -1 to 1, if the model has settings for sound."""
    if not export.preprocessor("feature_extractor"):
        return None
    process = _loaded("AutoFeatureExtractor", export, "sound", "or compute its features with --preprocess")
    process.dither = 0  # random noise would make each reading of a file differ

    def arrays(sound: Array) -> dict[str, Array]:
        with _failing(f"the preprocessor of {export.folder} failed on a sound"):
            settings = {"sampling_rate": process.sampling_rate, "return_attention_mask": True, "return_tensors": "np"}
            return _as_arrays(process(sound.astype(np.float32), **settings))

    return Processor(arrays, int(process.sampling_rate), getattr(process, "n_samples", None))


def has_chat_template(export: Export) -> bool:
    return bool(export.file("chat_template.jinja") or export.read("tokenizer_config.json").get("chat_template"))


def chat_template(export: Export) -> Callable[[list[dict[str, str]]], str]:
    """Return what writes a chat as the model was trained to read it. The template runs in Jinja's sandbox."""
    tokenizer = _loaded("AutoTokenizer", export, "chats", "or give plain text")

    def text(messages: list[dict[str, str]]) -> str:
        with _failing(f"the chat template of {export.folder} refuses it"):
            return str(tokenizer.apply_chat_template(messages, tokenize=False))

    return text


def _loaded(kind: str, export: Export, what: str, other_way: str) -> Any:
    if not is_installed():
        raise OptionError(f"reading {what} by the settings in {export.folder} needs a package: {INSTALL}, {other_way}")
    with _failing(f"cannot prepare {what} by the settings in {export.folder}", f"; mend them, {other_way}"):
        import transformers

        folder = str(export.folder and export.folder.absolute())
        return getattr(transformers, kind).from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _as_arrays(features: Any) -> dict[str, Array]:
    return {name: np.asarray(value) for name, value in features.items()}


@contextmanager
def _failing(failure: str, advice: str = "") -> Iterator[None]:
    """Give the library's errors as this one's, and hold back its advice on PyTorch, which is not needed."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # its exceptions share no base
        cause = "they name code of their own, which is never run" if "trust_remote_code" in str(error) else error
        raise DataError(f"{failure}: {printable(' '.join(str(cause).split()))[:300].rstrip('.')}{advice}") from error
    finally:
        logging.disable(level)
