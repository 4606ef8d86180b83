"""Files of any kind as samples, through the user's own function."""

import importlib.machinery
import importlib.util
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from quantizer.core.errors import DataError, OptionError
from quantizer.data.folders import is_side_file
from quantizer.data.options import Preprocess
from quantizer.data.readers.class_folders import labelled_by_folder
from quantizer.data.readers.objects import KeptSamples
from quantizer.data.readers.request import Request
from quantizer.data.samples import Samples

_MODULE = "quantizer_user_preprocess"


def script_of(preprocess: Preprocess | None) -> Path | None:
    return Path(preprocess.rpartition(":")[0] or preprocess) if isinstance(preprocess, str) else None


def sample_files(files: Sequence[Path]) -> list[Path]:
    """All but notes and annotations. If next to nothing else is there, the most common kind of those is the data."""
    others = [path for path in files if not is_side_file(path)]
    if 4 * len(others) >= len(files):  # a picture may have a few annotation files of its own
        return others
    ((suffix, _),) = Counter(path.suffix.lower() for path in files if path.suffix != ".py").most_common(1) or [("", 0)]
    return [path for path in files if path.suffix.lower() == suffix]


def read_files(source: Path, files: Sequence[Path], request: Request) -> Samples:
    """`source` is the folder that the files are in, or the only file."""
    request.used.add("preprocess")
    function, kept, taken = _function(request.options.preprocess), KeptSamples(str(source)), []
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
    return labelled_by_folder(samples, source, taken, request)


def _function(preprocess: Preprocess | None) -> Callable[[str], Any]:
    if callable(preprocess):
        return preprocess
    script, name = script_of(preprocess), str(preprocess).rpartition(":")[2]
    if script is None or ":" not in str(preprocess) or not name.isidentifier():
        raise OptionError(f"--preprocess takes FILE.py:FUNCTION, not {preprocess!r}")
    if not script.is_file():
        raise OptionError(f"--preprocess: there is no file {script}")
    loader = importlib.machinery.SourceFileLoader(_MODULE, str(script))
    spec = importlib.machinery.ModuleSpec(_MODULE, loader, origin=str(script))
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    module.__file__ = str(script)
    if (folder := str(script.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import its neighbours, as a script can
    with _users_code(OptionError, f"--preprocess cannot load {script}"):
        loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        raise OptionError(f"--preprocess: {script} has no function {name!r}")
    return function  # type: ignore[no-any-return]


@contextmanager
def _users_code(kind: type[Exception], failure: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # standard output may be carrying JSON
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]  # the first two are this file's
        theirs = [frame for frame in frames if not frame.filename.startswith("<frozen")][:1]
        place = "".join(f" (line {frame.lineno} of {Path(frame.filename).name})" for frame in theirs)
        raise kind(f"{failure}: {type(error).__name__}: {error}{place}") from error
