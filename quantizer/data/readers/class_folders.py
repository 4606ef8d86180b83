"""Labels from the sub-folders that samples are in."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from quantizer.core.errors import DataError, QuantizerError
from quantizer.data.folders import is_hidden, natural_key
from quantizer.data.labels import ClassNames
from quantizer.data.readers.request import ReadRequest
from quantizer.data.samples import Sample, Samples
from quantizer.runtimes.engines import Runtime

_SPLIT = re.compile(
    r"(train(ing)?|val(id(ation)?)?|test(ing)?|eval(uation)?|dev|calib(ration)?|images)[-_ ]?(\d{4}|set|data|images)?",
    re.IGNORECASE,
)
_TRIAL_SAMPLES = 32  # enough for a model that is mostly right to stand out from chance
_FEWEST_HITS = 3  # fewer could well be luck

_Numbering = Mapping[str, int]


def labelled_by_folder(samples: Samples, folder: Path, files: Sequence[Path], request: ReadRequest) -> Samples:
    """`files` has the file of each sample. Classes are the sub-folders, or those of train/, val/ and the like."""
    places = [path.relative_to(folder).parts[:-1] for path in files]
    names, depth = request.class_names, 0
    while (found := {place[depth] for place in places if place[depth:]}) and all(map(_SPLIT.fullmatch, found)):
        if names and all(names.number(name) is not None for name in found):
            break
        depth += 1
    if not found:
        return samples
    if any(len(place) <= depth for place in places):
        return samples.with_warnings(f"some files in {folder} are in no class's sub-folder, so none has a label")
    # A lone folder called "train" may hold trains, but not if there are more folders in it.
    splits = sorted(filter(_SPLIT.fullmatch, found))
    if not names and (len(splits) > 1 or any(place[depth] in splits and place[depth + 1 :] for place in places)):
        return samples.with_warnings(
            f"{folder} has {splits[0]}/ beside other folders, so these were not taken as classes; name one of them"
        )
    classes = [place[depth] for place in places]
    if names:
        if (numbers := _by_name(found, names)) is not None:
            return _labelled(samples, classes, numbers)
        cause = names.mismatch(min(name for name in found if names.number(name) is None))
        if names.is_given and not all(map(str.isdecimal, found)):
            raise DataError(f"{folder}: the class folder {cause}")
    # An empty sub-folder keeps its number, so that a class without samples does not shift the others.
    parents = {folder.joinpath(*place[:depth]) for place in places}
    every = {path.name for parent in parents for path in parent.iterdir() if path.is_dir() and not is_hidden(path.name)}
    if all(map(str.isdecimal, found)):
        return _by_order(samples, classes, set(filter(str.isdecimal, every)), request)
    if len(every) == 1:
        return samples
    if names and (len(every) != names.count or any(names.number(name) is not None for name in found)):
        warning = f"the samples in {folder} have no labels: the class folder {cause}; see --labels"
        return samples.with_warnings(warning) if _scores_classes(request, len(found)) else samples
    return _by_order(samples, classes, every, request)


def _scores_classes(request: ReadRequest, count: int) -> bool:
    """Whether labels could matter. Otherwise the folders are only the user's way to keep order."""
    sizes = [(math.prod(port.shape), port.shape) for port in request.entry.outputs]
    return any(size == 1 or (size >= count and size in shape) for size, shape in sizes)


def _by_name(found: Collection[str], names: ClassNames) -> _Numbering | None:
    numbers = {name: number for name in found if (number := names.number(name)) is not None}
    return numbers if len(numbers) == len(found) else None


def _by_order(samples: Samples, classes: Sequence[str], every: Collection[str], request: ReadRequest) -> Samples:
    """Keras and torchvision sort class10 before class2, and people do not. Only the model knows which it learned."""
    orders = {"in alphabetical order": sorted(every), "in natural order, from 0": sorted(every, key=natural_key)}
    numberings = {title: {name: number for number, name in enumerate(order)} for title, order in orders.items()}
    if is_numeric := all(map(str.isdecimal, every)):
        numberings = {"by their names": {name: int(name) for name in every}} | (numberings if len(every) > 1 else {})
    title, usual = next(iter(numberings.items()))
    disputed = [at for at, name in enumerate(classes) if len({each[name] for each in numberings.values()}) > 1]
    if not disputed:
        return _labelled(samples, classes, usual)
    trial = samples.select(disputed).spread(_TRIAL_SAMPLES)
    best = _confirmed(trial, [classes[index] for index in trial.indices], numberings, request)
    if best is None and not is_numeric and _scores_classes(request, len(every)):
        first, second = next(pair for pair in zip(*orders.values(), strict=True) if pair[0] != pair[1])
        samples = samples.with_warnings(
            f"the class folders in {samples.source} were numbered in alphabetical order, which puts {first} before "
            f"{second}, and the float model does not confirm that order; list the classes in a file for --labels"
        )
    elif best not in (None, title):
        note = f"The class folders in {samples.source} were numbered {best}, which is how the float model picks them."
        samples = replace(samples, notes=(*samples.notes, note))
    return _labelled(samples, classes, numberings[best or title])


def _confirmed(
    trial: Samples, classes: Sequence[str], numberings: Mapping[str, _Numbering], request: ReadRequest
) -> str | None:
    """The numbering that the model agrees with on a third of the samples, and twice as often as with any other."""
    if len(trial) < _FEWEST_HITS:
        return None
    hits: Counter[tuple[str, str]] = Counter()
    try:
        with Runtime().load(request.model) as executor:
            for name, (_, outputs) in zip(classes, trial.run(executor), strict=True):
                picks = {key: row.argmax() for key, row in outputs.items() if row.size > 1 and row.dtype.kind in "fiu"}
                hits.update(
                    (title, key) for title, each in numberings.items() for key in picks if picks[key] == each[name]
                )
    except QuantizerError:  # whatever keeps the model from running is reported when it is really needed
        return None
    for (best, key), count in hits.most_common(1):
        rivals = [hits[title, key] for title, each in numberings.items() if each != numberings[best]]
        if count >= max(_FEWEST_HITS, len(trial) / 3, 2 * max(rivals)):
            return best
    return None


def _labelled(samples: Samples, classes: Sequence[str], numbers: _Numbering) -> Samples:
    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for index, sample in zip(indices, samples.read(indices), strict=True):
            yield replace(sample, label=numbers[classes[index]])

    return replace(samples, read=read)
