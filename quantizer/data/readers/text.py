"""Text as samples: windows for a decoder, and a sample a line for an encoder. A decoder also takes token ids."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.data import processors
from quantizer.data.readers import records
from quantizer.data.readers.annotations import annotated, annotation_name, named
from quantizer.data.readers.array_files import StoredArray
from quantizer.data.readers.request import MAX_SAMPLES, ReadRequest, ReadsText, too_many
from quantizer.data.readers.table_files import MAX_BYTES, read_text, too_long
from quantizer.data.roles import find_roles
from quantizer.data.samples import Sample, Samples
from quantizer.data.tokenizers import Tokenizer
from quantizer.numerics import Array

SUFFIXES = (".txt", ".jsonl")
MAX_TOKENS = 1 << 23
#: A tokenizer takes over 100 bytes of memory for each that it is given at once.
_CHUNK_CHARACTERS = 1 << 16
#: Where an encoder takes any length. BERT and its kin have this many positions.
_LONGEST = 512


def read_folder(folder: Path, files: Sequence[Path], request: ReadRequest) -> Samples:
    source = str(files[0] if len(files) == 1 else folder)
    if sum(path.stat().st_size for path in files) > MAX_BYTES:
        raise too_long(source, f"{MAX_BYTES >> 20} MiB")
    texts, lines = dict[str, list[str]](), _Records(request)
    for path in files:
        name, content = path.relative_to(folder).as_posix(), read_text(path)
        if path.suffix.lower() == ".txt" and request.decoder:
            texts[name] = [content]
            continue
        for number, line in enumerate(content.split("\n"), 1):
            if line.strip():
                is_record = path.suffix.lower() == ".jsonl"
                texts[f"{name}:{number}"] = lines.read(line, f"{path}, line {number}") if is_record else [line.strip()]
    samples = read_texts(texts, request, source).with_warnings(*lines.warnings)
    is_annotated = lines.name is not None and len(lines.annotations) == len(texts)
    return annotated(samples, lines.annotations, str(lines.name), request) if is_annotated else samples


class _Records:
    """Reads the lines of .jsonl files, and keeps the label or the reference of each."""

    def __init__(self, request: ReadRequest) -> None:
        self._request, self.annotations, self.warnings = request, list[Any](), list[str]()
        self.name: str | None = None  # of the field that holds those

    def read(self, line: str, where: str) -> list[str]:
        record, request = records.parsed(line, where), self._request
        if isinstance(record, dict) and not request.decoder:
            name = annotation_name(record, request, where)
            self.name = self.name or name
            # A record that has only an "output" or a "summary" is its own text.
            self.annotations.append(record.pop(name) if name and len(record) > 1 else None)
        if given := request.options.text_columns:
            request.used.add("text_column")
            fields = (
                record[named(x, record if isinstance(record, dict) else (), "--text-column", where)] for x in given
            )
            return [records.record_texts({"text": field}, where)[0] for field in fields]
        texts = records.record_texts(record, where)
        if request.decoder and (chat := records.chat_of(record)) and self._template:
            try:
                return [self._template(chat)]
            except DataError as error:
                raise DataError(f"{where}: {error}") from error
        return texts

    @cached_property
    def _template(self) -> Callable[[list[dict[str, str]]], str] | None:
        export = self._request.options.export
        if not processors.has_chat_template(export):
            return None
        if processors.is_installed():
            return processors.chat_template(export)
        self.warnings.append(f"chats were read without the model's template, which needs {processors.INSTALL}")
        return None


def takes_text(request: ReadRequest) -> bool:
    """Tell whether the model reads strings or tokens."""
    inputs = request.inputs_among()
    if all(port.dtype.kind == "f" for port in inputs) and not request.decoder:
        return False
    if any(port.dtype.kind in "SUO" for port in inputs):
        return len(inputs) == 1
    roles = find_roles(request.model.layers, request.entry, request.metadata)
    return any(role.kind == "tokens" for role in roles) or request.decoder is not None


def read_texts(texts: Mapping[str, Sequence[str]], request: ReadRequest, source: str) -> Samples:
    """Return the samples for texts by name. Each is in pieces, and an encoder takes two pieces as a pair."""
    if len(texts) > MAX_SAMPLES:
        raise too_many(source)
    if request.decoder is None:
        return _for_encoder(texts, request, source)
    joined = "\n\n".join(filter(None, ("\n".join(pieces).strip() for pieces in texts.values())))
    tokenizer = _tokenizer(request, source)
    ids = np.concatenate([np.zeros(0, int), *(np.array(tokenizer.encode(chunk), int) for chunk in _chunks(joined))])
    _check_ids(ids, request.decoder.vocabulary, f"the tokenizer is not this model's: for {source} it gives")
    return _with_note(request.decoder.windows(ids, tokenizer, source), tokenizer)


def _with_note(samples: Samples, tokenizer: Tokenizer | None) -> Samples:
    return replace(samples, notes=(*samples.notes, tokenizer.note)) if tokenizer and tokenizer.note else samples


def token_ids(arrays: Mapping[str, StoredArray | Array], request: ReadRequest, source: str) -> Samples | None:
    """Windows from one array of ids, with or without its attention mask. None if the arrays are anything else."""
    named = [array for name, array in arrays.items() if name != "attention_mask"]
    if len(named) != 1 or named[0].dtype.kind not in "iu" or not (decoder := request.decoder):
        return None
    if len(named[0].shape) > 1 and decoder.takes_as_inputs(len(arrays)):
        return None
    if np.prod(named[0].shape, dtype=float) > MAX_TOKENS:
        raise too_long(source, f"{MAX_TOKENS:,} tokens")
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


def _for_encoder(texts: Mapping[str, Sequence[str]], request: ReadRequest, source: str) -> Samples:
    names, inputs = list(texts), request.inputs_among()
    takes_strings = len(inputs) == 1 and inputs[0].dtype.kind in "SUO"
    encode = None if takes_strings else _Encoding(request, source)

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for name in map(names.__getitem__, indices):
            arrays = encode(texts[name]) if encode else {inputs[0]: np.array("\n".join(texts[name]).encode(), object)}
            yield request.sample(arrays, None, name, source)

    return _with_note(request.samples(source, len(names), read), request.tokenizer if encode else None)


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
        stated = request.options.export.read("tokenizer_config.json").get("model_max_length")
        self._longest = min(stated, _LONGEST) if isinstance(stated, int) and stated > 0 else _LONGEST

    def __call__(self, pieces: Sequence[str]) -> dict[Port, Array]:
        tokenizer, port = self._tokenizer, self._ids.port
        length = None if port.dynamic[-1] else port.shape[-1]
        first, second = pieces if len(pieces) == 2 else ("\n".join(pieces), "")
        between = tokenizer.between if second else ()
        room = max((length or self._longest) - len(tokenizer.before) - len(between) - len(tokenizer.after), 0)
        ours, theirs = (tokenizer.encode(text[:_CHUNK_CHARACTERS]) if text else [] for text in (first, second))
        ours = ours[: max(room - len(theirs), room // 2)]  # the longer of a pair is cut first
        opening = [*tokenizer.before, *ours, *between]
        ids = np.array([*opening, *theirs[: room - len(ours)], *tokenizer.after], int)
        _check_ids(ids, self._ids.vocabulary, f"the tokenizer is not this model's: for {self._source} it gives")
        places = np.arange(length or max(len(ids), 1))
        padded = np.pad(ids, (0, max(len(places) - len(ids), 0)), constant_values=tokenizer.padding)
        types = tokenizer.second_type * ((places >= len(opening)) & (places < len(ids))) if second else 0 * places
        values = {"tokens": padded, "mask": places < len(ids), "zeros": types, "positions": places}
        return {role.port: values[role.kind] for role in self._roles}
