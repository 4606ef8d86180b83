"""Finding the workload of each of a model's signatures: for the user's samples, and for those that have none."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial

from quantizer.core.errors import DataError, QuantizerError
from quantizer.core.model import EntryPoint, Model
from quantizer.core.progress import Progress, silent
from quantizer.core.timing import Phase
from quantizer.data.generators.source import phase_of
from quantizer.data.inputs import check_shapes, described
from quantizer.data.options import Data, SampleOptions
from quantizer.data.roles import USUAL_LENGTHS, find_roles, sized
from quantizer.data.samples import Samples, Workload
from quantizer.data.state import checked_state
from quantizer.formats.opening import entry_point, member_for
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.calls import Calls
from quantizer.workloads.decoder.driving import open_decoder
from quantizer.workloads.decoder.signatures import Undrivable, find_decoder, has_cache
from quantizer.workloads.decoder.workload import Decoding
from quantizer.workloads.encoder_decoder.linking import find_linked
from quantizer.workloads.encoder_decoder.workload import EncoderDecoder
from quantizer.workloads.finding_state import as_recorded, stream_for
from quantizer.workloads.stream import Stream


def load_samples(data: Data, model: Model, options: SampleOptions) -> Samples:
    """Read the user's samples, with the workload that the options or their kind give them.

    An encoder-decoder's are still its encoder's alone, until `split_samples` has the float model write their texts.
    """
    from quantizer.data.loading import read_samples

    def decoding(entry: EntryPoint) -> Decoding | None:
        is_chosen = options.signature is not None or entry != model.entry_points[0]
        if options.stateful or entry == encoder:
            return None
        decoder = open_decoder(model, options.export, entry if is_chosen else None)
        return Decoding(decoder) if decoder else None

    whole = _encoder_decoder(model, options)
    encoder = whole.linked.encoder if whole else None
    read = partial(read_samples, data, model, options, _asked_stream(model, options) or Calls(), decoding)
    try:
        return read(encoder)
    except DataError as error:
        if encoder in (None, model.entry_points[0]) or isinstance(data, Iterator):
            raise
        try:  # they may be arrays for the default signature, which is the decoder
            return read(None)
        except QuantizerError:
            raise error from None


def split_samples(
    data: Data | None,
    eval_data: Data | None,
    model: Model,
    options: SampleOptions,
    runtime: Runtime,
    for_budget: bool = False,
    progress: Progress = silent,
) -> tuple[Samples | None, Samples | None]:
    """Read the user's samples, and return those that calibrate and those that measure. An empty side is None."""
    check_shapes(model, options)
    loaded = [None if each is None else load_samples(each, model, options) for each in (data, eval_data)]
    if whole := encoder_decoder_for(model, options, *loaded):
        sides = whole.split(loaded[0], loaded[1], for_budget)
        first, count = next(iter(sides[0] or sides[1] or ())), sum(len(each) for each in sides if each)
        with runtime.for_job(model, whole.phases(first), count) as suited, suited.load(model) as executor:
            given, held_out = (each and whole.with_texts(each, executor, progress) for each in sides)
        return given, held_out
    given, own = (each and as_recorded(each, model, runtime) for each in loaded)
    workloads = sorted((each.workload for each in (given, own) if each), key=lambda each: each.logits is None)
    return workloads[0].split(given, own, for_budget) if workloads else (None, None)


def encoder_decoder_for(model: Model, options: SampleOptions, *loaded: Samples | None) -> EncoderDecoder | None:
    """Return the model as an encoder-decoder, if it is one and the samples are all for its encoder."""
    fed = {signature for each in loaded if each for signature in each.signatures}
    whole = _encoder_decoder(model, options) if fed else None
    return whole if whole and fed == {whole.linked.encoder.signature} else None


def other_workloads(
    model: Model, options: SampleOptions, covered: Collection[str | None] = (), may_run: bool = True
) -> Iterator[tuple[EntryPoint, Workload, Undrivable | None]]:
    """Yield a workload for each entry point that is not `covered`, with that entry point. A decoder has several.

    One that looks like a decoder and cannot be driven as one gets plain calls, and comes with the reason.
    """
    chosen, done, obstacle = entry_point(model, options.signature), set(covered), None
    if (whole := _encoder_decoder(model, options)) and not done.issuperset(whole.signatures):
        done.update(whole.signatures)
        yield whole.linked.decoder.decode, whole, None
    try:
        find = open_decoder if may_run else find_decoder
        decoder = (
            None if options.stateful or whole else find(model, options.export, chosen if options.signature else None)
        )
    except Undrivable as error:
        decoder, obstacle = None, error
    if decoder and decoder.decode.signature not in done:
        done.update((decoding := Decoding(decoder)).signatures)
        yield decoder.decode, decoding, None
    for entry in dict.fromkeys((chosen, *model.entry_points)):
        if entry.signature not in done:
            asked = _asked_stream(model, options) if entry == chosen else None
            yield entry, asked or stream_for(model, entry) or Calls(), obstacle if has_cache(entry) else None


def usual_phases(model: Model, options: SampleOptions, samples: Samples | None) -> list[Phase]:
    """Return the calls by which a model's time is estimated: the samples', or else those that would be generated."""
    if samples:
        return samples.phases()
    phases = []
    for entry, workload, _ in other_workloads(model, options, may_run=False):
        if isinstance(workload, Decoding):
            phases += workload.phases()
            continue
        if isinstance(workload, EncoderDecoder):
            phases.append(workload.step)
            entry = workload.linked.encoder
        roles = []
        if any(port.has_free_length for port in entry.inputs):
            with suppress(QuantizerError):  # such as for text, whose declared shape will do
                roles = find_roles(member_for(model, entry).layers, *described(model, entry, options))
        phases.append(phase_of([sized(role, USUAL_LENGTHS) for role in roles], entry.signature))
    return phases


def _encoder_decoder(model: Model, options: SampleOptions) -> EncoderDecoder | None:
    """Return the model as an encoder-decoder, unless it is none or the user drives one of its signatures by hand."""
    linked = None if options.signature or options.stateful else find_linked(model, options.export)
    return EncoderDecoder(linked, model, options) if linked else None


def _asked_stream(model: Model, options: SampleOptions) -> Stream | None:
    return Stream(checked_state(model.entry_points, options.state)) if options.stateful else None
