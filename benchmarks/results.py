"""Stored results: each job's figures and commit, with the one processor and set of versions that gave them all."""

import json
import re
import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.jobs import Figures
from benchmarks.workshop import ROOT, VERSIONS

STORED = ROOT / "benchmarks" / "results.json"


@dataclass
class Results:
    processor: str
    versions: dict[str, str]
    jobs: dict[str, Figures] = field(default_factory=dict)

    @staticmethod
    def here() -> "Results":
        """Return no results yet, from this machine."""
        facts = dict(re.findall(r"^(model name|flags)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
        name = re.sub(r"\((R|TM)\)", "", facts.get("model name", "unnamed processor"))
        return Results(f"{name}, {'with' if 'vnni' in facts.get('flags', '') else 'without'} VNNI", VERSIONS)

    @staticmethod
    def load(path: Path) -> "Results":
        return Results(**json.loads(path.read_text()))

    def is_comparable(self, other: "Results") -> bool:
        return (self.processor, self.versions) == (other.processor, other.versions)

    def add(self, key: str, figures: Figures, commit: str) -> None:
        rounded = {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in figures.items()}
        self.jobs[key] = rounded | {"commit": commit}

    def save(self, path: Path) -> None:
        """Write a line for each job, so that a change to the file shows which moved."""
        head = json.dumps(asdict(self) | {"jobs": {}}, indent=1).removesuffix("}\n}")
        lines = (f"  {json.dumps(key)}: {json.dumps(figures)}" for key, figures in sorted(self.jobs.items()))
        draft = path.with_suffix(".partial")
        draft.write_text(head + "\n" + ",\n".join(lines) + "\n }\n}\n")
        draft.replace(path)


def current_commit() -> str:
    return subprocess.run(
        ["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True
    ).stdout.strip()
