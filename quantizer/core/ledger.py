"""The files that one run reads, so that no output lands on one of them and none changes unnoticed.

Whatever opens a file of the user's tells the `current` ledger. No command keeps a list of its inputs, and a new kind
of input is protected by that one call.
"""

import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from quantizer.core.errors import DataError, ModelError, OutputError
from quantizer.core.mapping import mapped

#: A run copies this much of its models instead of mapping it. A copy outlives a truncated file, where a mapping gets
#: the process killed, and this is no more than streaming keeps in memory anyway.
COPIED_BYTES = 8 << 20
#: What a rerun may replace inside a folder of samples: the kinds of file that this tool writes.
_OWN_SUFFIXES = (".tflite", ".litertlm", ".task", ".onnx", ".data", ".json", ".html", ".toml", ".h", ".c", ".cc")

#: The same for every path and link to a file: its device and inode or, if it has none yet, its real path.
Identity = tuple[int, int] | str


def _status(path: Path | int) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 (it takes descriptors too)
    except (OSError, ValueError):
        return None


def identity(path: Path | int) -> Identity | None:
    """None for a terminal or /dev/null, which hold nothing to lose."""
    if status := _status(path):
        if stat.S_ISCHR(status.st_mode):
            return None
        if status.st_ino:  # some drives on Windows give every file 0
            return status.st_dev, status.st_ino
    if not isinstance(path, Path):
        return None
    # The usual file systems of Windows and macOS ignore case.
    return os.path.realpath(path).lower() if sys.platform in ("win32", "darwin") else os.path.realpath(path)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, slots=True)
class _Input:
    name: str
    path: Path  # absolute, since the caller may change folders before saving
    version: tuple[int, int]


class Ledger:
    def __init__(self, is_shared: bool = False) -> None:
        #: Whether API calls add to this one instead of keeping their own, as they do under a command.
        self.is_shared = is_shared
        #: Where the model will be written, if that is known.
        self.model_output: Path | None = None
        self._outputs: dict[Identity, Path] = {}
        self._inputs: dict[Identity, _Input] = {}
        self._folders: dict[Identity | None, Callable[[Path], bool]] = {}
        self._models: list[tuple[Identity, bytes | mmap.mmap]] = []
        self._samples: list[Identity] = []
        self._room = COPIED_BYTES

    def expect(self, output: Path) -> None:
        """Announce an output, so that the run stops as soon as it meets that file as an input."""
        self.refuse(output)
        if (key := identity(output)) in self._outputs:
            raise OutputError(f"{self._outputs[key]} and {output} are one file; outputs each need a file of their own")
        if key:
            self._outputs[key] = output

    def refuse(self, output: Path) -> None:
        """Raise OutputError if writing there would harm an input."""
        key, status = identity(output), _status(output)
        # Once an input is deleted, another file can get its inode.
        if key and status and (found := self._inputs.get(key)):  # noqa: SIM102
            if found.version == _version(status) or identity(found.path) == key:
                raise OutputError(f"cannot write {output}: it is an input ({found.name}); choose another name")
        for place in (output, Path(os.path.realpath(output))):
            is_sample = self._folders.get(identity(place.parent))
            if is_sample and (is_sample(place) or (status and place.suffix.lower() not in _OWN_SUFFIXES)):
                raise OutputError(f"cannot write {output}: it would replace or join the samples in its folder")

    def protect(self, path: str | os.PathLike[str]) -> Identity | None:
        """Note a file that is read once and whole, or that an input refers to. Later changes to it do no harm."""
        status, key = _status(Path(path)), identity(Path(path))
        if status is None or key is None or not (stat.S_ISREG(status.st_mode) or stat.S_ISFIFO(status.st_mode)):
            return None
        self._inputs.setdefault(key, _Input(str(path), Path(path).absolute(), _version(status)))
        if key in self._outputs:
            self.refuse(self._outputs[key])
        return key if stat.S_ISREG(status.st_mode) else None

    def watch_samples(self, path: str | os.PathLike[str]) -> None:
        """Note a file that is read again for each pass over the samples."""
        if key := self.protect(path):
            self._samples.append(key)

    def protect_folders(self, folders: Iterable[str], is_sample: Callable[[Path], bool]) -> None:
        """Note a folder of samples and those inside it. `is_sample` tells whether a new file there would be read."""
        self._folders |= {identity(Path(folder)): is_sample for folder in folders}
        for output in self._outputs.values():
            self.refuse(output)

    def map_model(self, path: Path) -> bytes | mmap.mmap:
        """The content of a model or of its weights' file, without loading a large one."""
        key = self.protect(path)
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size  # 0 for a pipe, which cannot be mapped
                content = file.read() if size <= self._room else mapped(file)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from error
        self._room -= size if isinstance(content, bytes) else 0
        if key:
            self._models.append((key, content))
        return content

    def check(self, samples: bool = True) -> None:
        """Raise if an input is not as it was. A model that was deleted or renamed over is still whole for this run."""
        advice = "was truncated or changed while it was in use; run again once nothing is writing to it"
        for key, content in self._models:
            model, status = self._inputs[key], _status(self._inputs[key].path)
            is_edited = status and _version(status) != model.version and identity(model.path) == key
            if is_edited or (isinstance(content, mmap.mmap) and content.size() != len(content)):
                raise ModelError(f"{model.name} {advice}")
        for key in self._samples if samples else ():
            if (status := _status(self._inputs[key].path)) and _version(status) != self._inputs[key].version:
                raise DataError(f"{self._inputs[key].name} {advice}")

    @contextmanager
    def watching(self, samples: bool = True) -> Iterator[None]:
        """Around work that reads the inputs. A changed one is named in place of whatever error it led to."""
        self.check(samples)
        try:
            yield
        except Exception:
            self.check(samples)
            raise
        self.check(samples)

    @contextmanager
    def active(self) -> Iterator["Ledger"]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)


_current: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


def current() -> Ledger:
    """Outside any run, one that nothing keeps."""
    return _current.get() or Ledger()


@contextmanager
def recording() -> Iterator[Ledger]:
    """Around a run, or as the decorator of a function that is one."""
    ledger = current() if current().is_shared else Ledger()
    with ledger.active(), ledger.watching():
        yield ledger
