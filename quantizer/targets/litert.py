"""LiteRT on a CPU, with XNNPACK and without. The other targets that load .tflite start from its rules."""

from collections.abc import Collection, Container
from dataclasses import replace
from typing import ClassVar

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer
from quantizer.core.target import Target, Version
from quantizer.core.timing import Rates
from quantizer.targets.rates import LITERT
from quantizer.targets.tflite import gpu_faults, numbering, sizes, versions, weights, xnnpack
from quantizer.targets.tflite.convolutions import Patches, find_patches
from quantizer.targets.tflite.faults import Fault, faults_of
from quantizer.targets.tflite.operators import facts_for
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator

_INT16_SUM = 1 << 16  # so many int16 codes fill a 32-bit sum
_BLOCK_UNIT = 32


class LiteRT(Target):
    format: ClassVar[str] = "tflite"
    rates: ClassVar[Rates] = LITERT
    fast_path: ClassVar[str] = "XNNPACK"
    sum_bits: ClassVar[int] = 48  # that the int16 kernels keep of a sum of products and its bias
    is_timed_here: ClassVar[bool] = True
    #: Whether the file may meet LiteRT's GPU accelerator, and so gets the forms that it needs and that the CPU allows.
    may_meet_gpu: ClassVar[bool] = True

    @property
    def has_xnnpack(self) -> bool:
        """Whether the runtime has XNNPACK, so that layers are kept to the encodings that it takes."""
        return self.fast_path == "XNNPACK"

    @property
    def release(self) -> Version | None:
        """The release whose kernels limit the choice of encodings."""
        return self.runtime_version

    @property
    def widens_codes(self) -> bool:
        """Whether it can QUANTIZE int8 to int16. If not, the values go by way of float."""
        return self.release is None or self.release >= versions.WIDENING_SINCE

    def check(self, wanted: Collection[Encoding]) -> None:
        blockwise = [encoding for encoding in wanted if encoding.granularity == "block"]
        if any(encoding.block_size % _BLOCK_UNIT for encoding in blockwise):
            raise OptionError(f"--block-size must be a multiple of {_BLOCK_UNIT} for a .tflite model")
        if not all(encoding.is_packed for encoding in blockwise):
            raise OptionError("--granularity block needs --bits 4 or 2 for a .tflite model")

    def doubts(self) -> list[str]:
        return [warning] if self.release and (warning := numbering.suspicion(self.release)) else []

    def objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        if encoding.is_full_integer:
            return _integer_objection(layer, encoding)
        if fault := self._fault(layer, encoding):
            older = encoding.wider if encoding.is_packed else replace(encoding, scheme="weight-only")
            return Choice(older, str(fault))
        return weights.objection(layer, encoding) or weights.too_new(layer, encoding, self.release)

    def choose(self, layer: Layer, wanted: Encoding) -> Choice:
        if wanted.is_full_integer and (reason := self.missing_kernel(layer, versions.width_of(wanted))):
            return self.in_float(layer, wanted, reason)
        choice = super().choose(layer, wanted)
        if choice.encoding.is_full_integer and self.release:
            choice = self._within_release(layer, wanted, choice)
        if self._packing_is_slow(layer, choice.encoding):
            reasons = choice.reason, "runs outside XNNPACK, so it is slower"
            return Choice(choice.encoding, "; ".join(filter(None, reasons)))
        return choice

    def is_slow(self, layer: Layer, encoding: Encoding) -> bool:
        if encoding.scheme == "int8" and layer.node.code in xnnpack.NO_INT8_FORM:
            return self.has_xnnpack and self.has_integer_ends  # otherwise it stays float
        return self._packing_is_slow(layer, encoding) or (encoding.scheme == "hybrid" and layer.is_depthwise)

    def faster(self, layer: Layer, wanted: Encoding) -> Choice:
        """Choose int8 in place of packed codes that would leave XNNPACK.

        They always do under weight-only, so whoever asks for that gets it.
        """
        if self.has_xnnpack and wanted.is_packed and wanted.scheme in ("hybrid", "int8") and layer.weights:
            may_change = wanted.is_full_integer or not layer.fixed
            if may_change and (layer.is_depthwise or self._packing_is_slow(layer, self.choose(layer, wanted).encoding)):
                wide = Encoding(wanted.scheme, 8, "tensor" if wanted.granularity == "tensor" else "channel")
                return Choice(wide, f"int{wanted.bits} would run outside XNNPACK, which is slower")
        return Choice(wanted)

    def patches(self, layer: Layer, encoding: Encoding) -> Patches | None:
        """Return how a convolution's input is cut up, if the layer is to be written as a FULLY_CONNECTED."""
        if not (self.has_xnnpack and encoding.is_packed and encoding.scheme in ("hybrid", "int8")):
            return None
        # A hybrid int4 layer needs the same release in either form, but a full-integer one needs a later when dense.
        if encoding.is_full_integer and self.release and self.release < versions.PER_CHANNEL_DENSE_SINCE[8, 4]:
            return None
        # In ai-edge-litert 1.2 to 2.1.0, XNNPACK fails on int4 dense weights that have a single scale.
        has_one_scale = encoding.granularity == "tensor" or any(weight.channels == 1 for weight in layer.weights)
        return None if has_one_scale else find_patches(layer.node, encoding.bits)

    def _packing_is_slow(self, layer: Layer, encoding: Encoding) -> bool:
        """Tell whether packed codes take the layer off XNNPACK."""
        if not (self.has_xnnpack and encoding.is_packed and layer.node.code in xnnpack.PRODUCTS):
            return False
        is_dense = layer.node.code == Op.FULLY_CONNECTED and encoding.scheme != "weight-only"
        return not is_dense and not self.patches(layer, encoding)

    def size(self, layer: Layer, encoding: Encoding) -> int:
        if patches := self.patches(layer, encoding):
            return sizes.size(layer, encoding) + patches.added_bytes
        return sizes.size(layer, encoding) + (sizes.gpu_guard(layer) if self.guards_gpu(encoding) else 0)

    def guards_gpu(self, encoding: Encoding) -> bool:
        """Tell whether a layer in this encoding gets its input in a shape that the GPU's kernels read right."""
        return self.may_meet_gpu and encoding.scheme in ("hybrid", "int8")

    def missing_kernel(self, layer: Layer, width: int) -> str:
        """Return why the layer cannot compute on integers of that width, or "" if it can."""
        facts = facts_for(layer.node.code).integer
        if facts is None or not facts.version(width):
            return f"no int{width} kernel"
        return "the int16 kernel's sum could overflow" if width == 16 and _terms(layer.node) > _INT16_SUM else ""

    def in_float(self, layer: Layer, wanted: Encoding, reason: str) -> Choice:
        """Choose for a layer that cannot be full-integer. It keeps integer weights if decoding them costs nothing."""
        if not layer.weights or layer.fixed or not self.folds_constants:
            return Choice(UNCHANGED, reason)
        return Choice(self.choose(layer, replace(wanted, scheme="weight-only")).encoding, reason)

    def off_fast_path(self, model: Model) -> list[Operator]:
        """Return the operators of a finished model that run on slower kernels than the rest: here, outside XNNPACK."""
        return xnnpack.left_behind(model)

    def review(self, model: Model, name: str, declared: Container[str]) -> tuple[list[str], list[str]]:
        """Return warnings and notes on the finished model. Raises ModelError if the target cannot run it."""
        on_gpu, in_releases = self.review_for_gpu(model, name), self._review_releases(model)
        return on_gpu[0] + in_releases[0], on_gpu[1] + in_releases[1] + _notes_for_firmware(model)

    def review_for_gpu(self, model: Model, name: str) -> tuple[list[str], list[str]]:
        found = self.may_meet_gpu and gpu_faults.listed(model, gpu_faults.quantized_fault)
        note = f"Run this file on a CPU, or use --target gpu: LiteRT's GPU accelerator is wrong or fails on {found}."
        return [], [note] if found else []

    def _review_releases(self, model: Model) -> tuple[list[str], list[str]]:
        needs, release = versions.needs(model), self.release
        if release and needs.release > release:
            needed, named = numbering.spelled(needs.release), numbering.name_of(release)
            return [f"the model already needs runtime {needed}, not {named}"], []
        warnings = [str(fault) for fault in needs.faults if release and fault.covers(release)]
        later = [fault for fault in needs.faults if not release or release < fault.first]
        return warnings, [f"Note that {fault}. To avoid that, name yours with --runtime-version." for fault in later]

    def arena_bytes(self, model: Model) -> int | None:
        """Return the working memory to set aside for the finished model, or None if the runtime finds its own."""
        return None

    def _within_release(self, layer: Layer, wanted: Encoding, choice: Choice) -> Choice:
        best = choice.encoding
        reason = self._why_not(layer, best)
        for encoding in (
            best,
            best.wider if best.is_packed else best,
            replace(best, bits=8),
            replace(best, bits=8, granularity="tensor"),
        ):
            if not self._why_not(layer, encoding):
                return choice if encoding == best else Choice(encoding, reason)
        return self.in_float(layer, wanted, reason)

    def _why_not(self, layer: Layer, encoding: Encoding) -> str:
        """Return why the release that was named cannot run the layer in that full-integer encoding, if so."""
        needed = versions.integer_release(layer.node, encoding, bool(layer.uses))
        if self.release and needed > self.release:
            return f"{encoding} needs runtime {numbering.spelled(needed)}"
        return str(self._fault(layer, encoding) or "")

    def _fault(self, layer: Layer, encoding: Encoding) -> Fault | None:
        if (release := self.release) is None:
            return None
        return next((each for each in faults_of(layer.node, encoding, bool(layer.uses)) if each.covers(release)), None)


