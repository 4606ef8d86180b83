"""Recipes as data, and the checks that options and recipe files share."""

import difflib
import math
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, get_args

from quantizer.core.encoding import FLOAT16, UNCHANGED, Encoding, Granularity, Rotation, Rounding, Scheme
from quantizer.core.errors import OptionError
from quantizer.core.layers import CustomOperator
from quantizer.core.target import Version
from quantizer.numerics.codecs import CODECS
from quantizer.targets.registry import TARGETS
from quantizer.targets.tflite import numbering

DEFAULT_BLOCK_SIZE = 32
DEFAULT_MIN_ELEMENTS = 1024
END_TYPES = ("float32", "int8", "uint8", "int16")
CHOICES: dict[str, tuple[str, ...]] = {
    "scheme": get_args(Scheme),
    "granularity": get_args(Granularity),
    "rounding": get_args(Rounding),
    "rotation": get_args(Rotation),
    "target": tuple(TARGETS),
    "input_type": END_TYPES,
    "output_type": END_TYPES,
    "statistics": ("sequential", "float"),
    "engine": ("auto", "reference", "litert"),
}
_BITS = [bits for bits, codec in CODECS.items() if not codec.is_float]
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True, slots=True)
class Settings:
    """The options for one layer or for all. None means that an option was not given."""

    scheme: Scheme | None = None
    bits: int | None = None
    granularity: Granularity | None = None
    block_size: int | None = None
    min_elements: int | None = None
    rounding: Rounding | None = None
    rotation: Rotation | None = None

    def over(self, base: "Settings") -> "Settings":
        return replace(base, **self.given())

    def given(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not None}

    def encoding(self) -> Encoding:
        if self.scheme in ("unchanged", "float16"):
            return FLOAT16 if self.scheme == "float16" else UNCHANGED
        granularity = self.granularity or ("block" if self.block_size else "channel")
        block_size = (self.block_size or DEFAULT_BLOCK_SIZE) if granularity == "block" else 0
        return Encoding(self.scheme or "hybrid", self.bits or 8, granularity, block_size)


SETTINGS = tuple(f.name for f in fields(Settings))
TARGET_KEYS = ("target", "runtime_version", "input_type", "output_type", "allow_float")


@dataclass(frozen=True, slots=True)
class Rule:
    """Settings for the layers that match any of `patterns`, and `regex` too if there is one."""

    settings: Settings
    patterns: tuple[str, ...] = ()
    regex: re.Pattern[str] | None = None
    origin: str = "the recipe"
    may_miss: bool = False  # whether it is fine for the patterns to match nothing
    member: str | None = None  # the one model of a bundle that it is for, if the bundle has it


@dataclass(frozen=True, slots=True)
class Generated:
    """The generated samples to calibrate on, where none are given."""

    samples: int
    black: tuple[float, ...] = ()  # for pictures: one value, or one for each channel
    white: tuple[float, ...] = ()
    fits_weights: bool = True  # otherwise they only set activations' ranges and factors


