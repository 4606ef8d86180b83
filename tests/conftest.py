import importlib
import os
import pkgutil

from hypothesis import HealthCheck, settings

# The tests run in parallel already, and BLAS threads would fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart():
    # Hypothesis draws on the constants of whatever is imported, so its examples would depend on the tests' order.
    for module in pkgutil.walk_packages(importlib.import_module("quantizer").__path__, "quantizer."):
        importlib.import_module(module.name)
