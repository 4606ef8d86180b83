"""Text to token ids and back, by a Hugging Face tokenizer.json or a SentencePiece model."""

import importlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from quantizer.core.errors import DataError, OptionError
from quantizer.core.model import Model
from quantizer.data.options import SampleOptions
from quantizer.formats.metadata import read_tokenizer
from quantizer.formats.opening import members_of
from tflite_schema.graph import printable

#: The largest that are published, with a quarter of a million tokens, take 35 MB.
MAX_BYTES = 128 << 20
_PROBED = 1024  # tokens searched for an ordinary word; BERT's first thousand are reserved
FILE_NAMES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


@dataclass(frozen=True, slots=True)
class Tokenizer:
    encode: Callable[[str], list[int]]  # without the tokens that mark a text's ends
    decode: Callable[[list[int]], str]
    plain: Callable[[list[int]], str]  # as `decode`, without the special tokens
    id_of: Callable[[str], int | None]
    before: tuple[int, ...] = ()  # what the model wants before a text, such as <s> or [CLS]
    after: tuple[int, ...] = ()
    padding: int = 0
    between: tuple[int, ...] = ()  # what it wants between the two texts of a pair
    second_type: int = 0  # the token type of a pair's second text
    note: str = ""  # where it was found, if nobody named it

    def spelled(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. It is read after the one before, since a first token loses its leading space."""
        pieces = []
        for at, token in enumerate(tokens):
            before = list(tokens[max(at - 1, 0) : at])
            lead, both = self.decode(before), self.decode([*before, token])
            pieces.append(both[len(lead) :] if both.startswith(lead) else self.decode([token]))
        return pieces


def open_tokenizer(options: SampleOptions, model: Model) -> Tokenizer | None:
    """Return the one that was named, or else the bundle's own, or else the one beside the model.

    A bundle's start token counts for any of them.
    """
    stored = read_tokenizer(model)
    if options.tokenizer is not None:
        tokenizer = _parsed(_read(tokenizer_file(options.tokenizer)), str(options.tokenizer))
    elif stored:
        tokenizer = _parsed(stored.content, f"the tokenizer of {model.name}")
    elif beside := options.export.file(*FILE_NAMES):
        tokenizer = _parsed(_read(beside), str(beside))
        if not members_of(model):
            tokenizer = replace(tokenizer, note=f"The tokenizer is {beside}. --tokenizer names another.")
    else:
        return None
    start = stored and stored.start_token
    if isinstance(start, str) and start:
        known = tokenizer.id_of(start)
        start = tuple(tokenizer.encode(start)) if known is None else (known,)
    return replace(tokenizer, before=start) if isinstance(start, tuple) and start else tokenizer


def optional_tokenizer(options: SampleOptions, model: Model) -> Tokenizer | None:
    """Return it for a job that can do without. Only one that the user named has to be readable."""
    try:
        return open_tokenizer(options, model)
    except (OptionError, DataError):
        if options.tokenizer is not None:
            raise
        return None


def tokenizer_file(path: str | os.PathLike[str]) -> Path:
    """A checkpoint's folder stands for the tokenizer in it."""
    return next((file for name in FILE_NAMES if os.path.isfile(file := Path(path, name))), Path(path))  # noqa: PTH113


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(f"--tokenizer: cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise OptionError(f"--tokenizer: {path} is over the limit of {MAX_BYTES >> 20} MiB")
    return content


def _parsed(content: bytes, name: str) -> Tokenizer:
    is_json = content[:64].removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    package, parse = ("tokenizers", _hugging_face) if is_json else ("sentencepiece", _sentencepiece)
    try:
        library = importlib.import_module(package)
    except ImportError as error:
        raise OptionError(f"reading {name} needs another package: pip install {package}") from error
    with _failing(f"{name} is not a Hugging Face tokenizer.json or a SentencePiece model"):
        found = parse(library, content)
    encode = _failing(f"{name} cannot encode the text")(found.encode)
    decode, plain = (_failing(f"{name} cannot decode the model's tokens")(each) for each in (found.decode, found.plain))
    return replace(found, encode=encode, decode=decode, plain=plain)


@contextmanager
def _failing(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries' exceptions share no base
        raise DataError(f"{failure}: {printable(' '.join(str(error).split()))[:200]}") from error


def _hugging_face(library: Any, content: bytes) -> Tokenizer:
    settings = json.loads(content)
    tokenizer = library.Tokenizer.from_str(json.dumps(settings | {"padding": None, "truncation": None}))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # since version 1

    def encode(text: str) -> list[int]:
        return list(map(int, tokenizer.encode(text, add_special_tokens=False).ids))

    def is_known(word: str) -> bool:
        with suppress(Exception):  # without an unknown token, it fails on a word that it lacks
            return bool(encode(word))
        return False

    word = next(filter(is_known, chain("a", (tokenizer.decode([each]) for each in range(_PROBED)))), "a")
    bare, marked = encode(word), tuple(map(int, tokenizer.encode(word).ids))
    at = next(at for at in range(len(marked) + 1) if list(marked[at : at + len(bare)]) == bare)
    between, second_type = marked[at + len(bare) :], 0
    with suppress(Exception):  # not every tokenizer has a form for pairs
        pair = tokenizer.encode(word, word)
        between, second_type = tuple(map(int, pair.ids))[at + len(bare) : at - len(marked)], int(max(pair.type_ids))
    pads = [(settings.get("padding") or {}).get("pad_id"), *map(tokenizer.token_to_id, ("[PAD]", "<pad>")), 0]
    return Tokenizer(
        encode,
        lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
        lambda ids: tokenizer.decode(ids, skip_special_tokens=True),
        tokenizer.token_to_id,
        marked[:at],
        marked[at + len(bare) :],
        next(pad for pad in pads if pad is not None),
        between,
        second_type,
    )


def _sentencepiece(library: Any, content: bytes) -> Tokenizer:
    model = library.SentencePieceProcessor()
    model.LoadFromSerializedProto(content)

    def decode(ids: list[int]) -> str:
        return str(model.decode([each for each in ids if each < len(model)]))  # a model's table may be padded

    return Tokenizer(
        model.encode,
        decode,
        decode,
        lambda piece: found if model.id_to_piece(found := model.piece_to_id(piece)) == piece else None,
        (model.bos_id(),) if model.bos_id() >= 0 else (),
        (model.eos_id(),) if model.eos_id() >= 0 else (),
        max(model.pad_id(), 0),
    )
