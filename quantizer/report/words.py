"""Numbers and names as a person reads them."""

from quantizer.core.timing import Latency
from quantizer.numerics.snr import SNR_LIMIT_DB
from tflite_schema.graph import printable

ABSENT = "-"
_METRIC_TITLES = {
    "top1": "top-1 agreement",
    "cosine": "cosine similarity",
    "iou": "mask IoU",
    "detections": "detection F1",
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
