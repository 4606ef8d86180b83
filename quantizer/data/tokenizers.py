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
from quantizer.formats.metadata import read_tokenizer
from tflite_schema.graph import printable

#: The largest that are published, with a quarter of a million tokens, take 35 MB.
MAX_BYTES = 128 << 20
_PROBED = 1024  # tokens searched for an ordinary word; BERT's first thousand are reserved
_FILE_NAMES = ("tokenizer.json", "tokenizer.model", "spiece.model")


@dataclass(frozen=True, slots=True)
class Tokenizer:
    encode: Callable[[str], list[int]]  # without the tokens that mark a text's ends
    decode: Callable[[list[int]], str]
    id_of: Callable[[str], int | None]
    before: tuple[int, ...] = ()  # what the model wants before a text, such as <s> or [CLS]
    after: tuple[int, ...] = ()
    padding: int = 0

    def spelled(self, tokens: Sequence[int]) -> list[str]:
        """Each token's text. It is read after the one before, since a first token loses its leading space."""
        pieces = []
        for at, token in enumerate(tokens):
            before = list(tokens[max(at - 1, 0) : at])
            lead, both = self.decode(before), self.decode([*before, token])
            pieces.append(both[len(lead) :] if both.startswith(lead) else self.decode([token]))
        return pieces


def open_tokenizer(path: str | os.PathLike[str] | None, model: Model) -> Tokenizer | None:
    """The one that was named, or else the bundle's own. A bundle's start token counts for either."""
    stored = read_tokenizer(model)
    if path is not None:
        tokenizer = _parsed(_read(tokenizer_file(path)), str(path))
    elif stored:
        tokenizer = _parsed(stored.content, f"the tokenizer of {model.name}")
    else:
        return None
    start = stored and stored.start_token
    if isinstance(start, str) and start:
        known = tokenizer.id_of(start)
        start = tuple(tokenizer.encode(start)) if known is None else (known,)
    return replace(tokenizer, before=start) if isinstance(start, tuple) and start else tokenizer


def tokenizer_file(path: str | os.PathLike[str]) -> Path:
    """A checkpoint's folder stands for the tokenizer in it."""
    return next((file for name in _FILE_NAMES if os.path.isfile(file := Path(path, name))), Path(path))  # noqa: PTH113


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
    return replace(found, encode=encode, decode=_failing(f"{name} cannot decode the model's tokens")(found.decode))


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
    pads = [(settings.get("padding") or {}).get("pad_id"), *map(tokenizer.token_to_id, ("[PAD]", "<pad>")), 0]
    return Tokenizer(
        encode,
        lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
        tokenizer.token_to_id,
        marked[:at],
        marked[at + len(bare) :],
        next(pad for pad in pads if pad is not None),
    )


def _sentencepiece(library: Any, content: bytes) -> Tokenizer:
    model = library.SentencePieceProcessor()
    model.LoadFromSerializedProto(content)
    return Tokenizer(
        model.encode,
        lambda ids: model.decode([each for each in ids if each < len(model)]),  # a model's table may be padded
        lambda piece: found if model.id_to_piece(found := model.piece_to_id(piece)) == piece else None,
        (model.bos_id(),) if model.bos_id() >= 0 else (),
        (model.eos_id(),) if model.eos_id() >= 0 else (),
        max(model.pad_id(), 0),
    )
