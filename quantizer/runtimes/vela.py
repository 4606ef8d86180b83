"""Arm's compiler for the Ethos-U, in a child process, since some models crash it."""

import csv
import importlib.util
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from quantizer.core.children import run_python, scratch_folder
from quantizer.core.errors import ModelError
from tflite_schema.graph import printable
from tflite_schema.reader import read_model

#: Arm's reference system for the U55: weights in flash, and activations in SRAM.
SYSTEM = "an Ethos-U55-128 at 500 MHz"
ARGUMENTS = (
    *("--accelerator-config", "ethos-u55-128", "--config", "Arm/vela.ini"),
    *("--system-config", "Ethos_U55_High_End_Embedded", "--memory-mode", "Shared_Sram"),
)
SECONDS = 120  # a model of 1 MB takes under one
_CHILD = "import sys; from ethosu.vela.vela import main; sys.exit(main(request.decode().split()))"


@dataclass(frozen=True, slots=True)
class Compiled:
    sram_bytes: int
    flash_bytes: int
    milliseconds: float  # the NPU's part alone
    on_cpu: Counter[str]  # by kind of operator


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("ethosu", "ethosu.vela"))


def compile_model(model: bytes) -> Compiled:
    try:
        with scratch_folder() as folder:
            (folder / "model.tflite").write_bytes(model)
            command = " ".join(["model.tflite", "--output-dir", ".", *ARGUMENTS])
            status, printed = run_python(_CHILD, command.encode(), SECONDS, folder)
            if status:
                raise ModelError("it crashed" if status < 0 else printable(printed.strip().rpartition("\n")[2]))
            return read_results(folder)
    except TimeoutError as error:
        raise ModelError(str(error)) from error
    except (OSError, KeyError, ValueError) as error:
        raise ModelError(f"it gave no results ({error})") from error


def read_results(folder: Path) -> Compiled:
    (path,) = folder.glob("model_summary_*.csv")
    (summary,) = csv.DictReader(path.read_text().splitlines())
    sram, flash = (round(1024 * float(summary[f"{memory}_memory_used"])) for memory in ("sram", "off_chip_flash"))
    kinds = (operator.kind for operator in read_model((folder / "model_vela.tflite").read_bytes()).operators())
    return Compiled(sram, flash, 1000 * float(summary["inference_time"]), Counter(k for k in kinds if k != "ethos-u"))
