"""Make a trained model small, and prove what that cost. docs/api.md describes what is listed here."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from quantizer.core.errors import DataError, ModelError, OptionError, OutputError, QuantizerError
from quantizer.version import __version__

if TYPE_CHECKING:
    from quantizer.api.compare import compare
    from quantizer.api.inspect import inspect
    from quantizer.api.interpreter import Interpreter, register_kernel
    from quantizer.api.quantize import quantize
    from quantizer.api.result import BudgetError, Result, SearchInterrupted
    from quantizer.core.encoding import Encoding
    from quantizer.core.model import EntryPoint, Port
    from quantizer.core.plan import LayerPlan
    from quantizer.core.verdict import Verdict
    from quantizer.report.findings import LayerReport, OutputReport
    from quantizer.report.report import Report

# ONNX Runtime sends telemetry unless this is set before it is imported. Child processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "BudgetError",
    "DataError",
    "Encoding",
    "EntryPoint",
    "Interpreter",
    "LayerPlan",
    "LayerReport",
    "ModelError",
    "OptionError",
    "OutputError",
    "OutputReport",
    "Port",
    "QuantizerError",
    "Report",
    "Result",
    "SearchInterrupted",
    "Verdict",
    "__version__",
    "compare",
    "inspect",
    "quantize",
    "register_kernel",
]

# Imported on first use, since importing everything takes longer than quantizing a small model.
_HOMES = {
    "compare": "api.compare",
    "inspect": "api.inspect",
    **dict.fromkeys(("Interpreter", "register_kernel"), "api.interpreter"),
    **dict.fromkeys(("EntryPoint", "Port"), "core.model"),
    "quantize": "api.quantize",
    **dict.fromkeys(("BudgetError", "Result", "SearchInterrupted"), "api.result"),
    "Encoding": "core.encoding",
    "LayerPlan": "core.plan",
    **dict.fromkeys(("LayerReport", "OutputReport"), "report.findings"),
    "Verdict": "core.verdict",
    "Report": "report.report",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'quantizer' has no attribute {name!r}")
        return getattr(importlib.import_module(f"quantizer.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
