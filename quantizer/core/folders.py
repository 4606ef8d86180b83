"""Writing a folder whole or not at all, and only ever over one that this tool wrote."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from quantizer.core.errors import OutputError
from quantizer.core.files import blaming, together

#: Lists the files that were written and their sizes, so that a rerun can tell that replacing them loses nothing.
MANIFEST = ".quantize-model.json"
_VERSION = 1


def check_replaceable(path: Path, source: Path) -> None:
    """Raise OutputError unless a folder that is made from the folder `source` may be written there."""
    target, origin = Path(os.path.realpath(path)), Path(os.path.realpath(source))
    if any(_is_same(origin, each) for each in (target, *target.parents)) or origin.is_relative_to(target):
        raise OutputError(f"cannot write {path}: it is, holds or lies in the input ({source}); choose another name")
    if not target.parent.is_dir():
        raise OutputError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(target.parent, os.W_OK):
        raise OutputError(f"cannot write {path}: Permission denied")
    if not target.exists():
        return
    if not target.is_dir():
        raise OutputError(f"cannot write {path}: it is a file, and the output is a folder; choose another name")
    with blaming(path):
        written = _manifest(target)
        foreign = next((name for name, size in _contents(target) if written.get(name) != size), None)
    if foreign:
        cause = (
            f"{foreign!r} in it was added or changed since"
            if written
            else "it is a folder that this tool did not write"
        )
        raise OutputError(f"cannot write {path}: {cause}; remove it, or choose another name")


@contextmanager
def replacing_folder(path: Path, source: Path) -> Iterator[Path]:
    """Give a new, empty folder, which takes the place of `path` if all ends well."""
    with together() as batch, blaming(path):
        batch.drafts.append(draft := _FolderDraft(path, source, batch))
        yield draft.hidden


class _FolderDraft:
    """Implements `Draft`. Files that are written into it afterwards are installed before it is."""

    is_stream = False

    def __init__(self, path: Path, source: Path, cleanup: ExitStack) -> None:
        from quantizer.core.children import removed_if_killed

        check_replaceable(path, source)
        self.path, self._source, self._target = path, source, Path(os.path.realpath(path))
        self.hidden, self._old = (self._target.parent / f".{secrets.token_hex(8)}.partial" for _ in range(2))
        cleanup.enter_context(removed_if_killed(self.hidden))
        for each in (self.hidden, self._old):
            cleanup.callback(shutil.rmtree, each, ignore_errors=True)
        self.hidden.mkdir()

    def finish(self) -> None:
        """Its files are drafts too, so there is nothing to do until they are in it."""

    def install(self, undo: ExitStack) -> None:
        check_replaceable(self.path, self._source)  # something may have been put there since
        (self.hidden / MANIFEST).write_text(json.dumps({"version": _VERSION, "files": dict(_contents(self.hidden))}))
        if self._target.exists():
            self._target.rename(self._old)
            undo.callback(self._old.rename, self._target)
        self.hidden.rename(self._target)
        undo.callback(self._target.rename, self.hidden)


def _is_same(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _contents(folder: Path) -> Iterator[tuple[str, int]]:
    """Yield the name and size of each file and link, apart from those that a file browser leaves."""
    for parent, folders, names in os.walk(folder):
        for path in (Path(parent, name) for name in sorted((*folders, *names))):
            if path.name not in (MANIFEST, ".DS_Store", "Thumbs.db") and (path.is_symlink() or not path.is_dir()):
                yield path.relative_to(folder).as_posix(), path.lstat().st_size


def _manifest(folder: Path) -> dict[str, int]:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    except (OSError, ValueError, TypeError, KeyError):
        return {}
