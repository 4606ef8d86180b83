import gc
import importlib
import os
import pkgutil

import pytest
from hypothesis import HealthCheck, settings

# The tests run in parallel already, and BLAS threads would fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Some tests import ONNX Runtime before the library, which would set this.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Thousands of collected tests are long-lived objects, which the collector would otherwise walk again and again.
gc.set_threshold(50_000, 20, 100)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail if a test lacks the corpus, TFLite Micro, Chromium or a compiler"
    )


def refuse_skip(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (--no-skips)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return refuse_skip((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return refuse_skip((yield), collector.config)


def pytest_sessionstart():
    # Hypothesis draws on the constants of whatever is imported, so its examples would depend on the tests' order.
    for module in pkgutil.walk_packages(importlib.import_module("quantizer").__path__, "quantizer."):
        importlib.import_module(module.name)