def _integer_objection(layer: Layer, encoding: Encoding) -> Choice | None:
    facts = facts_for(layer.node.code).integer
    if not layer.uses or facts is None:
        return None if encoding == Encoding(encoding.scheme) else Choice(Encoding(encoding.scheme))
    if encoding.is_packed and not (encoding.bits in facts.packed and encoding.scheme == "int8"):
        return Choice(encoding.wider, f"no {encoding.scheme} kernel with int{encoding.bits} weights")
    if layer.node.code == Op.FULLY_CONNECTED and layer.uses[0].shape[-1] % encoding.codec.per_byte:
        return Choice(encoding.wider, f"int{encoding.bits} needs {weights.whole_bytes(encoding)}")
    if encoding.bits == 2 and encoding.granularity == "tensor":
        return Choice(encoding.wider, "XNNPACK takes int2 only with a scale for each channel")
    if encoding.granularity == "block":
        return Choice(replace(encoding, granularity="channel", block_size=0), "full-integer kernels take no blocks")
    if encoding.granularity == "channel" and not facts.per_channel:
        return Choice(replace(encoding, granularity="tensor"))
    return None


def _terms(operator: Operator) -> int:
    """Return how many values an operator adds up for one result, if it is a reduction or a pool."""
    source = operator.input(0)
    if operator.code in (Op.MEAN, Op.SUM) and source and operator.outputs:
        return source.size // max(operator.outputs[0].size, 1)
    return int(operator.option("filter_width") * operator.option("filter_height") * (operator.code != Op.MAX_POOL_2D))


def _notes_for_firmware(model: Model) -> list[str]:
    """Return a note for microcontrollers, whose DEQUANTIZE uses the first scale for every channel."""
    is_integer = any(t.type in (TensorType.INT8, TensorType.INT16) for o in model.operators() for t in o.outputs)
    decoded = (o.input(0) for o in model.operators() if o.code == Op.DEQUANTIZE)
    count = sum(bool(t and t.quantization and len(t.quantization.scale) > 1) for t in decoded)
    note = f"For a microcontroller use --target micro: TFLite Micro cannot run the {count} weight-only layer(s)."
    return [note] if is_integer and count else []
