"""The two kinds of job: a tool's result for a model, which is scored, and a race, which is timed."""

import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks import tools
from benchmarks.models import MODELS
from benchmarks.samples import Samples, samples_of
from benchmarks.tools import LITERT, OURS
from benchmarks.workshop import Command, Failed, Ran, Workshop

Figures = dict[str, Any]


@dataclass(frozen=True)
class Job:
    model: str
    options: str = ""  # `--data` is followed by the model's samples
    tool: str = OURS
    also: str = ""  # a second scorer

    @property
    def key(self) -> str:
        return " | ".join(filter(None, (self.model, self.tool, self.options)))

    def run(self, shop: Workshop) -> Figures:
        """Return its figures. A peer may fail, or write what does not load, and that is its result."""
        source, samples = _inputs(shop, self.model)
        assert samples
        with TemporaryDirectory(dir=shop.folder) as scratch:
            out, told = Path(scratch, source.name), Path(scratch, "told.json")
            options = [*_words(self.options, samples), *(["--json", told] if self.tool == OURS else [])]
            try:
                ran = shop.run(tools.command(shop, self.tool, source, out, *options))
                figures = {"bytes": out.stat().st_size, "float_bytes": source.stat().st_size}
                for scorer in filter(None, (MODELS[self.model].scorer, self.also)):
                    environment = "mediapipe" if scorer == "landmarks" else "scorers"
                    figures |= shop.run(
                        shop.module(environment, f"scorers.{scorer}", source, out, samples.evaluation)
                    ).figures
            except Failed as failure:
                if self.tool == OURS:
                    raise
                print(failure)
                return {"fails": True}
            claims = _claims(json.loads(told.read_text())) if told.exists() else {}
        cost = {"cpu_seconds": ran.cpu_seconds, "mebibytes": ran.mebibytes}
        return figures | cost | ran.figures | claims | ({"is_stand_in": True} if samples.is_stand_in else {})


@dataclass(frozen=True)
class Race:
    """Times one of our commands beside a rival.

    They take turns, and each one's best time counts, since a shared machine has slow spells.
    """

    model: str
    options: str  # they may begin with `diff` or `run`
    turns: int = 1
    rival: str = "a pass"  # or litert-quantizer

    @property
    def key(self) -> str:
        return f"{self.model} | against {self.rival} | {self.options}"

    def run(self, shop: Workshop) -> Figures:
        source, samples = _inputs(shop, self.model)
        with source.open("rb") as file:  # into the page cache
            while file.read(1 << 20):
                pass
        ours, theirs = list[Ran](), list[Ran]()
        for _ in range(self.turns):
            # Each writes a new file, since replacing a large one can take the file system longer than the job.
            with TemporaryDirectory(dir=shop.folder) as scratch:
                theirs.append(shop.run(self._rival(shop, source, samples, Path(scratch))))
            with TemporaryDirectory(dir=shop.folder) as scratch:
                ours.append(shop.run(self._own(shop, source, samples, Path(scratch, source.name))))
        return {
            "seconds": min(each.seconds for each in ours),
            "cpu_seconds": min(each.cpu_seconds for each in ours),
            "mebibytes": max(each.mebibytes for each in ours),
            "rival_seconds": min(each.figures.get("seconds", each.seconds) for each in theirs),
            "rival_mebibytes": max(each.mebibytes for each in theirs),
        }

    def _rival(self, shop: Workshop, source: Path, samples: Samples | None, scratch: Path) -> Command:
        if self.rival == LITERT:
            options = "--model_file", source, "--recipe", "dynamic_wi8_afp32", "--output_dir", scratch
            return [shop.programs(LITERT) / LITERT, *options]
        assert samples
        return shop.module("scorers", "scorers.one_pass", source, samples.calibration)

    def _own(self, shop: Workshop, source: Path, samples: Samples | None, out: Path) -> Command:
        program, (first, *rest) = shop.programs(OURS) / OURS, _words(self.options, samples)
        if first == "diff":
            shop.run(tools.command(shop, OURS, source, out, "--no-check"))
            return [program, first, source, out, *rest]
        if first == "run":
            return [program, first, source, "-o", out.with_suffix(".npz"), *rest]
        return tools.command(shop, OURS, source, out, first, *rest)


def _inputs(shop: Workshop, name: str) -> tuple[Path, Samples | None]:
    model = MODELS[name]
    with shop.lock:
        return shop.built(name, model.builder), samples_of(shop, model.data) if model.data else None


def _words(options: str, samples: Samples | None) -> list[object]:
    return [
        x for word in options.split() for x in ([word, samples.calibration] if samples and word == "--data" else [word])
    ]


def _claims(told: Figures) -> Figures:
    """Return what our own JSON says of the result, to set beside what the scorer finds."""
    verdict, check = told["verdict"], told["check"] or {}
    claims = {
        "evidence": verdict["evidence"],
        "quality": verdict["quality"],
        "claimed_snr_db": check.get("snr_db", told["snr_db"]),
        "claimed_kl": check.get("kl", told["metrics"].get("kl")),
        "claimed_bound_db": verdict["snr_db_lower_bound"],
        "claimed_arena": told["arena_bytes"],
    }
    return {name: value for name, value in claims.items() if value is not None}
