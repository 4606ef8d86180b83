"""The report for a terminal: one screen, the verdict first."""

import textwrap
from collections.abc import Callable, Iterator, Sequence

from quantizer.report.columns import columns
from quantizer.report.findings import Findings, Guess
from quantizer.report.headline import change, classifier, headline
from quantizer.report.layer_names import LayerNames
from quantizer.report.words import metric_title, prediction_lines, share_text, shortened, size_text, snr_text, time_text
from tflite_schema.graph import printable

_OUTPUTS = 4
_LAYERS = 5
_TRANSCRIPTS = 3


def render_text(report: Findings, width: int = 100) -> str:
    """Its first line is the verdict's title. Warnings are left to the caller, as they go elsewhere."""
    found = headline(report)
    head = [
        found.title,
        *(line for text in (found.detail, *report.notes) for line in textwrap.wrap(printable(text), width)),
    ]
    sections = (
        (_totals, _outputs, _layers)
        if report.kl is None
        else (_text_totals, _transcripts if report.transcripts else _passages, _layers)
    )
    parts = (head, *(list(section(report, width)) for section in sections))
    return "\n\n".join("\n".join(part) for part in parts if part)


def _sizes(report: Findings) -> str:
    before, after = report.float_model.bytes, report.quantized_model.bytes
    return f"{size_text(before)} -> {size_text(after)} ({change(before, after, 'smaller', 'larger')})"


def _times(report: Findings) -> str:
    before, after = report.float_model.latency_ms, report.quantized_model.latency_ms
    if before is None or after is None:
        return ""
    return f"{time_text(before)} -> {time_text(after)} ({change(before, after, 'faster', 'slower')})"


def _text_totals(report: Findings, width: int) -> Iterator[str]:
    rows = ("Size", _sizes(report)), *prediction_lines(report.metrics), ("Time for a token", _times(report))
    return (f"{title:<18}{figures}" for title, figures in rows if figures)


def _passages(report: Findings, width: int) -> Iterator[str]:
    def guessed(guess: Guess) -> str:
        return f"{shortened(repr(guess.text), 14)} {guess.probability:.0%}"

    rows = [
        (guessed(each.worst.float_guess), guessed(each.worst.guess), f"{each.worst.kl:.2g}") for each in report.passages
    ]
    header = "Float expects", "Quantized expects", "KL"
    room = max(width - len(columns([("", *row) for row in (header, *rows)], "<<<>")[0]) - 3, 20)
    leads = ["..." + printable(each.before_worst)[-room:] for each in report.passages]
    rows_with_leads = [(lead, *row) for lead, row in zip(leads, rows, strict=True)]
    yield from _table(("Most changed, after", *header), rows_with_leads, width, left=3)


def _transcripts(report: Findings, width: int) -> Iterator[str]:
    yield "Transcripts that changed most, as [float -> quantized]"
    for each in report.transcripts[:_TRANSCRIPTS]:
        words = " ".join(x.after if x.before == x.after else f"[{x.before} -> {x.after}]" for x in each.runs)
        line = f"{shortened(each.name, 30)}: {printable(words)}"
        yield from textwrap.wrap(line, width, initial_indent="  ", subsequent_indent="    ", max_lines=2)


def _totals(report: Findings, width: int) -> Iterator[str]:
    yield f"Size     {_sizes(report)}"
    if output := classifier(report):
        same = f"the same class for {share_text(output.top1_agreement)} of samples"
        accuracy = f"{share_text(output.float_top1_accuracy)} -> {share_text(output.top1_accuracy)}"
        yield f"Top-1    {same}" if output.top1_accuracy is None else f"Top-1    {accuracy} ({same})"
    shown = [f"{metric_title(k)} {v:.4f}" for k, v in report.metrics.items() if k != "top1" or not classifier(report)]
    if shown:
        yield f"Task     {', '.join(shown)}"
    if times := _times(report):
        yield f"Latency  {times}"
    worst = min(report.outputs, key=lambda output: output.snr_db, default=None)
    if worst and worst.worst_samples:
        named = [
            f"{shortened(s.name, (width - 9) // 3 - 13)} ({snr_text(s.snr_db)} dB)" for s in worst.worst_samples[:3]
        ]
        yield f"Worst    {', '.join(named).replace('broken dB', 'broken')}"


def _outputs(report: Findings, width: int) -> Iterator[str]:
    outputs = sorted(report.outputs, key=lambda output: output.snr_db)
    rows = []
    for output in outputs[:_OUTPUTS]:
        error = "inf" if output.max_error is None else f"{output.max_error:.3g}"
        figures = f"{output.cosine:.5f}", error, share_text(output.top1_agreement)
        rows.append((output.title, snr_text(output.snr_db), *figures))
        rows += [(f"  {output.name}{part}", snr_text(part.snr_db), "", "", "") for part in output.parts]
    title = "Output" if len(outputs) <= _OUTPUTS else f"Worst of {len(outputs)} outputs"
    yield from _table((title, "SNR dB", "Cosine", "Largest error", "Same top-1"), rows, width, left=1)


def _layers(report: Findings, width: int) -> Iterator[str]:
    layers = [layer for layer in report.layers[:_LAYERS] if layer.error_share]
    rows = [
        (
            layer.name,
            shortened(layer.encoding or "not found", 24),
            "~" * layer.is_estimated + share_text(layer.error_share),
            snr_text(layer.output_snr_db),
            snr_text(layer.local_snr_db),
            size_text(layer.bytes_saved),
        )
        for layer in layers
    ]
    yield from _table(
        ("Costliest layers", "Encoding", "Share", "Output", "Local", "Saved"),
        rows,
        width,
        left=2,
        shorten=LayerNames(layer.name for layer in report.layers),
    )
    if layers:
        estimate = " ~ is an estimate." * any(layer.is_estimated for layer in layers)
        note = f"Output, Local: dB at the model's output and the layer's, from it alone.{estimate}"
        yield from textwrap.wrap(note, width, initial_indent="  ", subsequent_indent="  ")


def _table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    width: int,
    left: int,
    shorten: Callable[[str, int], str] = shortened,
) -> list[str]:
    """Names, in the first column, give way to fit the width. The first `left` columns are aligned left."""
    if not rows:
        return []
    alignment = ("<" * left).ljust(len(header), ">")
    others = columns([("", *row[1:]) for row in (header, *rows)], alignment)
    room = max(width - len(others[0]), len(header[0]))
    return columns([header, *((shorten(name, room), *cells) for name, *cells in rows)], alignment)
