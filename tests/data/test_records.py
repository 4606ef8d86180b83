"""The text that a .jsonl record gives."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantizer import DataError, Port
from support.samples import samples_for

STRINGS = Port("x", "x", (1,), (False,), np.dtype(object))
SENTENCE = "a sentence of some length"


def texts(folder, *records):
    lines = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in records]
    (folder / "a.jsonl").write_bytes(b"\n".join(lines))
    return [sample.feeds["x"].item().decode() for sample in samples_for(folder / "a.jsonl", [STRINGS])]


def turns(role, key, *contents):
    return [{role: "someone", key: content} for content in contents]


def part(text):
    return {"type": "text", "text": text}


SHAPES = {
    "string": lambda a, b: f"{a}\n{b}",
    "text": lambda a, b: {"title": "T", "text": f"{a}\n{b}"},
    "capitals": lambda a, b: {"Response": b, " Prompt": a},
    "messages": lambda a, b: {"prompt": a, "messages": turns("role", "content", a, b)},
    "conversations": lambda a, b: {"conversations": turns("from", "value", a, b)},
    "system beside": lambda a, b: {"conversations": turns("from", "value", b), "system": a},
    "caption beside": lambda a, b: {"text": "T", "conversations": turns("from", "value", a, b)},
    "parts": lambda a, b: {"messages": turns("role", "content", a, [{"type": "image", "data": "AAAA"}, part(b)])},
    "empty part": lambda a, b: {"messages": turns("role", "content", a, [part("")], [part(None)], b)},
    "chat's name": lambda a, b: {"text": f"{a}\n{b}", "conversation": SENTENCE},
    "parts alone": lambda a, b: {"role": "user", "content": [part(a), part(b)]},
    "contents": lambda a, b: {"contents": turns("role", "parts", [{"text": a}], [{"text": b}])},
    "tool call": lambda a, b: {"messages": [*turns("role", "content", a, b), {"content": None, "tool_calls": ["f"]}]},
    "bare turns": lambda a, b: turns("role", "content", a, b),
    "plain turns": lambda a, b: {"dialog": [a, b]},
    "paired turns": lambda a, b: {"conversation": [{"assistant": b, "human": a}]},
    "completion": lambda a, b: {"completion": b, "prompt": a, "model": "small-2"},
    "instruction": lambda a, b: {"output": b, "input": "", "instruction": a},
    "preference": lambda a, b: {"rejected": SENTENCE, "chosen": turns("role", "content", b), "prompt": a},
    "answers": lambda a, b: {"question": a, "answers": {"text": [b], "answer_start": [3]}},
    "one unknown field": lambda a, b: {"review": f"{a}\n{b}", "stars": 4},
    "wrapped": lambda a, b: {"row": {"prompt": a, "completion": b}},
}
WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1).filter(str.strip)
BOOKKEEPING = st.dictionaries(st.sampled_from(["id", "prompt_id", "url", "source", "label"]), WORDS)


@given(first=WORDS, second=WORDS, extra=BOOKKEEPING)
def test_every_usual_shape_gives_its_text_in_order_and_nothing_else(tmp_path_factory, first, second, extra):
    records = [shape(first, second) for shape in SHAPES.values()]
    found = texts(tmp_path_factory.mktemp("records"), *(extra | x if isinstance(x, dict) else x for x in records))
    assert dict(zip(SHAPES, found, strict=True)) == dict.fromkeys(SHAPES, f"{first}\n{second}")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"id": "7"}, "holds no text"),
        ({"id": "7", "text": None}, "holds no text"),
        ({"text": None, "note": "empty"}, "has strings in 'note'"),
        ({"id": "7", "conversations": []}, "holds no text"),
        ({"en": "yes", "fr": "oui"}, "has strings in 'en', 'fr'"),
        ({"system": SENTENCE, "exchange": [{"said": "hi"}]}, "has strings in 'system', 'exchange'"),
        ({"question": "Why?", "reply": SENTENCE}, "has strings in 'question', 'reply'"),
        ({"messages": [{"who": "me", "said": "hi"}]}, "has strings in 'who', 'said'"),
        ([{"text": "one"}, {"text": "two"}], "has a list that could be one text or several"),
        (b'{"text": "one", "text": "two"}', "has the field 'text' twice"),
        (b"[" * 100_000, "is not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_record_whose_text_is_in_doubt_is_refused_by_its_line(record, cause, tmp_path):
    with pytest.raises(DataError, match=rf"a\.jsonl, line 2 {cause}"):
        texts(tmp_path, "fine", record)
