"""One function for each operator, by family. `quantizer.runtimes.interpreter.registry` says how they are called."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):  # importing a family registers its kernels
    importlib.import_module(f"{__name__}.{_family.name}")
