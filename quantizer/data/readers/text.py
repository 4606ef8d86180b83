"""Text as samples: windows for a decoder, and a sample a line for an encoder. A decoder also takes token ids."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.data.readers.array_files import StoredArray
from quantizer.data.readers.records import record_text
from quantizer.data.readers.request import MAX_SAMPLES, ReadRequest, ReadsText, too_many
from quantizer.data.roles import find_roles
from quantizer.data.samples import Sample, Samples
from quantizer.data.tokenizers import Tokenizer
from quantizer.numerics import Array

SUFFIXES = (".txt", ".jsonl")
#: Calibration and measurement together read under 200 kB.
MAX_BYTES, MAX_TOKENS = 32 << 20, 1 << 23
#: A tokenizer takes over 100 bytes of memory for each that it is given at once.
_CHUNK_CHARACTERS = 1 << 16
#: Where an encoder takes any length. BERT and its kin have this many positions.
_LONGEST = 512


def read_folder(folder: Path, files: Sequence[Path], request: ReadRequest) -> Samples:
    if sum(path.stat().st_size for path in files) > MAX_BYTES:
        raise _too_long(str(files[0] if len(files) == 1 else folder), f"{MAX_BYTES >> 20} MiB")
    texts = {}
    for path in files:
        name, content = path.relative_to(folder).as_posix(), _content(path)
        if path.suffix.lower() == ".txt" and request.decoder:
            texts[name] = content
            continue
        for number, line in enumerate(content.split("\n"), 1):
            if line.strip():
                is_record = path.suffix.lower() == ".jsonl"
                texts[f"{name}:{number}"] = record_text(line, f"{path}, line {number}") if is_record else line.strip()
    return read_texts(texts, request, str(files[0] if len(files) == 1 else folder))


def read_texts(texts: Mapping[str, str], request: ReadRequest, source: str) -> Samples:
    """By name."""
    if len(texts) > MAX_SAMPLES:
        raise too_many(source)
    if request.decoder is None:
        return _for_encoder(texts, request, source)
    joined = "\n\n".join(text.strip() for text in texts.values() if text.strip())
    tokenizer = _tokenizer(request, source)
    ids = np.concatenate([np.zeros(0, int), *(np.array(tokenizer.encode(chunk), int) for chunk in _chunks(joined))])
    _check_ids(ids, request.decoder.vocabulary, f"the tokenizer is not this model's: for {source} it gives")
    return request.decoder.windows(ids, tokenizer, source)


def token_ids(arrays: Mapping[str, StoredArray | Array], request: ReadRequest, source: str) -> Samples | None:
    """Windows from one array of ids, with or without its attention mask. None if the arrays are anything else."""
    named = [array for name, array in arrays.items() if name != "attention_mask"]
    if len(named) != 1 or named[0].dtype.kind not in "iu" or not (decoder := request.decoder):
        return None
    if len(named[0].shape) > 1 and decoder.takes_as_inputs(len(arrays)):
        return None
    if np.prod(named[0].shape, dtype=float) > MAX_TOKENS:
        raise _too_long(source, f"{MAX_TOKENS:,} tokens")
    ids, mask = _whole(named[0]), arrays.get("attention_mask")
    if mask is not None and mask.shape != ids.shape:
        raise DataError(f"{source} has token ids of shape {ids.shape}, but an attention_mask of shape {mask.shape}")
    return _windows(ids.ravel() if mask is None else ids[_whole(mask) != 0], decoder, request.tokenizer, source)


def _windows(ids: Array, decoder: ReadsText, tokenizer: Tokenizer | None, source: str) -> Samples:
    _check_ids(ids, decoder.vocabulary, f"{source} holds")
    start = tokenizer.before if tokenizer else ()
    is_started = np.array_equal(ids[: len(start)], start)
    return decoder.windows(ids[len(start) if is_started else 0 :].astype(np.int64), tokenizer, source)


def _whole(array: StoredArray | Array) -> Array:
    return array.whole() if isinstance(array, StoredArray) else array


def _too_long(source: str, limit: str) -> DataError:
    return DataError(f"{source} is over the limit of {limit} of text; 100 kB is enough, so give a part of it")


def _content(path: Path) -> str:
    try:
        content = path.read_text("utf-8-sig")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not UTF-8 text; save it as that ({error})") from error
    if "\0" in content:
        raise DataError(f"{path} is not UTF-8 text; save it as that (it holds zero bytes)")
    return content


def _chunks(text: str) -> Iterator[str]:
    """Cut before a space, which belongs to the next word's token."""
    start = 0
    while start < len(text):
        stop = start + _CHUNK_CHARACTERS
        stop = space if stop < len(text) and (space := text.rfind(" ", start + 1, stop)) > 0 else stop
        yield text[start:stop]
        start = stop


def _tokenizer(request: ReadRequest, source: str) -> Tokenizer:
    if request.tokenizer is None:
        raise DataError(
            f"{source} is text, and {request.model.name} has no tokenizer of its own; "
            "give --tokenizer with its tokenizer.json or SentencePiece model"
        )
    return request.tokenizer


def _check_ids(ids: Array, vocabulary: int, subject: str) -> None:
    if (wrong := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise DataError(f"{subject} token {wrong[0]}, but the model's run from 0 to {vocabulary - 1}")


def _for_encoder(texts: Mapping[str, str], request: ReadRequest, source: str) -> Samples:
    names, inputs = list(texts), request.inputs_among()
    takes_strings = len(inputs) == 1 and inputs[0].dtype.kind in "SUO"
    encode = None if takes_strings else _Encoding(request, source)

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for name in map(names.__getitem__, indices):
            arrays = encode(texts[name]) if encode else {inputs[0]: np.array(texts[name].encode(), object)}
            yield request.sample(arrays, None, name, source)

    return request.samples(source, len(names), read)


class _Encoding:
    """One text as an encoder's inputs: cut to its length or padded to it, between the marks of its ends."""

    def __init__(self, request: ReadRequest, source: str) -> None:
        self._roles = find_roles(request.model.layers, request.entry, request.metadata)
        tables = [role for role in self._roles if role.kind == "tokens"]
        unknown = [role.port.name for role in self._roles if role.kind not in ("tokens", "mask", "zeros", "positions")]
        if len(tables) != 1 or unknown:
            why = (
                f"nothing says what input {unknown[0]!r} takes" if tables and unknown else "it has no one input of ids"
            )
            raise DataError(f"{source} is text, which {request.model.name} cannot be given: {why}")
        self._tokenizer, self._source, self._ids = _tokenizer(request, source), source, tables[0]

    def __call__(self, text: str) -> dict[Port, Array]:
        tokenizer, port = self._tokenizer, self._ids.port
        length = None if port.dynamic[-1] else port.shape[-1]
        room = max((length or _LONGEST) - len(tokenizer.before) - len(tokenizer.after), 0)
        ids = np.array([*tokenizer.before, *tokenizer.encode(text[:_CHUNK_CHARACTERS])[:room], *tokenizer.after], int)
        _check_ids(ids, self._ids.vocabulary, f"the tokenizer is not this model's: for {self._source} it gives")
        places = np.arange(length or max(len(ids), 1))
        padded = np.pad(ids, (0, max(len(places) - len(ids), 0)), constant_values=tokenizer.padding)
        values = {"tokens": padded, "mask": places < len(ids), "zeros": 0 * places, "positions": places}
        return {role.port: values[role.kind] for role in self._roles}
