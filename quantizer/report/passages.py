"""The passages on which a decoder's predictions changed most, and the transcripts that changed."""

from quantizer.evaluation.predictions import Guesses, PredictedWindow, Predictions
from quantizer.evaluation.transcripts import Transcripts, aligned
from quantizer.report.findings import Guess, Passage, TokenReport, TranscriptReport, Words

_PASSAGES, _LEAD_TOKENS, _TRANSCRIPTS = 3, 12, 20


def worst_passages(predictions: Predictions) -> tuple[Passage, ...]:
    tokenizer = predictions.samples.tokenizer

    def spelled(tokens: list[int]) -> list[str]:
        return tokenizer.spelled(tokens) if tokenizer else [f" {token}" for token in tokens]

    def passage(window: PredictedWindow) -> Passage:
        count = len(window.nats)
        tokens = window.tokens[-count - _LEAD_TOKENS :].tolist()
        texts, first = spelled(tokens), len(tokens) - count

        def guess(guesses: Guesses, at: int) -> Guess:
            return Guess(spelled([tokens[first + at - 1], int(guesses.choices[at])])[1], float(guesses.chances[at]))

        predicted = (
            TokenReport(texts[first + at], float(window.nats[at]), guess(window.before, at), guess(window.after, at))
            for at in range(count)
        )
        return Passage(window.name, float(window.nats.mean()), "".join(texts[:first]), tuple(predicted))

    changed = [window for window in predictions.windows if window.nats.any()]
    return tuple(map(passage, sorted(changed, key=lambda window: -window.nats.max())[:_PASSAGES]))


def changed_transcripts(transcripts: Transcripts) -> tuple[TranscriptReport, ...]:
    """Return those in which the most words changed, the worst first."""
    changed = [each for each in zip(transcripts.to_float.after, transcripts.texts, strict=True) if each[0]]
    return tuple(
        TranscriptReport(
            text.name,
            tuple(Words(" ".join(before), " ".join(after)) for before, after in aligned(text.before, text.after)),
            None if text.reference is None else " ".join(text.reference),
        )
        for _, text in sorted(changed, key=lambda each: -each[0])[:_TRANSCRIPTS]
    )
