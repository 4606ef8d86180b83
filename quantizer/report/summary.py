"""What `quantize` prints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from quantizer.core.encoding import UNCHANGED
from quantizer.core.plan import LayerPlan
from quantizer.core.timing import Latency
from quantizer.report.columns import columns, counted
from quantizer.report.headline import change
from quantizer.report.words import (
    metric_title,
    prediction_lines,
    ratio_text,
    share_text,
    shortened,
    size_text,
    snr_text,
)

if TYPE_CHECKING:
    from quantizer.report.findings import OutputReport

_MOST_OUTPUTS, _MOST_NAMES = 6, 3


def size_line(before: int, after: int) -> str:
    return f"{size_text(before)} -> {size_text(after)} ({change(before, after, 'smaller', 'larger')})"


def plan_lines(plan: Sequence[LayerPlan]) -> list[str]:
    """A line for each encoding and reason, with the changed layers first."""
    groups: dict[tuple[bool, str, str], list[LayerPlan]] = defaultdict(list)
    for layer in plan:
        if layer.encoding != UNCHANGED or layer.reason:
            groups[layer.encoding == UNCHANGED, str(layer.encoding), layer.reason].append(layer)
    rows = []
    for (is_left, encoding, reason), layers in sorted(groups.items(), key=lambda item: (item[0][0], -len(item[1]))):
        before, after = sum(x.bytes_before for x in layers), sum(x.bytes_after for x in layers)
        sizes = "" if not before else size_text(before) if is_left else f"{size_text(before)} -> {size_text(after)}"
        count, _, noun = counted(len(layers), "layer").partition(" ")
        rows.append((count, noun, encoding, sizes, reason))
    return columns(rows, "><<<<")


def latency_line(latency: Latency) -> str:
    how = "measured on this machine" if latency.measured else "by estimate"
    how += f" for {latency.timed_on}" if latency.timed_on else ""
    line = f"Takes {ratio_text(latency)} the float model's time, {how}."
    if latency.phases and not latency.measured:
        each = [f"{ratio_text(Latency(ratio, False))} for {name}" for name, ratio in sorted(latency.phases.items())]
        line = f"Takes, of the float model's time, {' and '.join(each)}, {how}."
    if names := latency.off_accelerator:
        shown = ", ".join(shortened(name, 40) for name in names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
        line += f" Off {latency.fast_path}: {counted(len(names), 'layer')} ({shown})."
    return line


def measurement_lines(outputs: Sequence[OutputReport], samples: int, are_unseen: bool) -> list[str]:
    role = "did not calibrate" if are_unseen else "calibrated too"
    if tokens := outputs[0].tokens:
        parts = counted(samples, "sample" if "wer_to_float" in outputs[0].metrics else "passage")
        heading = f"Measured on {counted(tokens, 'token')} in {parts} that {role}:"
        return [heading, *columns(prediction_lines(outputs[0].metrics), "<<")]
    worst = sorted(outputs, key=lambda output: output.snr_db)[:_MOST_OUTPUTS]
    rows = []
    for output in worst:
        metrics = [f"{metric_title(name)} {value:.4f}" for name, value in output.metrics.items() if name != "top1"]
        rows.append((output.title, _decibels(output.snr_db), "; ".join(filter(None, [_top1(output), *metrics]))))
        rows += [(f"  {output.name}{part}", _decibels(part.snr_db), "") for part in output.parts]
    more = [f"  and {counted(len(outputs) - len(worst), 'better output')}"] * (len(outputs) > len(worst))
    return [
        f"Measured on {counted(samples, 'sample')} that {role}:",
        *columns(rows, "<><"),
        *more,
    ]


def _decibels(snr_db: float) -> str:
    text = snr_text(snr_db)
    return f"{text} dB SNR" if text[-1].isdigit() else text


def _top1(output: OutputReport) -> str:
    if output.top1_accuracy is not None:
        return f"top-1 {share_text(output.top1_accuracy)}, against {share_text(output.float_top1_accuracy)} in float"
    agreement = output.metrics.get("top1", output.top1_agreement if output.is_classifier else None)
    return "" if agreement is None else f"top-1 agreement {share_text(agreement)}"
