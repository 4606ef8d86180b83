"""The calls that Windows, macOS and some file systems lack or refuse. These tests take them away on this system."""

import errno
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quantizer
from quantizer.core import files
from quantizer.pipeline.encoding import store
from support import onnx_graphs
from support.builder import Builder
from support.files import pad_until_mapped
from support.networks import perceptron, vectors

MODEL = perceptron()
#: Runs the command without what only POSIX or Linux has, with everything mapped or spilled that could be.
WITHOUT_POSIX = """
import mmap, os, signal, sys
for module, names in {
    os: "O_TMPFILE posix_fallocate sched_getaffinity fork register_at_fork", mmap: "MADV_DONTNEED", signal: "SIGBUS"
}.items():
    for name in names.split():
        module.__dict__.pop(name, None)
sys.modules["fcntl"] = sys.modules["resource"] = None
from quantizer.core import files, ledger
from quantizer.pipeline.encoding import store
ledger.COPIED_BYTES = store.MEMORY_BYTES = files._WORTH_RESERVING = 0
from quantize_model.__main__ import start
start()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(MODEL)
    np.save("samples.npy", vectors(8))


def failing(number):
    def fail(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    return fail


def command(line, **environment):
    arguments = [sys.executable, "-c", WITHOUT_POSIX, *line.split()]
    return subprocess.run(arguments, capture_output=True, env=os.environ | environment, timeout=120)


def names():
    return {path.name for path in Path().iterdir()} - {"model.tflite", "samples.npy"}


def test_the_command_and_the_litert_worker_need_nothing_that_windows_lacks():
    done = command("model.tflite -o out.tflite --data samples.npy --engine litert --json out.json")
    assert done.returncode == 0, done.stderr
    assert Path("out.tflite").read_bytes() == quantizer.quantize(MODEL, data="samples.npy").to_bytes()
    assert names() == {"out.tflite", "out.json"}


def test_an_onnx_model_is_checked_in_a_child_that_cannot_limit_its_memory():
    Path("model.onnx").write_bytes(onnx_graphs.dense()[0].SerializeToString())
    Path("modules").mkdir()
    Path("modules/resource.py").write_text("raise ImportError")
    done = command("model.onnx", PYTHONPATH=os.pathsep.join([str(Path("modules").absolute()), *sys.path]))
    assert done.returncode == 0 and b"generated" in done.stdout and b"Not checked" not in done.stdout


def test_a_name_that_the_consoles_code_page_lacks_is_escaped():
    b = Builder()
    Path("model.tflite").write_bytes(b.build(b.dense(b.input((1, 64)), 64, name="\u5c42")))
    done = command("inspect model.tflite", PYTHONIOENCODING="cp1252")
    assert done.returncode == 0 and rb"\u5c42" in done.stdout


class Unadvised(mmap.mmap):
    madvise = failing(errno.EINVAL)


class Unmappable(mmap.mmap):
    __new__ = failing(errno.ENODEV)


@pytest.mark.parametrize("kind", [Unadvised, Unmappable])
def test_files_that_cannot_be_mapped_or_released_give_the_same_model(kind, monkeypatch):
    pad_until_mapped("model.tflite")
    expected = quantizer.quantize("model.tflite", check=False).to_bytes()
    monkeypatch.setattr(mmap, "mmap", kind)
    monkeypatch.setattr(store, "MEMORY_BYTES", 0)
    quantizer.quantize("model.tflite", check=False).save("out.tflite")
    assert Path("out.tflite").read_bytes() == expected


@pytest.mark.parametrize("call", ["link", "chmod", "posix_fallocate"])
def test_a_file_system_without_links_modes_or_reservations_is_written_to(call, monkeypatch):
    Path("out").write_text("old")
    monkeypatch.setattr(os, call, failing(errno.EPERM), raising=False)
    pad_until_mapped("model.tflite")
    result = quantizer.quantize("model.tflite", check=False)
    result.save("out")
    assert Path("out").read_bytes() == result.to_bytes() and names() == {"out"}


def test_a_file_that_another_program_holds_open_is_named_and_every_output_stays_as_it_was(monkeypatch):
    """Windows refuses every rename over such a file."""
    rename = os.replace
    monkeypatch.setattr(os, "replace", lambda a, b: failing(errno.EACCES)() if Path(b).name == "held" else rename(a, b))
    for name in ("held", "other"):
        Path(name).write_text("old")
    with pytest.raises(quantizer.OutputError, match=r"cannot write held: .*another program"), files.together():
        for name in ("held", "other", "new"):
            files.write_text(name, "new")
    assert {name: Path(name).read_text() for name in names()} == {"held": "old", "other": "old"}


def test_without_inode_numbers_inputs_are_still_told_from_other_files(monkeypatch):
    """Some network and FAT drives on Windows give every file the number 0."""
    status = os.stat

    def numberless(*arguments, **keywords):
        found = status(*arguments, **keywords)
        return os.stat_result((found[0], 0, *found[2:]), {"st_mtime_ns": found.st_mtime_ns})

    Path("out").write_text("old")
    monkeypatch.setattr(os, "stat", numberless)
    result = quantizer.quantize("model.tflite", check=False)
    result.save("out")
    with pytest.raises(quantizer.OutputError, match="it is an input"):
        result.save("model.tflite")
    assert Path("out").read_bytes() == result.to_bytes()


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_new_outputs_whose_names_differ_only_in_case_are_one_file(system, monkeypatch):
    monkeypatch.setattr(sys, "platform", system)
    with pytest.raises(quantizer.OutputError, match="twice"), files.together():
        for name in ("Report", "report"):
            files.write_text(name, "new")
    assert not names()
