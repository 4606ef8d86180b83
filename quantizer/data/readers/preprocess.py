"""Files of any kind as samples, through the user's own function."""

import io
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from quantizer.core.errors import DataError, OptionError
from quantizer.data.folders import is_side_file
from quantizer.data.options import Preprocess
from quantizer.data.readers.metadata_files import with_annotations
from quantizer.data.readers.objects import KeptSamples
from quantizer.data.readers.request import ReadRequest
from quantizer.data.samples import Samples
from quantizer.numerics.shared import SharedChange

_MODULE = "quantizer_user_preprocess"
_one_script = threading.RLock()  # two scripts may each have a neighbour of the same name
_in_users_code = ContextVar("in_users_code", default=False)


def script_of(preprocess: Preprocess | None) -> Path | None:
    return Path(preprocess.rpartition(":")[0] or preprocess) if isinstance(preprocess, str) else None


def sample_files(files: Sequence[Path]) -> list[Path]:
    """All but notes and annotations. If next to nothing else is there, the most common kind of those is the data."""
    others = [path for path in files if not is_side_file(path)]
    if 4 * len(others) >= len(files):  # a picture may have a few annotation files of its own
        return others
    ((suffix, _),) = Counter(path.suffix.lower() for path in files if path.suffix != ".py").most_common(1) or [("", 0)]
    return [path for path in files if path.suffix.lower() == suffix]


def read_files(source: Path, files: Sequence[Path], request: ReadRequest) -> Samples:
    """`source` is the folder that the files are in, or the only file."""
    request.used.add("preprocess")
    kept, taken = KeptSamples(str(source), request.workload), []
    with _function(request.options.preprocess) as function:
        for path in files:
            with _users_code(DataError, f"--preprocess failed on {str(path)!r}"):
                item = function(str(path))
            if item is not None:
                name = path.name if path == source else path.relative_to(source).as_posix()
                kept.add(item, request, name, f"what --preprocess gave for {str(path)!r}")
                taken.append(path)
    samples = kept.samples()
    if files and not taken:
        raise DataError(f"--preprocess returned None for every file of {source}; it must return a sample")
    if source in taken or any(first.label is not None for first in samples.spread(1)):
        return samples
    return with_annotations(samples, source, taken, request)


@contextmanager
def _function(preprocess: Preprocess | None) -> Iterator[Callable[[str], Any]]:
    if callable(preprocess):
        yield preprocess
        return
    script, name = script_of(preprocess), str(preprocess).rpartition(":")[2]
    if script is None or ":" not in str(preprocess) or not name.isidentifier():
        raise OptionError(f"--preprocess takes FILE.py:FUNCTION, not {preprocess!r}")
    if not script.is_file():
        raise OptionError(f"--preprocess: there is no file {script}")
    with _one_script, _importing_from(script.resolve().parent):
        module = sys.modules[_MODULE] = ModuleType(_MODULE)
        module.__file__ = str(script)
        with _users_code(OptionError, f"--preprocess cannot load {script}"):
            # An import would trust cached bytecode after an edit that keeps the file's size and second.
            exec(compile(script.read_bytes(), script, "exec"), vars(module))
        if not callable(function := getattr(module, name, None)):
            raise OptionError(f"--preprocess: {script} has no function {name!r}")
        yield function


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let a script import its neighbours, and then forget them and their bytecode, since they may be edited too."""
    before, is_added = set(sys.modules), str(folder) not in sys.path
    if is_added:
        sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.modules.pop(_MODULE, None)
        if is_added:  # otherwise the modules there are the calling program's own
            _forget(set(sys.modules) - before, folder)
            with suppress(ValueError):  # the script may have changed the path too
                sys.path.remove(str(folder))


def _forget(names: set[str], folder: Path) -> None:
    # Later names go first, so that a package is still there when its parts look up their paths.
    for name in sorted(names, reverse=True):
        spec, stem = getattr(sys.modules.get(name), "__spec__", None), str(folder.joinpath(*name.split(".")))
        if spec and (spec.origin == f"{stem}.py" or stem in (spec.submodule_search_locations or ())):
            del sys.modules[name]
            if spec.cached:
                with suppress(OSError):
                    Path(spec.cached).unlink()
                    Path(spec.cached).parent.rmdir()


class _Output:
    """Stands in for `sys.stdout`: what the user's code prints goes to standard error, but not what other threads do."""

    _stream: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr((sys.stderr if _in_users_code.get() else self._stream) or io.StringIO(), name)

    @contextmanager
    def installed(self) -> Iterator[None]:
        if sys.stdout is not self:
            self._stream, sys.stdout = sys.stdout, self
        try:
            yield
        finally:
            if sys.stdout is self:  # or else the calling program has put its own there meanwhile
                sys.stdout = self._stream


_routed_output = SharedChange(_Output().installed)


@contextmanager
def _users_code(kind: type[Exception], failure: str) -> Iterator[None]:
    token = _in_users_code.set(True)
    try:
        with _routed_output:  # standard output may be carrying JSON
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # the first two are this file's
        theirs = [frame for frame in frames if not frame.filename.startswith("<frozen")][:1]
        place = "".join(f" (line {frame.lineno} of {Path(frame.filename).name})" for frame in theirs)
        raise kind(f"{failure}: {type(error).__name__}: {error}{place}") from error
    finally:
        _in_users_code.reset(token)
