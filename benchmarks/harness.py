"""What the benchmarks share: the work folder, both tools installed in it, and timing whole processes.

It imports nothing heavy, since a child's peak memory starts from its parent's.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import corpus

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # for the peers and scorers that are started

HERE = Path(__file__).resolve().parent
PEER = ("litert-quantizer==0.11.0", "ai-edge-litert==2.3.0")
_BUILDERS = {
    "build_large_models.py": ("resnet18", "minilm"),
    "build_synthetic_models.py": ("wide", "huge", "deep", "deep10"),
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    mebibytes: float

    @staticmethod
    def typical(costs: Sequence["Cost"]) -> "Cost":
        """The median time and the largest peak of resident memory."""
        return Cost(statistics.median(cost.seconds for cost in costs), max(cost.mebibytes for cost in costs))

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.mebibytes:,.0f} MiB"


def timed(command: Sequence[object], repeats: int = 1) -> Cost:
    costs = []
    for _ in range(repeats):
        start = time.perf_counter()
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
            assert child.stderr is not None
            errors = child.stderr.read()
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.decode()}")
        costs.append(
            Cost(time.perf_counter() - start, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10)))
        )
    return Cost.typical(costs)


def timed_with_children(command: Sequence[object]) -> Cost:
    """The peak is of all its processes' resident memory together, mapped files included, read ten times a second."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            peak = max(peak, _resident_pages(child.pid))
            time.sleep(0.1)
    if child.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed")
    return Cost(time.perf_counter() - start, peak * os.sysconf("SC_PAGESIZE") / (1 << 20))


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


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n| {' | '.join(header)} |\n|{' --- |' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |{' |' * (len(header) - len(row))}", flush=True)


class Workshop:
    """A folder of models, samples and environments, each made when first needed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.out = self.folder / "out.tflite"
        self.ours = self.install("ours", "--reinstall-package", "quantize-model", f"{HERE.parent}[hub,litert,text]")

    @cached_property
    def peer(self) -> Path:
        return self.install("peer", *PEER)

    def install(self, name: str, *packages: str) -> Path:
        home = self.folder / name
        subprocess.run(["uv", "venv", "-q", "--allow-existing", "--python", sys.executable, home], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "--compile-bytecode", "--python", home, *packages], check=True)
        return home / "bin"

    def model(self, name: str) -> Path:
        path = self.folder / f"{name}.tflite"
        builder = next((script for script, names in _BUILDERS.items() if name in names), None)
        if builder is None:
            return corpus.file(f"real/{path.name}")
        if not path.exists():
            subprocess.run(["uv", "run", "--script", HERE / builder, self.folder], check=True)
        return path

    def yardstick(self, *arguments: object) -> str:
        command = [self.ours / "python", HERE / "yardstick.py", *arguments]
        return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout

    def samples(self, name: str) -> Path:
        path = self.folder / f"{name}.{'stand-in' if corpus.is_stand_in(name) else 'calibration'}.npz"
        if not path.exists():
            corpus.file(corpus.DATA[name])
            self.yardstick("samples", name, "calibration", path)
        return path


def run_tables(usage: str | None, *known: Callable[[Workshop], None]) -> None:
    """Print the tables that the command line names after the work folder, or else all."""
    tables = {table.__name__: table for table in known}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(tables):
        sys.exit(usage)
    workshop = Workshop(Path(sys.argv[1]))
    for chosen in sys.argv[2:] or tables:
        tables[chosen](workshop)
