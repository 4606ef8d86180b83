"""The work folder: its environments and models, each made when first needed, and running a process in it.

It imports nothing heavy, since a child's peak memory starts from its parent's. It needs Linux.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

from benchmarks import corpus

ROOT = Path(__file__).resolve().parents[1]
_LITERT, _ONNXRUNTIME = "ai-edge-litert==2.3.0", "onnxruntime==1.32.0"
#: The packages of each environment. Those that are pinned are stored with the results.
ENVIRONMENTS = {
    "quantize-model": f"{_LITERT} {_ONNXRUNTIME} numpy==2.4.6",
    "litert-quantizer": f"{_LITERT} litert-quantizer==0.11.0",
    "onnx-peers": f"{_ONNXRUNTIME} nncf==3.4.0 gguf onnx onnx-ir sympy tokenizers<1",
    "scorers": f"{_LITERT} {_ONNXRUNTIME} transformers==4.57.6 jiwer litert-lm-builder pillow soundfile tflite-micro",
    "mediapipe": "mediapipe==1.5.0",
}
_LLAMA_CPP = "llama.cpp==9222"
VERSIONS = dict(sorted(x.split("==") for x in " ".join([*ENVIRONMENTS.values(), _LLAMA_CPP]).split() if "==" in x))
_MOST_SECONDS, _WATCH_SECONDS = 3600, 0.1
Command = Sequence[object]


class Failed(Exception):
    """A tool or a scorer exited with an error."""


class Ran(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float  # the peak of all its processes' resident memory together, mapped files included
    figures: dict[str, float]  # from its last line of JSON, if it printed one


class Workshop:
    def __init__(self, folder: Path) -> None:
        self.folder, self._installed = folder.resolve(), set[str]()
        self.folder.mkdir(parents=True, exist_ok=True)
        #: Held while anything is made that several jobs share.
        self.lock = threading.RLock()

    def programs(self, environment: str) -> Path:
        """Return the folder of an environment's programs. The project is installed afresh in each run."""
        home = self.folder / "environments" / environment
        with self.lock:
            if environment == "llama.cpp":
                if not home.exists():
                    _call("micromamba", "create", "-q", "-y", "-p", home, "-c", "conda-forge", _LLAMA_CPP)
            elif environment not in self._installed:
                own = ["--reinstall-package", environment, f"{ROOT}[all]"] if environment == "quantize-model" else []
                _call("uv", "venv", "-q", "--allow-existing", "--python", sys.executable, home)
                _call(
                    "uv",
                    "pip",
                    "install",
                    "-q",
                    "--compile",
                    "--python",
                    home,
                    *ENVIRONMENTS[environment].split(),
                    *own,
                )
                self._installed.add(environment)
        return home / "bin"

    def module(self, environment: str, name: str, *arguments: object) -> Command:
        """Return the command that runs a module of this package in an environment."""
        return [self.programs(environment) / "python", "-m", f"benchmarks.{name}", *arguments]

    def built(self, name: str, builder: str) -> Path:
        """Return a file or folder that a builder makes or, without one, a model of the corpus."""
        if not builder:
            return corpus.file(f"real/{name}")
        (script, *arguments), folder = builder.split(), self.folder / "models"
        with self.lock:
            if not (folder / name).exists():
                folder.mkdir(exist_ok=True)
                _call("uv", "run", "-q", "--script", ROOT / "benchmarks/builders" / f"{script}.py", folder, *arguments)
        return folder / name

    def run(self, command: Command) -> Ran:
        """Run a whole process in the work folder, and return what it cost."""
        # Only this package may be imported from the clone. The product has to be the installed one.
        if not (link := self.folder / "benchmarks").exists():
            link.symlink_to(ROOT / "benchmarks")
        settings = os.environ | {"QUANTIZE_MODEL_CORPUS": str(corpus.FOLDER), "ORT_DISABLE_TELEMETRY": "1"}
        words, peaks, ended = list(map(str, command)), [0], threading.Event()
        with TemporaryFile("w+") as out, TemporaryFile("w+", errors="replace") as errors:
            start = time.perf_counter()
            child = subprocess.Popen(words, stdout=out, stderr=errors, cwd=self.folder, env=settings)

            def watch() -> None:
                while not ended.wait(_WATCH_SECONDS):
                    peaks.append(_resident_pages(child.pid) * os.sysconf("SC_PAGESIZE"))
                    if time.perf_counter() - start > _MOST_SECONDS:
                        child.kill()

            threading.Thread(target=watch, daemon=True).start()
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - start
            ended.set()
            out.seek(0)
            errors.seek(0)
            if child.returncode:
                raise Failed(f"{' '.join(words)}\n{''.join(errors.readlines()[-8:])}")
            figures = json.loads(["{}", *(line for line in out if line.startswith('{"'))][-1])
        return Ran(seconds, usage.ru_utime + usage.ru_stime, max(*peaks, usage.ru_maxrss << 10) / (1 << 20), figures)


def _call(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def _resident_pages(pid: int) -> int:
    process = Path("/proc", str(pid))
    try:
        children = [int(each) for file in process.glob("task/*/children") for each in file.read_text().split()]
        # Until a new child has started its own program, it reports its parent's memory.
        own = (process / "cmdline").read_bytes()
        children = [each for each in children if Path("/proc", str(each), "cmdline").read_bytes() != own]
        return int((process / "statm").read_text().split()[1]) + sum(map(_resident_pages, children))
    except OSError:  # it has just ended
        return 0
