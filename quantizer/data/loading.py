"""From whatever the user gives as data to samples, by way of the reader for its kind."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeGuard

from quantizer.core.errors import DataError, QuantizerError
from quantizer.core.ledger import current
from quantizer.core.model import EntryPoint, Model
from quantizer.data.feeds import shape_text
from quantizer.data.folders import files_under, is_hidden, is_note, is_side_file
from quantizer.data.inputs import described
from quantizer.data.options import Data, SampleOptions
from quantizer.data.ranges import with_ranges_checked
from quantizer.data.readers import arrays, audio, images, metadata_files, objects, preprocess, table_files, tables, text
from quantizer.data.readers.request import MAX_SAMPLES, ReadRequest, ReadsText, too_many
from quantizer.data.roles import find_roles
from quantizer.data.samples import Samples, Workload, joined
from quantizer.data.sources import is_path, possible_paths, sources
from quantizer.data.tokenizers import tokenizer_file
from quantizer.formats.opening import entry_point


@dataclass(frozen=True, slots=True)
class Reader:
    """A kind of file that holds samples."""

    suffixes: tuple[str, ...]
    read_file: Callable[[Path, ReadRequest], Samples] | None = None  # without it, a file is read as a folder of one
    read_folder: Callable[[Path, Sequence[Path], ReadRequest], Samples] | None = None  # is given its files of this kind


READERS = (
    Reader((".npy", ".npz"), arrays.read_file, arrays.read_folder),
    Reader(images.SUFFIXES, read_folder=images.read_folder),
    Reader(audio.SUFFIXES, read_folder=audio.read_folder),
    Reader(text.SUFFIXES, read_folder=text.read_folder),
    Reader(table_files.SUFFIXES, tables.read_file, tables.read_folder),
)
_APPLIES_TO = {
    **dict.fromkeys(("image_range", "image_mean", "image_std"), "image files and uint8 arrays"),
    **dict.fromkeys(("image_fit", "image_channels"), "image files"),
    "preprocess": "files and folders",
    "tokenizer": "text",
    "sample_rate": "sound files",
    **dict.fromkeys(("text_column", "label_column"), "tables and .jsonl files"),
}


def read_samples(
    data: Data,
    model: Model,
    options: SampleOptions,
    workload: Workload,
    find_decoder: Callable[[EntryPoint], ReadsText | None],
    encoder: EntryPoint | None = None,
) -> Samples:
    """Return the samples of every signature that the data has some for. All but a decoder's text get `workload`.

    Those that name no signature are for an encoder-decoder's `encoder`, if there is one.
    """
    for path in filter(is_path, (*possible_paths(data), options.labels, preprocess.script_of(options.preprocess))):
        current().protect(path)
    if options.tokenizer is not None:
        current().protect(tokenizer_file(options.tokenizer))
    default = encoder or entry_point(model, options.signature)
    used = set[str]()

    @cache
    def request_for(signature: str | None) -> ReadRequest:
        own = entry_point(model, signature)
        entry, metadata = described(model, own, options)
        return ReadRequest(model, entry, options, metadata, workload, find_decoder, own == encoder, used)

    def request_for_pair(signature: str) -> ReadRequest | None:
        if default.signature is None:  # a converter's representative dataset names one even if the model has none
            return request_for(None)
        return request_for(signature) if options.signature in (None, signature) else None

    if _is_texts(data) and (request := request_for(default.signature)).tokenizer:
        return text.read_texts({f"#{at}": [each] for at, each in enumerate(data)}, request, "data")
    parts, warnings = sources(data, model, default), list(request_for(default.signature).metadata.warnings)
    named = [request_for(name).entry.signature for name, _ in parts if name is not None]
    if options.signature and len(named) == len(parts) and default.signature in named and len(set(named)) > 1:
        parts = [(name, part) for name, part in parts if request_for(name).entry.signature == default.signature]
        warnings.append(f"--signature picks {options.signature!r}, so the samples of the others were not used")
    read = [
        _read(part, request_for(default.signature if name is None else name), request_for_pair) for name, part in parts
    ]
    if len({each.workload is workload for each in read}) > 1:
        raise DataError("text for a language model cannot be mixed with other samples")
    if len(read) > 1:  # two files each have a sample #0
        read = [_with_source_in_names(each) for each in read]
    samples = joined(read)
    if len(samples) > MAX_SAMPLES:
        raise too_many(samples.source)
    for signature in () if samples.workload.logits else samples.signature_positions():
        samples = with_ranges_checked(samples, request_for(signature))
    return samples.with_warnings(*warnings, *_unused_options(samples, request_for(default.signature)))


def _is_texts(data: object) -> TypeGuard[Sequence[str]]:
    """A list of strings is a list of paths, unless they are plainly not."""
    if not (isinstance(data, list | tuple) and all(isinstance(each, str) for each in data)) or possible_paths(data):
        return False
    suffixes = tuple(suffix for reader in READERS for suffix in reader.suffixes)
    return any(" " in each for each in data) and not all(each.lower().endswith(suffixes) for each in data)


def _read(data: Any, request: ReadRequest, request_for_pair: Callable[[str], ReadRequest | None]) -> Samples:
    if not is_path(data):
        samples = objects.read_object(data, request, request_for_pair)
    elif os.path.isdir(data):  # noqa: PTH112 (unlike Path's, it never raises)
        samples = _read_folder(Path(data), request)
    else:
        samples = _read_file(Path(data), request)
    if not samples:
        raise DataError(f"{samples.source} holds no samples")
    return samples


def _read_file(path: Path, request: ReadRequest) -> Samples:
    current().watch_samples(path)
    if request.options.preprocess is not None and os.path.exists(path):  # noqa: PTH110
        return preprocess.read_files(path, [path], request)
    if path.name in metadata_files.NAMES and any(not is_side_file(each) for each in path.parent.glob("*")):
        return _read_folder(path.parent, request)
    reader = next((each for each in READERS if path.suffix.lower() in each.suffixes), None)
    if reader is None and os.path.isfile(path) and not _holds_arrays(path):  # noqa: PTH113
        raise DataError(f"{path} is no kind of file that can be read as samples; {_what_suits(request)}")
    reader = reader or READERS[0]
    if reader.read_folder and not reader.read_file and os.path.exists(path):  # noqa: PTH110
        return replace(reader.read_folder(path.parent, [path], request), source=str(path))
    return (reader.read_file or arrays.read_file)(path, request)


def _holds_arrays(path: Path) -> bool:
    """Tell whether a file is NumPy's, whatever it is called. An unreadable one is left for that reader to report."""
    try:
        with path.open("rb") as file:
            head = file.read(512)
    except OSError:
        return True
    return head.startswith(b"\x93NUMPY") or (head.startswith(b"PK") and b".npy" in head)