@dataclass(frozen=True, slots=True)
class Recipe:
    settings: Settings = Settings()
    rules: tuple[Rule, ...] = ()
    custom_operators: tuple[CustomOperator, ...] = ()
    targeting: Mapping[str, Any] = field(default_factory=dict)  # whichever of TARGET_KEYS were given
    statistics: str | None = None  # what int4 weights are calibrated on; by default "sequential" where that helps
    #: By tensor, the lowest and highest values that its full-integer range has to hold.
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    generated: Generated | None = None
    generated_members: Mapping[str, Generated] = field(default_factory=dict)  # for single models of a bundle, by name
    equalize: bool | None = None  # by default, where the samples show that it helps
    equalize_except: tuple[str, ...] = ()  # the names of layers that it leaves as they are

    def with_options(self, options: Mapping[str, Any], skip: Iterable[str]) -> "Recipe":
        """Options take the place of the recipe's own defaults, and `--skip` comes after its rules."""
        chosen = {key: checked(key, value, flag(key)) for key, value in options.items() if value is not None}
        targeting = {**self.targeting, **{key: chosen.pop(key) for key in TARGET_KEYS if key in chosen}}
        settings = Settings(**chosen).over(self.settings)
        if settings.scheme is None and "target" in targeting:
            settings = replace(settings, scheme=TARGETS[targeting["target"]][0].default_scheme)
        if "target" in targeting and (ends := TARGETS[targeting["target"]][0].default_ends.get(settings.scheme or "")):
            targeting = {"input_type": ends, "output_type": ends, **targeting}
        if settings.scheme == "float16" and chosen.keys() & {"bits", "granularity", "block_size"}:
            raise OptionError("--bits, --granularity and --block-size describe integers, not --scheme float16")
        if "block_size" in chosen and chosen.get("granularity", "block") != "block":
            raise OptionError("--block-size needs --granularity block")
        skips = (Rule(Settings("unchanged"), (str(pattern),), origin="--skip") for pattern in skip)
        return replace(self, settings=settings, rules=(*self.rules, *skips), targeting=targeting)


def flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def suggestion(word: str, known: Collection[str]) -> str:
    near = difflib.get_close_matches(word[:100], list(known), 1)
    return f"did you mean {near[0]!r}?" if near else f"expected one of: {', '.join(known)}"


def shown(value: object) -> str:
    """A value as an error message quotes it."""
    is_short = isinstance(value, str | float | None) or (isinstance(value, int) and abs(value) < 1 << 64)
    return repr(value)[:80] if is_short else f"a {type(value).__name__}"


def checked(key: str, value: Any, where: str) -> Any:
    """The value of an option, however it was spelt."""
    if key in CHOICES:
        word = value.strip().lower().replace("_", "-") if isinstance(value, str) else ""
        if word not in CHOICES[key]:
            raise OptionError(f"{where} cannot be {shown(value)}; {suggestion(word, CHOICES[key])}")
        return word
    if key == "allow_float":
        return truth(value, where)
    if key == "runtime_version":
        return _runtime_version(value, where)
    number = whole_number(value, where, least=0 if key == "min_elements" else 1)
    if key == "bits" and number not in _BITS:
        raise OptionError(f"{where} must be {', '.join(map(str, _BITS[:-1]))} or {_BITS[-1]}, not {number}")
    return number


def truth(value: Any, where: str) -> bool:
    word = str(value).strip().lower() if isinstance(value, bool | str) else ""
    if word not in ("true", "false"):
        raise OptionError(f"{where} must be true or false, not {shown(value)}")
    return word == "true"


def whole_number(value: Any, where: str, least: int = 0) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,18}\s*", value):
        value = int(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 1 << 62:
        raise OptionError(f"{where} must be a whole number, {least} or more, not {shown(value)}")
    return int(value)


def finite_number(value: Any, where: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise OptionError(f"{where} must be a finite number, not {shown(value)}")
    return float(value)


def _runtime_version(value: Any, where: str) -> Version:
    # A number will not do, since 2.20 would read as 2.2.
    version = numbering.parse(value, where) if isinstance(value, str) else None
    if version is None:
        raise OptionError(f'{where} must be a version in quotes, such as "2.14" or "litert-2.1", not {shown(value)}')
    return version


def byte_count(value: Any, where: str) -> int:
    """A number of bytes, or text such as 4MB. kB is 1,000 and KiB 1,024."""
    if not isinstance(value, str):
        return whole_number(int(finite_number(value, where)), where, least=1)
    found = re.fullmatch(r"([0-9]{1,15}\.?[0-9]*|\.[0-9]+)\s*([kmg]i?)?b?", value.strip().lower())
    if not found:
        raise OptionError(f"{where} must be a size such as 230kB, 1.5MB or 4MiB, not {shown(value)}")
    return whole_number(round(float(found[1]) * _UNITS[found[2] or ""]), where, least=1)
