import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from quantize_model.main import cli
from quantizer.core.errors import DataError, OptionError
from support.metadata import classifier
from support.samples import load, stacked

MODEL = classifier((1, 3))
SCRIPT = """import numpy as np

def load(path):
    print("reading", path)
    return np.loadtxt(path, delimiter=",")

def fail(path):
    return 1 / 0

def nothing(path):
    pass

def short(path):
    return np.zeros(2)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"ant/1.csv": "1,2,3", "bee/1.csv": "4,5,6", "README.md": "notes", "mine.py": SCRIPT}.items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(text)


def test_the_command_runs_the_users_function_on_each_file():
    Path("model.tflite").write_bytes(MODEL)
    arguments = "run model.tflite --data data --preprocess data/mine.py:load -o out.npz"
    result = CliRunner().invoke(cli, arguments.split(), catch_exceptions=False)
    np.testing.assert_array_equal(np.load("out.npz")["scores"], [[[1, 2, 3]], [[4, 5, 6]]])
    assert "reading" not in result.stdout


def test_a_function_is_called_once_for_each_file_and_folders_are_classes():
    generator = np.random.default_rng(0)
    samples = load("data", MODEL, preprocess=lambda path: generator.random(3))
    np.testing.assert_array_equal(stacked(samples), stacked(samples))
    assert [(sample.name, sample.label) for sample in samples] == [("ant/1.csv", 0), ("bee/1.csv", 1)]


def test_a_function_may_give_labels_and_skip_files():
    samples = load("data", MODEL, preprocess=lambda path: {"x": np.ones(3), "label": 2} if "bee" in path else None)
    assert [(sample.name, sample.label) for sample in samples] == [("bee/1.csv", 2)]


@pytest.mark.parametrize(
    ("preprocess", "error", "message"),
    [
        ("data/mine.py", OptionError, "FILE.py:FUNCTION"),
        ("absent.py:load", OptionError, "no file absent.py"),
        ("data/mine.py:lode", OptionError, "no function 'lode'"),
        ("data/README.md:load", OptionError, "cannot load.*NameError"),
        ("data/mine.py:fail", DataError, r"failed on .*1\.csv.*ZeroDivisionError.*line 8 of mine\.py"),
        ("data/mine.py:nothing", DataError, "None for every file"),
        ("data/mine.py:short", DataError, r"gave for .*1\.csv.* has shape \(2,\)"),
    ],
)
def test_a_failure_names_the_cause(preprocess, error, message):
    with pytest.raises(error, match=message):
        load("data", MODEL, preprocess=preprocess)


@pytest.mark.parametrize("edited", ["script.py", "near.py", "package/__init__.py", "package/part.py", "bare/part.py"])
def test_an_edit_that_keeps_the_size_and_the_time_is_seen(edited, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    sources = dict.fromkeys(("near.py", "package/__init__.py", "package/part.py", "bare/part.py"), "N = 1")
    sources["script.py"] = """N = 1
import near, package.part
def load(path):
    import bare.part
    return [[N + near.N + package.N + package.part.N + bare.part.N] * 3]"""
    path = list(sys.path)
    for number in "12":
        for name, text in sources.items():
            (file := Path("code", name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text.replace("1", number) if name == edited else text)
            os.utime(file, (1e9, 1e9))
        assert (stacked(load("data", MODEL, preprocess="code/script.py:load")) == 4 + int(number)).all()
    assert sys.path == path and not list(Path("code").rglob("__pycache__"))


def test_two_threads_leave_standard_output_as_it_was_and_others_keep_it_meanwhile(capsys):
    inside, leave, before = [threading.Event() for _ in "ab"], [threading.Event() for _ in "ab"], sys.stdout

    def work(at):
        def function(path):
            inside[at].set()
            assert leave[at].wait(30)
            print("theirs")
            return np.ones(3)

        return load("data/ant/1.csv", MODEL, preprocess=function)

    with ThreadPoolExecutor(2) as pool:
        jobs = []
        for at in range(2):
            jobs.append(pool.submit(work, at))
            assert inside[at].wait(30)
        print("mine")
        for at in range(2):  # the first to come is the first to go
            leave[at].set()
            jobs[at].result()
    assert sys.stdout is before and capsys.readouterr() == ("mine\n", "theirs\n" * 2)
