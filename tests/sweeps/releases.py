"""Hold the runtimes that the summary names to the real releases, each installed in its own environment.

python tests/sweeps/releases.py WORK_DIR [--every] [--only TEXT] [PACKAGE==VERSION ...]

Each model of release_cases.py must be right, with XNNPACK and without, on the oldest release claimed for it in each
numbering, and wrong on those that are named as wrong. Made again with --runtime-version for one of those, it must be
right there. `--every` tries all later releases too, and `--only` the cases whose encoding or name holds the text.
It exits 1 if a claim is untrue.
"""

import argparse
import hashlib
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from release_cases import MIXED, Case, cases, litert
from tables import print_table

import quantizer
from quantizer.targets.tflite import numbering, versions
from tflite_schema.reader import read_model

_TFLITE = {
    "tflite-runtime": "2.7.0 2.8.0 2.9.1 2.10.0 2.11.0 2.12.0 2.13.0 2.14.0",
    "tensorflow-cpu": "2.15.1 2.16.2 2.17.1 2.18.1 2.19.1 2.20.0 2.21.0 2.22.1",
}
KERNEL_SETS = ("AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
#: A model is right if it is within a bit of what the installed release gives, or of 60 dB if that is more.
TOLERANCE_DB, AMPLE_DB = 6, 60


@dataclass(frozen=True)
class Release:
    package: str
    version: str
    place: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.package}=={self.version}"

    def python(self, folder: Path) -> Path:
        home = folder / "envs" / f"{self.package}-{self.version}"
        if not home.exists():
            python = "3.8" if self.place < (2, 14) else "3.11"  # for which it has a wheel
            is_for_numpy_1 = self.package != "tensorflow-cpu" and self.place < (2, 19)
            subprocess.run(["uv", "venv", "-q", "--python", python, home], check=True)
            install = ["uv", "pip", "install", "-q", "--compile-bytecode", "--python", home]
            subprocess.run([*install, str(self), *["numpy<2"] * is_for_numpy_1], check=True)
        return home / "bin" / "python"


RELEASES = [
    *(Release(name, each, numbering.parse(each, name)) for name, known in _TFLITE.items() for each in known.split()),
    *(Release("ai-edge-litert", version, place) for version, place in numbering.LITERT.items()),
]


@dataclass(frozen=True)
class Trial:
    title: str
    file: str
    float_file: str
    needs: versions.Needs
    named: tuple[int, ...] | None  # the release that it was made for

    def is_wrong_on(self, release: Release) -> bool:
        return any(fault.covers(release.place) for fault in self.needs.faults)

    def releases(self, every: bool) -> list[Release]:
        later = [each for each in RELEASES if each.place >= max(self.needs.release, self.named or ())]
        oldest = {each.package == "ai-edge-litert": each for each in reversed(later)}.values()
        return [each for each in later if every or each in oldest or self.is_wrong_on(each)]


def store(folder: Path, model: bytes, case: Case) -> str:
    """Write a model, its inputs as it takes them, and the float model's outputs. Equal models get one name."""
    name = hashlib.sha256(model + b"".join(each.tobytes() for each in case.inputs)).hexdigest()[:16]
    if not (folder / f"{name}.npz").exists():
        arrays = {f"output{index}": y for index, y in enumerate(litert.run(case.model, case.inputs, "builtin"))}
        for index, (tensor, x) in enumerate(zip(read_model(model).subgraphs[0].inputs, case.inputs, strict=True)):
            if tensor.quantization and x.dtype.kind == "f":
                limits, qparams = np.iinfo(tensor.type_name), tensor.quantization
                codes = np.rint(x / qparams.scale[0]) + qparams.zero_point[0]
                x = codes.clip(limits.min, limits.max).astype(limits.dtype)
            arrays[f"input{index}"] = x
        (folder / f"{name}.tflite").write_bytes(model)
        np.savez(folder / f"{name}.npz", **arrays)
    return name


def trials(folder: Path, case: Case) -> Iterator[Trial]:
    def made(named: tuple[int, ...] | None) -> Trial:
        release = named and numbering.name_of(named)
        model = quantizer.quantize(case.model, min_elements=0, runtime_version=release, **case.options).to_bytes()
        title = f"{case.encoding}: {case.name}" + (f", for {release}" if named else "")
        files = store(folder, model, case), store(folder, case.model, case)
        return Trial(title, *files, versions.needs(read_model(model)), named)

    yield (plain := made(None))
    yield from (made(fault.first) for fault in plain.needs.faults)
    if case.encoding == MIXED:
        yield made((2, 14))


def scores(python: Path | str, package: str, folder: Path, files: Sequence[str]) -> dict[str, float]:
    """Each model's SNR on the worse kernel set; nan if either refuses it or crashes."""
    jobs, found = [f"{file} {kernels}" for file in files for kernels in KERNEL_SETS], []
    while len(found) < len(jobs):
        command = [python, Path(__file__).with_name("release_score.py"), package, folder]
        done = subprocess.run(command, input="\n".join(jobs[len(found) :]).encode(), capture_output=True)
        if done.returncode > 0:
            sys.exit(done.stderr.decode(errors="replace"))
        found += [*map(float, done.stdout.split()), *[math.nan] * bool(done.returncode)]
    return dict(zip(files, np.reshape(found[: len(jobs)], (-1, len(KERNEL_SETS))).min(1), strict=True))


def files_of(some: Sequence[Trial]) -> list[str]:
    return sorted({file for trial in some for file in (trial.file, trial.float_file)})


def verdict(trial: Trial, release: Release, found: dict[str, float], installed: dict[str, float]) -> str:
    def is_right(file: str) -> bool:
        return found[file] >= min(installed[file], AMPLE_DB) - TOLERANCE_DB

    if is_right(trial.file):
        return "untrue" if trial.is_wrong_on(release) else "right"
    if trial.is_wrong_on(release):
        return "untrue" if trial.named == release.place else "wrong, as named"
    return "untrue" if is_right(trial.float_file) else "wrong in float too"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("releases", nargs="*")
    parser.add_argument("--every", action="store_true")
    parser.add_argument("--only", default="")
    options = parser.parse_intermixed_args()
    folder = options.folder / "models"
    folder.mkdir(parents=True, exist_ok=True)
    chosen = (case for case in cases() if options.only in f"{case.encoding}: {case.name}")
    made = (trial for case in chosen for trial in trials(folder, case) if trial.file != trial.float_file)
    every_trial = list({(trial.file, trial.named): trial for trial in made}.values())
    installed, untrue = scores(sys.executable, "ai-edge-litert", folder, files_of(every_trial)), []
    verdicts = ("right", "wrong, as named", "wrong in float too", "untrue")

    def rows() -> Iterator[tuple[object, ...]]:
        for release in (each for each in RELEASES if not options.releases or str(each) in options.releases):
            if own := [trial for trial in every_trial if release in trial.releases(options.every)]:
                found = scores(release.python(options.folder), release.package, folder, files_of(own))
                judged = {trial: verdict(trial, release, found, installed) for trial in own}
                untrue.extend((release, x.title, f"{found[x.file]:.1f}") for x in own if judged[x] == "untrue")
                yield release, *map(Counter(judged.values()).__getitem__, verdicts)

    print_table(("release", *verdicts), rows())
    if untrue:
        print_table(("release", "untrue of", "dB"), untrue)
    return int(bool(untrue))


if __name__ == "__main__":
    sys.exit(main())
