"""How an encoder-decoder's application starts a text, picks each token, and ends it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantizer.core.errors import DataError
from quantizer.data.export import Export
from quantizer.data.tokenizers import Tokenizer
from quantizer.numerics import Array

#: Half a minute of quick speech is about this many tokens, and Whisper's own decoding stops at about as many.
MOST_TOKENS = 224
#: What a multilingual Whisper is prompted with after its language, and how its other tokens are spelled.
_START, _TASK, _PLAIN, _END = "<|startoftranscript|>", "<|transcribe|>", "<|notimestamps|>", "<|endoftext|>"
_ENGLISH_START = 50257  # in the Whispers that know only English, which are told neither a language nor a task


@dataclass(frozen=True)
class Generation:
    """The rules of greedy decoding."""

    prompt: tuple[tuple[int, ...], ...]  # for each place, the tokens that the model may pick from, such as languages
    ends: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    longest: int = MOST_TOKENS
    is_guessed: bool = False  # whether nothing said how a text starts

    def pick(self, scores: Array, place: int, may_end: bool = True) -> int:
        """Return the best token that is allowed at that place in the text."""
        if place < len(self.prompt):
            return max(self.prompt[place], key=scores.__getitem__)
        barred = [*self.suppressed, *(self.suppressed_first if place == len(self.prompt) else ())]
        allowed = np.nan_to_num(scores, nan=-np.inf)
        allowed[[*barred, *(() if may_end else self.ends)]] = -np.inf
        return int(allowed.argmax())


def find_generation(export: Export, tokenizer: Tokenizer | None, vocabulary: int) -> Generation:
    """Return the rules in the model's settings, or else those that its tokenizer shows."""
    settings = {
        key: x
        for each in (export.config, export.read("generation_config.json"))
        for key, x in each.items()
        if x is not None
    }
    try:
        found = (
            _from_settings(settings) if "decoder_start_token_id" in settings else _from_tokenizer(tokenizer, vocabulary)
        )
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise DataError(f"the generation settings in {export.folder} are damaged: {error!r}") from error
    used = [
        token for tokens in (*found.prompt, found.ends, found.suppressed, found.suppressed_first) for token in tokens
    ]
    if wrong := [token for token in used if not 0 <= token < vocabulary]:
        raise DataError(
            f"the settings or the tokenizer are not this model's: they name token {wrong[0]}, "
            f"but the model's run from 0 to {vocabulary - 1}"
        )
    return found


def _from_settings(settings: dict[str, Any]) -> Generation:
    prompt = [_ids(settings["decoder_start_token_id"])]
    if languages := settings.get("lang_to_id"):
        named = languages.get(settings.get("language")) or languages.get(f"<|{settings.get('language')}|>")
        prompt += [_ids(named or languages.values()), _ids(settings["task_to_id"][settings.get("task", "transcribe")])]
    elif "forced_bos_token_id" in settings:
        prompt.append(_ids(settings["forced_bos_token_id"]))
    else:
        prompt += [_ids(token) for _, token in settings.get("forced_decoder_ids", ()) if token is not None]
    if (plain := _ids(settings.get("no_timestamps_token_id", ()))) and plain not in prompt:
        prompt.append(plain)
    barred = [words[0] for words in settings.get("bad_words_ids", ()) if len(words) == 1]
    limits = (settings.get(key, MOST_TOKENS) for key in ("max_target_positions", "max_position_embeddings"))
    return Generation(
        tuple(filter(None, prompt)),
        _ids(settings.get("eos_token_id", ())),
        _ids([*settings.get("suppress_tokens", ()), *barred]),
        _ids(settings.get("begin_suppress_tokens", ())),
        min(MOST_TOKENS, *map(int, limits)),
    )


def _from_tokenizer(tokenizer: Tokenizer | None, vocabulary: int) -> Generation:
    """Whisper's special tokens have names. T5 and its kin start with their padding, and end as their inputs do."""
    if tokenizer is None:
        return Generation(((0,),), is_guessed=True)
    start, task, plain, end = map(tokenizer.id_of, (_START, _TASK, _PLAIN, _END))
    if start is None or task is None or plain is None or end is None:
        return Generation(((tokenizer.padding,),), tokenizer.after, is_guessed=True)
    # Its languages lie between the start and the two tasks.
    asked = () if start == _ENGLISH_START else (tuple(range(start + 1, task - 1)), (task,))
    return Generation(((start,), *asked, (plain,)), (end,), tuple(range(start, vocabulary)))


def _ids(value: Any) -> tuple[int, ...]:
    return tuple(map(int, value)) if isinstance(value, Iterable) else (int(value),)
