"""The text of a .jsonl record, in the shapes that collections of documents, instructions and chats usually have."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from quantizer.core.errors import DataError

_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue", "turns", "contents")
_WHOLE_TEXTS = ("text", "content", "sentence", "document")
#: These are joined in this order, which is how a model would meet them.
_PIECES = (
    "system", "system_prompt", "title", "instruction", "context", "passage", "input", "inputs", "prompt", "question",
    "query", "human", "user", "choices", "premise", "hypothesis", "sentence1", "sentence2", "body", "article",
    "dialogue", "summary", "response", "output", "outputs", "completion", "answer", "answers", "solution", "target",
    "targets", "assistant", "chosen", "value", "parts", "message",
)  # fmt: skip
#: An encoder reads these as two segments.
_PAIRS = (
    ("sentence1", "sentence2"), ("premise", "hypothesis"), ("question", "context"), ("question", "passage"),
    ("query", "passage"), ("query", "document"), ("question", "sentence"), ("question1", "question2"),
    ("text", "text_pair"),
)  # fmt: skip
TEXT_NAMES = frozenset((*_WHOLE_TEXTS, *_PIECES, *(name for pair in _PAIRS for name in pair)))
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
#: Fields that describe a record, or hold what the model is not meant to read.
_NOT_TEXT = re.compile(
    r"(.*[_ ])?(id|ids|uid|uuid|idx|index|key|hash|url|path|name|date|time|timestamp|type)|role|from|speaker|author"
    r"|labels?|category|tags|source|split|lang|language|license|meta|metadata|rejected|tools|tool_calls|function_call"
    r"|images?|audio|video|(inline|file)_?data"
)
_MEDIA = re.compile(r"image|audio|video|file|tool_use")
#: A longer string is no tag, and no SHA-256 hash.
_TAG_WORDS, _TAG_BYTES = 3, 64


def parsed(line: str, where: str) -> Any:
    """Return one line's record, with the names of its fields in lower case. `where` names the line in an error."""
    with _reading(where):
        return json.loads(line, object_pairs_hook=_fields)


def record_texts(record: Any, where: str) -> list[str]:
    """Return a record's text, or its two texts if they make a pair, as a question and a passage do."""
    pair = known_fields(record) if isinstance(record, dict) else ()
    is_pair = pair in _PAIRS and all(isinstance(record[key], str) and record[key] for key in pair)
    with _reading(where):
        strings = [record[key] for key in pair] if is_pair else _strings(record)
    if not strings:
        raise DataError(f'{where} holds no text; a record looks like {{"text": "..."}}')
    return list(map(_whole, strings if is_pair else ["\n".join(filter(None, strings))]))


def known_fields(names: Collection[str]) -> tuple[str, ...]:
    """Return those of a record's fields or a table's columns that are known to hold its text, in their order."""
    pieces = tuple(name for name in _PIECES if name in names)
    pair = next((pair for pair in _PAIRS if all(name in names for name in pair) and set(pieces) <= set(pair)), ())
    return pair or next(((name,) for name in _WHOLE_TEXTS if name in names), pieces)


def chat_of(record: Any) -> list[dict[str, str]] | None:
    """Return a record's messages as a chat template takes them, or None unless each has a speaker."""
    lists = [record.get(key) for key in _CHATS] if isinstance(record, dict) else [record]
    turns = next((each for each in lists if each and isinstance(each, list)), [])
    roles = [turn.get("role") or turn.get("from") if isinstance(turn, dict) else None for turn in turns]
    if not roles or not all(isinstance(role, str) for role in roles):
        return None
    messages = [
        {"role": _ROLES.get(str(role).lower(), str(role).lower()), "content": _whole("\n".join(_strings(turn)))}
        for role, turn in zip(roles, turns, strict=True)
    ]
    system = record.get("system") if isinstance(record, dict) else None
    return (
        [{"role": "system", "content": _whole(system)}, *messages] if system and isinstance(system, str) else messages
    )


def _whole(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except DataError as doubt:
        raise DataError(f'{where} {doubt}; write each record as {{"text": "..."}} on a line of its own') from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is not JSON ({error}); a .jsonl file has one whole record on each line") from error


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        key = name.strip().lower()
        if fields.setdefault(key, value) != value and key in (*_CHATS, *_WHOLE_TEXTS, *_PIECES):
            raise DataError(f"has the field {key!r} twice")
    return fields


def _strings(value: Any, is_named: bool = False) -> list[str]:
    """Return the pieces of a value's text. `is_named` says that it is in a field which is known to hold one text."""
    if isinstance(value, dict):
        return _from_fields(value)
    if not isinstance(value, list):
        return [value] if isinstance(value, str) else []
    if not is_named and not all(isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in value):
        raise DataError("has a list that could be one text or several")
    parts = [part for part in value if not (isinstance(part, dict) and _MEDIA.search(str(part.get("type"))))]
    return [text for part in parts for text in _strings(part, is_named=True)]


def _from_fields(record: dict[str, Any]) -> list[str]:
    def read(*keys: str) -> list[str]:
        return [text for key in keys for text in _strings(record.get(key), is_named=True)]

    whole = next(filter(any, map(read, _WHOLE_TEXTS)), [])
    if chat := next(filter(any, (read(key) for key in _CHATS if isinstance(record.get(key), list | dict))), []):
        # A text beside a chat is either that chat in a template, or a mere caption.
        return max(whole, read("system", "system_prompt") + chat, key=lambda texts: sum(map(len, texts)))
    if whole:
        return whole
    known = [key for key in _PIECES if any(read(key))]
    unread = [key for key in record if key not in (*_PIECES, *_WHOLE_TEXTS) and not _NOT_TEXT.fullmatch(key)]
    others = [key for key in unread if _holds(record[key])]
    if len(others) == 1 and not known and not record.keys() & {*_CHATS, *_WHOLE_TEXTS}:
        return _strings(record[others[0]])
    if not set(known) <= {"system", "system_prompt", "title", "user"}:  # these may only introduce a text
        others = [key for key in others if _holds(record[key], _TAG_WORDS, _TAG_BYTES)]
    if others:
        raise DataError(f"has strings in {', '.join(map(repr, [*known, *others]))}, and which are its text is unclear")
    return read(*known, *_WHOLE_TEXTS)


def _holds(value: Any, words: int = 0, size: int = 0) -> bool:
    """Return whether the value holds, at any depth, a string of more words or more bytes than these."""
    if isinstance(value, str):
        return len(value.split()) > words or len(value.encode(errors="replace")) > size
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(_holds(each, words, size) for each in inner)
