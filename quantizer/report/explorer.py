"""Node data for Google's Model Explorer, which finds a node by the name of one of its outputs."""

from typing import Any

from quantizer.numerics.snr import POOR_DB, SNR_LIMIT_DB
from quantizer.report.findings import Findings
from quantizer.report.headline import GOOD_DB

_COLOURS = {POOR_DB: "#f2867d", GOOD_DB: "#f7c266", GOOD_DB + 10: "#e3ec9a", SNR_LIMIT_DB: "#b4e3c0"}


def node_data(report: Findings) -> dict[str, Any]:
    return {
        "results": {
            tensor: {"value": round(layer.output_snr_db, 1)}
            for layer in report.layers
            if layer.output_snr_db is not None
            for tensor in layer.tensors
        },
        "thresholds": [{"value": top, "bgColor": colour, "textColor": "#000000"} for top, colour in _COLOURS.items()],
    }
