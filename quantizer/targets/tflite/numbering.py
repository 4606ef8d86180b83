"""The two numberings of the runtime's releases: TensorFlow Lite's, and ai-edge-litert's own, which began again at 1.0.

Both are cut from one source, so they fit in one order. A Version is a place in it: (2, 17) is TensorFlow Lite 2.17, and
(2, 17, 1) the first release of ai-edge-litert between that and 2.18. tests/sweeps/releases.py checks the order.
"""

import re

from quantizer.core.errors import OptionError
from quantizer.core.target import Version

#: Releases up to this one are not told apart.
OLDEST: Version = (1, 14)
NEWEST: Version = (2, 22)
_FOLLOWERS = {
    (2, 17): "1.0.0 1.0.1",
    (2, 18): "1.1.0 1.1.1 1.1.2",
    (2, 19): "1.2.0 1.3.0 1.4.0",
    (2, 20): "2.0.2 2.0.3 2.1.0 2.1.1 2.1.2",
    (2, 21): "2.1.3 2.1.4 2.1.5 2.1.6 2.2.0",
    (2, 22): "2.3.0 2.4.1",
}
#: The place of each release of ai-edge-litert, oldest first.
LITERT: dict[str, Version] = {
    name: (*after, count) for after, names in _FOLLOWERS.items() for count, name in enumerate(names.split(), 1)
}
_NAME = re.compile(r"(?:(?:ai[-_ ]edge[-_ ])?(litert)|(tflite))?[-_ =]*v?([0-9]{1,3}\.[0-9]{1,3})(\.[0-9]{1,9})?")


def _numbers(name: str) -> Version:
    return tuple(map(int, name.split(".")))


def _dotted(numbers: Version) -> str:
    return ".".join(map(str, numbers))


def tflite_release(needed: Version) -> Version:
    """Return the oldest release of TensorFlow Lite from that place on."""
    return (needed[0], needed[1] + 1) if any(needed[2:]) else needed[:2]


def litert_release(needed: Version) -> str | None:
    """Return the oldest release of ai-edge-litert from that place on, if there is one."""
    name = next((name for name, place in LITERT.items() if place >= needed), None)
    return name and name.removesuffix(".0")


def oldest(needed: Version) -> dict[str, str | None]:
    """Return the oldest release from that place on in each numbering, or None where no known one is so new."""
    tflite = tflite_release(needed)
    return {"tensorflow_lite": _dotted(tflite) if tflite <= NEWEST else None, "ai_edge_litert": litert_release(needed)}


def described(needed: Version) -> str:
    """Name the releases from that place on, such as "TensorFlow Lite 2.17 or ai-edge-litert 1.0"."""
    names = zip(("TensorFlow Lite", "ai-edge-litert"), oldest(needed).values(), strict=True)
    known = " or ".join(f"{package} {release}" for package, release in names if release)
    return known or f"a runtime newer than TensorFlow Lite {_dotted(NEWEST)} and ai-edge-litert {[*LITERT][-1]}"


def spelled(needed: Version) -> str:
    """Name those releases as --runtime-version takes them, such as "2.17 or litert-1.0"."""
    names = zip(("", "litert-"), oldest(needed).values(), strict=True)
    return " or ".join(prefix + release for prefix, release in names if release) or _dotted(needed[:2])


def between(first: Version, end: Version) -> str:
    """Name the releases between two places, such as "TensorFlow Lite 2.21 and ai-edge-litert 2.0.2 to 2.1.2"."""
    tflite = {_dotted(place): place for place in _FOLLOWERS}
    spans = []
    for package, places in (("TensorFlow Lite", tflite), ("ai-edge-litert", LITERT)):
        if names := [name for name, place in places.items() if first <= place < end]:
            spans.append(f"{package} {' to '.join(dict.fromkeys((names[0], names[-1])))}")
    return " and ".join(spans)


def parse(text: str, where: str) -> Version | None:
    """Return the place of the release that a user names; None if it is no name.

    "tflite-2.3" is (2, 3, 0). That is the place of a bare "2.3", but is not suspected of being ai-edge-litert's.
    """
    if not (found := _NAME.fullmatch(text.strip().lower())):
        return None
    is_litert, is_tflite, series, patch = found.groups()
    if not is_litert:
        if _numbers(series) < OLDEST:
            raise OptionError(
                f"{where} counts TensorFlow Lite's releases, from {_dotted(OLDEST)}; "
                f"for ai-edge-litert {series}, write litert-{series}"
            )
        return (*_numbers(series), 0) if is_tflite else _numbers(series)
    numbers = _numbers(series + (patch or ".0"))
    if _numbers(series)[0] == 2 and (2, 14) <= _numbers(series) <= NEWEST:
        raise OptionError(f"{where}: ai-edge-litert has no release {series}; for TensorFlow Lite's, write {series}")
    # A series, such as 2.0, means its first release, and a release that is not known means the one before it.
    earlier = [place for name, place in LITERT.items() if _numbers(name) <= numbers]
    first = [place for name, place in LITERT.items() if _numbers(name)[:2] == numbers[:2]][:1]
    if not earlier:
        raise OptionError(f"{where}: ai-edge-litert's releases begin at 1.0, not {series}")
    return max(earlier + first)


def name_of(release: Version) -> str:
    """Return what `parse` reads as that place."""
    if any(release[2:]):
        return f"litert-{litert_release(release)}"
    return "tflite-" * (len(release) > 2) + _dotted(release[:2])


def suspicion(release: Version) -> str | None:
    """Return a warning if a bare number is also one of ai-edge-litert's, since it was not read as that."""
    if release not in {_numbers(name)[:2] for name in LITERT}:
        return None
    number = _dotted(release)
    return (
        f"--runtime-version {number} was read as TensorFlow Lite {number}, which is far older than ai-edge-litert "
        f"{number} and lacks the better encodings. Write litert-{number} for ai-edge-litert, or tflite-{number} if "
        "this is what you meant"
    )