def _what_suits(request: ReadRequest) -> str:
    """Return advice on the samples that this model takes."""
    kinds = set[str]()
    with suppress(QuantizerError):
        roles = find_roles(request.model.layers, request.entry, request.metadata, request.options.sample_rate)
        kinds = {role.kind for role in roles}
    if text.takes_text(request):
        return "this model reads text, so give a .txt, .jsonl, .csv or .tsv file"
    if "picture" in kinds:
        return "this model takes pictures, so give a folder of .jpg, .png, .webp, .bmp or .tif files, or --preprocess"
    if "waveform" in kinds or request.options.export.preprocessor("feature_extractor"):
        return "this model takes sound, so give a folder of .wav, .flac, .mp3 or .ogg files, or --preprocess"
    inputs = ", ".join(f"{port.name} {shape_text(port)}" for port in request.inputs_among()[:6])
    table = "a .csv with a row for each sample, " if len(request.inputs_among()) == 1 else ""
    return f"this model takes {inputs}, so give {table}an .npz with an array for each input, or --preprocess"


def _sample_files(
    files: Sequence[Path], options: SampleOptions
) -> tuple[Callable[[Path, Sequence[Path], ReadRequest], Samples], list[Path]]:
    """What reads a folder, and which files: those of its most common kind."""
    if options.preprocess is not None:
        labels = os.path.realpath(options.labels) if is_path(options.labels) else None
        return preprocess.read_files, preprocess.sample_files([p for p in files if os.path.realpath(p) != labels])
    files = [path for path in files if not is_note(path) and path.name not in metadata_files.NAMES[:2]]
    kinds = [(r.read_folder, [p for p in files if p.suffix.lower() in r.suffixes]) for r in READERS if r.read_folder]
    # Text beside any other kind of sample is its annotation.
    return max(kinds, key=lambda kind: (any(not is_side_file(path) for path in kind[1]), len(kind[1])))


def _read_folder(folder: Path, request: ReadRequest) -> Samples:
    files, folders = files_under(folder)
    read, chosen = _sample_files(files, request.options)
    for path in chosen:
        current().watch_samples(path)
    current().protect_folders(
        folders, lambda new: not is_hidden(new.name) and new in _sample_files([*files, new], request.options)[1]
    )
    strays = sorted(path for path in set(files) - set(chosen) if not is_side_file(path))
    if not chosen:
        found = f", only {_described(strays or files)}" if files else ""
        raise DataError(f"{folder} holds no files that can be read as samples{found}; {_what_suits(request)}")
    samples = read(folder, chosen, request)
    return (
        samples.with_warnings(f"passed over {_described(strays)}; convert them, or read them with --preprocess")
        if strays
        else samples
    )


def _described(files: Sequence[Path]) -> str:
    kinds = ", ".join(sorted({ascii(path.suffix.lower())[1:-1] or "no suffix" for path in files})[:5])
    return f"{len(files)} file(s) of other kinds ({kinds}), such as {str(files[0])!r}"


def _with_source_in_names(samples: Samples) -> Samples:
    def read(indices: Sequence[int]) -> Any:
        for sample in samples.read(indices):
            title = sample.calls[-1].signature or "" if samples.source == "data" else Path(samples.source).name
            yield sample if title == sample.name else replace(sample, name=f"{title}/{sample.name}".replace("/#", "#"))

    return replace(samples, read=read)


def _unused_options(samples: Samples, request: ReadRequest) -> list[str]:
    options, warnings = request.options, []
    for name, kinds in _APPLIES_TO.items():
        if getattr(options, name) is not None and name not in request.used:
            warnings.append(f"--{name.replace('_', '-')} applies to {kinds} only: {samples.source} was used as it is")
    # Asking for the names also reports a label file that is missing or does not fit the model.
    if options.labels is not None and request.class_names and next(iter(samples)).label is None:
        warnings.append(f"--labels was not used: {samples.source} has no class folders and no array called 'labels'")
    return warnings
