"""A comparison's findings, in each form that they can be shown or stored in."""

from typing import Any

from quantizer.report import stored
from quantizer.report.explorer import node_data
from quantizer.report.findings import Findings
from quantizer.report.text import render_text


class Report(Findings):
    """How much a quantized model lost, and where. `layers` starts with the one that costs the outputs most."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        return {"version": stored.VERSION, "passed": self.passed, **stored.plain(self)}

    def to_json(self) -> str:
        return stored.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Open what this or any earlier release wrote."""
        return stored.loads(cls, text)

    def to_html(self) -> str:
        """One page that needs no network and no other file."""
        from quantizer.report.page import render_page

        return render_page(self)

    def to_model_explorer(self) -> str:
        """Node data for Model Explorer, which colours the quantized model's layers by `output_snr_db`."""
        return stored.dumps(node_data(self))

    def __str__(self) -> str:
        return render_text(self)

    def __repr__(self) -> str:
        return f"<Report of {self.quantized_model.name}: snr_db={self.snr_db}, {len(self.layers)} layers>"
