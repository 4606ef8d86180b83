"""Writing the stored results into the README and docs/benchmarks.md, between `<!-- NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks import cells
from benchmarks.cells import Cell, Table
from benchmarks.chart import chart
from benchmarks.jobs import Figures, Job
from benchmarks.results import Results
from benchmarks.tables import TABLES
from benchmarks.tools import OURS
from benchmarks.workshop import ROOT

_BLOCK = re.compile(r"^<!-- ([\w-]+) -->\n.*?^<!-- end -->$", re.M | re.S)
_PAGES = ROOT / "README.md", ROOT / "docs" / "benchmarks.md"
#: A peer's file counts as no larger than ours within this.
_SAME_SIZE = 1.02


def written(results: Results) -> dict[Path, str]:
    """Return what each file should hold."""
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    blocks = {name: table.markdown(results.jobs) for name, table in TABLES.items()}
    blocks["setup"] = f"Processor: {results.processor}. Versions: {versions}."
    blocks["peer-wins"] = Table(["model", "peer", "its result", "ours"], list(peer_wins(results.jobs))).markdown({})

    def filled(page: Path) -> str:
        return _BLOCK.sub(lambda x: f"<!-- {x[1]} -->\n{blocks[x[1]]}\n<!-- end -->", page.read_text(encoding="utf-8"))

    return {page: filled(page) for page in _PAGES} | {ROOT / "docs" / "peers.svg": chart(results.jobs)}


def peer_wins(results: Mapping[str, Figures]) -> Iterator[list[str]]:
    """Yield each peer's result that none of ours for the same model matches in both size and accuracy."""
    shown = [cell for table in TABLES.values() for row in table.rows for cell in row if isinstance(cell, Cell)]
    found = {job: cell.figures(results) for cell in shown if isinstance(job := cell.jobs[0], Job)}
    scored = {job: x for job, x in found.items() if x and ("snr_db" in x or "kl" in x)}
    for job, theirs in ((job, x) for job, x in scored.items() if job.tool != OURS):
        ours = [x for own, x in scored.items() if own.tool == OURS and _network(own) == _network(job)]
        fitting = [x for x in ours if x["bytes"] <= _SAME_SIZE * theirs["bytes"]]
        best = max(fitting, key=cells.closeness) if fitting else min(ours, key=lambda x: x["bytes"])
        if not fitting or cells.closeness(best) < cells.closeness(theirs):
            yield [job.model, job.tool, *(f"{cells.settings(x)}: {cells.scored(x)}" for x in (theirs, best))]


def _network(job: Job) -> str:
    """A bundle holds the .tflite of the same name."""
    return job.model.replace(".litertlm", ".tflite")
