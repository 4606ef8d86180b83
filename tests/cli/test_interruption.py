"""A search's stage and time left, and what Ctrl-C does to it."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import quantizer
from quantize_model.estimates import Estimates
from quantizer.core.progress import STAGES, Stage
from quantizer.search.stopwatch import Stopwatch
from support import bundles
from support.networks import FASHION_MODEL, FASHION_SAMPLES, perceptron
from support.terminals import Terminal

posix = pytest.mark.skipif(os.name != "posix", reason="uses signals and a pseudo-terminal")
IMAGES = np.load(FASHION_SAMPLES)["image"][:48]
MIN_SNR = 22
#: The real command, whose search waits for Ctrl-C once a model has met the budget.
PAUSING = """
import signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
from quantize_model import terminal
terminal._PATIENCE_SECONDS, enter = 0, terminal.Estimates.enter
def pausing(self, stage):
    enter(self, stage)
    if stage.best_bytes:
        print("waiting", flush=True)
        for _ in range(1200):
            time.sleep(0.05)
terminal.Estimates.enter = pausing
from quantize_model.__main__ import start
start()
"""
JOB = [
    sys.executable,
    "-c",
    PAUSING,
    str(FASHION_MODEL),
    "--data",
    "samples.npy",
    "--min-snr",
    str(MIN_SNR),
    "-o",
    "out",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("samples.npy", IMAGES)


class Watcher:
    """Presses Ctrl-C in the first task of a stage that `when` accepts."""

    def __init__(self, when=lambda stage: False):
        self.stages, self._when = [], when

    def enter(self, stage):
        self.stages.append(stage)

    def __call__(self, task, done, total):
        if self.stages and self._when(self.stages[-1]):
            self._when = lambda stage: False
            raise KeyboardInterrupt


def interrupted(when, model=FASHION_MODEL, **options):
    with pytest.raises(KeyboardInterrupt) as caught:
        quantizer.quantize(model, progress=(watcher := Watcher(when)), **{"data": IMAGES, **options})
    return caught.value, watcher.stages[-1]


def test_a_search_goes_through_its_stages_in_order():
    result = quantizer.quantize(FASHION_MODEL, data=IMAGES, min_snr=MIN_SNR, progress=(watcher := Watcher()))
    names = [stage.name for stage in watcher.stages]
    assert names == sorted(names, key=STAGES.index) and set(names) >= set(STAGES[:3])
    assert all(stage.tried < stage.most for stage in watcher.stages if stage.name in STAGES[2:])
    assert {stage.name for stage in watcher.stages if stage.is_last} <= {names[-1]}
    sizes = [stage.best_bytes for stage in watcher.stages if stage.best_bytes]
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] >= result.bytes_after


def test_the_api_raises_keyboard_interrupt_with_a_model_that_meets_the_budget():
    error, stage = interrupted(lambda stage: stage.best_bytes, eval_data=IMAGES[:16] * 0.9, min_snr=MIN_SNR)
    assert isinstance(error, quantizer.SearchInterrupted) and not isinstance(error, Exception)
    assert len(error.best.to_bytes()) == stage.best_bytes
    again = quantizer.compare(FASHION_MODEL, error.best.to_bytes(), data=IMAGES[:16] * 0.9)
    assert again.snr_db == pytest.approx(error.best.snr_db, abs=0.01) and again.snr_db >= MIN_SNR
    assert type(pickle.loads(pickle.dumps(error))) is KeyboardInterrupt


def test_a_figure_from_generated_samples_stays_labelled():
    options = {"data": None, "synthetic": True, "min_snr": MIN_SNR - 6, "rounding": "calibrated"}  # so that it refines
    error, _ = interrupted(lambda stage: stage.best_bytes, **options)
    assert error.best.snr_db is None and error.best.check.snr_db >= MIN_SNR


@pytest.mark.parametrize("options", [{"min_snr": 90}, {"max_size": 1000}, {"metric": lambda _: 0, "min_metric": 1}])
def test_nothing_is_offered_until_a_model_is_known_to_meet_the_whole_budget(options):
    error, _ = interrupted(lambda stage: stage.tried == 1 or stage.name == STAGES[1], **{"min_snr": MIN_SNR, **options})
    assert type(error) is KeyboardInterrupt


def test_a_model_that_has_not_been_timed_is_not_offered_under_a_budget_for_time(monkeypatch):
    def ctrl_c(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Stopwatch, "ratio", ctrl_c)
    assert type(interrupted(lambda stage: False, min_snr=MIN_SNR, max_latency=100)[0]) is KeyboardInterrupt


def test_the_models_of_a_bundle_that_have_no_evidence_are_named():
    bundle = bundles.task({"a.tflite": FASHION_MODEL.read_bytes(), "b.tflite": perceptron()})
    error, _ = interrupted(lambda stage: stage.best_bytes, bundle, min_snr=MIN_SNR, signature="a")
    assert error.best.snr_db >= MIN_SNR and error.best.verdict.unjudged == ("b",)


def test_strict_offers_no_model_that_has_a_warning():
    options = {"eval_data": IMAGES[:4] * 0.9, "min_snr": MIN_SNR}
    assert interrupted(lambda stage: stage.best_bytes, **options)[0].best.warnings
    assert type(interrupted(lambda stage: stage.best_bytes, strict=True, **options)[0]) is KeyboardInterrupt


@posix
def test_on_a_terminal_it_is_offered_and_written_though_ctrl_c_ended_literts_processes():
    with Terminal(*JOB, "--engine", "litert", "--json", "out.json", "--html", "out.html") as terminal:
        terminal.expect(r"(?s)Stage \d of 4, .*Best so far: [\d.]+ kB")
        terminal.expect("waiting")
        terminal.type("\x03")
        terminal.expect(r"(?s)meets the budget: .* dB SNR.*Write it to out\? \[Y/n\] ")
        terminal.type("what\ny\n")
        assert terminal.status() == 0
    written = json.loads(Path("out.json").read_text())
    assert written["snr_db"] >= MIN_SNR and written["bytes_after"] == Path("out").stat().st_size
    assert "interrupted" in written["notes"][0] and Path("out.html").exists()
    assert "Traceback" not in terminal.text and terminal.text.count("[Y/n]") == 2


@posix
@pytest.mark.parametrize("answer", ["n\n", "\x04", "\x03"], ids=["no", "Ctrl-D", "Ctrl-C"])
def test_any_other_answer_writes_nothing(answer):
    Path("out").write_text("precious")
    with Terminal(*JOB) as terminal:
        terminal.expect("waiting")
        terminal.type("\x03")
        terminal.expect(r"\[Y/n\] ")
        time.sleep(0.15)  # sooner, it would be taken for the first Ctrl-C arriving twice
        terminal.type(answer)
        assert terminal.status() == 130
    assert Path("out").read_text() == "precious" and "Traceback" not in terminal.text
    assert terminal.raw.rfind(b"\x1b[?25h") > terminal.raw.rfind(b"\x1b[?25l")  # the cursor is shown again


@posix
def test_without_a_terminal_it_is_described_but_not_written():
    with subprocess.Popen(JOB, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "waiting\n"
        job.send_signal(signal.SIGINT)
        _, errors = job.communicate("y\n", timeout=60)
    assert job.returncode == 130 and not Path("out").exists()
    assert "meets the budget" in errors and "no terminal" in errors


def test_the_time_left_follows_the_pace_and_is_withheld_where_that_says_nothing():
    now = [0.0]
    estimates = Estimates(lambda: now[0])

    def at(seconds, *report):
        now[0] = seconds
        if report:
            estimates.advance(*report)
        return estimates.task()[2]

    assert at(5, "Outer", 10, 110) == at(5.5, "Outer", 15, 110) == at(6, "Inner", 0, 9) == ""
    assert at(15, "Outer", 30, 110) == "about 40 s left"
    assert (at(25), at(60)) == ("about 30 s left", "")
    assert at(61, "Outer", 0, 110) == ""

    for seconds, stage, expected in (
        (100, Stage(STAGES[2], 0, 8), "2 min so far"),
        (160, Stage(STAGES[2], 2, 8), "3 min so far; up to about 3 min left in this stage"),
        (400, Stage(STAGES[2], 9, 8), "7 min so far"),
        (420, Stage(STAGES[3], 0, 2, True), "7 min so far"),
        (480, Stage(STAGES[3], 1, 2, True), "8 min so far; up to about 60 s left in all"),
    ):
        now[0] = seconds
        estimates.enter(stage)
        assert estimates.search_lines()[1] == expected
