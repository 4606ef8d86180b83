"""What a comparison found. Plain data, whose fields are the keys of its JSON. None is what was not measured."""

from dataclasses import dataclass, field

from quantizer.core.curve import Curve
from quantizer.core.timing import Latency
from quantizer.core.verdict import Check, Verdict
from quantizer.evaluation.weights import WeightHistogram


@dataclass(frozen=True, slots=True)
class ModelReport:
    name: str
    bytes: int
    runtime: str
    latency_ms: float | None = None


@dataclass(frozen=True, slots=True)
class SamplesReport:
    source: str
    count: int
    layer_count: int  # how many of them the layers were measured on
    is_random: bool


@dataclass(frozen=True, slots=True)
class WorstSample:
    name: str
    snr_db: float


@dataclass(frozen=True, slots=True)
class PartReport:
    """A slice of an output that joins unlike things. Its place is None where the parts are interleaved."""

    axis: int | None
    start: int | None
    stop: int | None
    snr_db: float

    def __str__(self) -> str:
        return " (one part)" if self.axis is None else f"[{':, ' * self.axis}{self.start}:{self.stop}]"


@dataclass(frozen=True, slots=True)
class Picture:
    """A thumbnail of one of the worst samples."""

    name: str
    snr_db: float
    base64: str  # of a PNG or a JPEG
    #: A detector's boxes in each model, as left, top, right and bottom, in shares of the picture's width and height.
    float_boxes: tuple[tuple[float, ...], ...] = ()
    boxes: tuple[tuple[float, ...], ...] = ()


@dataclass(frozen=True, slots=True)
class Guess:
    """The token that a model found likeliest."""

    text: str
    probability: float


@dataclass(frozen=True, slots=True)
class TokenReport:
    """A token of the text, and what each model expected in its place."""

    text: str
    kl: float
    float_guess: Guess
    guess: Guess


@dataclass(frozen=True, slots=True)
class Passage:
    """A window of text on which a decoder was measured."""

    name: str
    kl: float
    lead: str  # the end of its prompt
    tokens: tuple[TokenReport, ...]

    @property
    def worst(self) -> TokenReport:
        return max(self.tokens, key=lambda token: token.kl)

    @property
    def before_worst(self) -> str:
        return self.lead + "".join(token.text for token in self.tokens[: self.tokens.index(self.worst)])


@dataclass(frozen=True, slots=True)
class Words:
    """A run of words in the float model's text, and what the quantized model has there. Either may be empty."""

    before: str
    after: str


@dataclass(frozen=True, slots=True)
class TranscriptReport:
    """A sample for which an encoder-decoder now writes other words."""

    name: str
    runs: tuple[Words, ...]
    reference: str | None = None


@dataclass(frozen=True, slots=True)
class OutputReport:
    """Shares run from 0 to 1. With `parts`, `snr_db` is the worst one's."""

    name: str
    snr_db: float
    cosine: float
    max_error: float | None  # None if it is infinite
    broken_samples: int = 0  # those that gave NaN, infinity or an output of another size
    is_classifier: bool = False
    top1_agreement: float | None = None
    top1_accuracy: float | None = None
    float_top1_accuracy: float | None = None
    worst_samples: tuple[WorstSample, ...] = ()
    parts: tuple[PartReport, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict, hash=False)
    signature: str | None = None  # only where several were measured
    tokens: int | None = None  # how many of a decoder's predictions were measured

    @property
    def title(self) -> str:
        return self.name if self.signature is None else f"{self.signature}: {self.name}"


@dataclass(frozen=True, slots=True)
class LayerReport:
    name: str
    operator: str
    position: int  # in the order that the listed layers run, from 0
    encoding: str | None  # None if the quantized model has no such layer
    elements: int
    bytes_before: int  # a shared weight counts for the first layer that reads it
    bytes_after: int | None
    bytes_saved: int | None
    weight_snr_db: float | None = None
    local_snr_db: float | None = None  # that layer alone, fed float inputs
    cumulative_snr_db: float | None = None  # its output in the quantized model
    output_snr_db: float | None = None  # the model's worst output, were this the only quantized layer
    is_estimated: bool = False  # whether `output_snr_db` was scaled from `local_snr_db` rather than measured
    error_share: float | None = None  # its part of the noise that all layers, each alone, put on the outputs
    reason: str = ""
    tensors: tuple[str, ...] = ()  # its outputs in the quantized model
    histogram: WeightHistogram | None = None


@dataclass(frozen=True, slots=True, repr=False)
class Findings:
    """All that a report holds. `layers` starts with the one that costs the outputs most."""

    snr_db: float | None  # the worst output's
    float_model: ModelReport
    quantized_model: ModelReport
    samples: SamplesReport | None
    outputs: tuple[OutputReport, ...]
    layers: tuple[LayerReport, ...]
    signature: str | None = None
    engine: str = "reference"
    min_snr_db: float | None = None
    curve: Curve | None = None
    warnings: tuple[str, ...] = ()
    tool_version: str = ""
    metrics: dict[str, float] = field(default_factory=dict, hash=False)  # by name, the worst output's
    poor_metrics: tuple[str, ...] = ()  # those that are bad enough to decide the verdict
    metric: str | None = None  # the one that `min_metric` is for
    min_metric: float | None = None
    pictures: tuple[Picture, ...] = ()
    notes: tuple[str, ...] = ()
    latency: Latency | None = None  # as `quantize` gave it
    check: Check | None = None  # on generated samples, where `snr_db` is None
    max_kl: float | None = None
    passages: tuple[Passage, ...] = ()  # those that hold a decoder's most changed predictions
    verdict: Verdict | None = None
    transcripts: tuple[TranscriptReport, ...] = ()  # those of an encoder-decoder that changed most
    max_drop: float | None = None
    drop: float | None = None  # in points, where there is a `max_drop`

    @property
    def kl(self) -> float | None:
        """Of a decoder on text, in nats a token. The verdict then goes by it."""
        return self.metrics.get("kl")

    @property
    def passed(self) -> bool | None:
        """Whether it meets `min_snr_db`, `min_metric`, `max_kl` and `max_drop`; None without any."""
        task = self.metrics.get(self.metric or "")
        pairs = [(self.snr_db, self.min_snr_db), (task, self.min_metric)]
        pairs += [(self.max_kl, self.kl), (self.max_drop, self.drop)]
        results = [value >= least for value, least in pairs if value is not None and least is not None]
        return all(results) if results else None
