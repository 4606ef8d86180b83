"""Numbers and names as a person reads them."""

from collections.abc import Mapping

from quantizer.core.timing import Latency
from quantizer.numerics.snr import SNR_LIMIT_DB
from tflite_schema.graph import printable

ABSENT = "-"
_METRIC_TITLES = {
    "top1": "top-1 agreement",
    "cosine": "cosine similarity",
    "iou": "mask IoU",
    "detections": "detection F1",
    "wer": "word error rate",
}


def size_text(count: float | None) -> str:
    """Bytes in decimal units, to three figures."""
    if count is None:
        return ABSENT
    for unit in ("B", "kB", "MB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def snr_text(snr_db: float | None) -> str:
    if snr_db is None:
        return ABSENT
    return {SNR_LIMIT_DB: "exact", -SNR_LIMIT_DB: "broken"}.get(snr_db) or f"{snr_db:.1f}"


def share_text(share: float | None) -> str:
    return ABSENT if share is None else f"{share:.1%}"


def metric_title(name: str) -> str:
    return _METRIC_TITLES.get(name, printable(name))


def kl_text(metrics: Mapping[str, float]) -> str:
    error = f" +/- {metrics['kl_error']:.2g}" if metrics.get("kl_error") else ""
    return f"{metrics['kl']:.3g}{error} nats a token"


def prediction_lines(metrics: Mapping[str, float]) -> list[tuple[str, str]]:
    """A decoder's measures, each with its title."""
    lines = [("KL divergence", kl_text(metrics))]
    if "wer" in metrics:
        lines.append(("Word error rate", f"{metrics['wer']:.1%}, against {metrics['float_wer']:.1%} in float"))
    if "wer_to_float" in metrics:
        lines.append(("Words changed", f"{metrics['wer_to_float']:.1%} of the float model's"))
    if "perplexity" in metrics:
        lines.append(("Perplexity", f"{metrics['perplexity']:.4g}, against {metrics['float_perplexity']:.4g} in float"))
    return [*lines, ("Top-1 agreement", share_text(metrics["top1"]))]


def ratio_text(latency: Latency) -> str:
    """An estimate gets no more figures than it deserves."""
    return f"{latency.ratio:.2f}x" if latency.measured else f"about {float(f'{latency.ratio:.2g}'):g}x"


def time_text(milliseconds: float) -> str:
    return f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"


def shortened(name: str, width: int) -> str:
    """Without its middle, since generated names differ at their ends."""
    name = printable(name)
    if len(name) <= width:
        return name
    head = (width - 3) // 2
    return f"{name[:head]}...{name[head + 3 - width :]}"
