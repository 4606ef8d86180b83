"""Finding the workload of each of a model's signatures: for the user's samples, and for those that have none."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from quantizer.core.errors import QuantizerError
from quantizer.core.model import EntryPoint, Model
from quantizer.core.timing import Phase
from quantizer.data.generators.source import phase_of
from quantizer.data.options import Data, SampleOptions
from quantizer.data.roles import USUAL_LENGTHS, find_roles, sized
from quantizer.data.samples import Samples, Workload
from quantizer.data.state import checked_state
from quantizer.formats.metadata import read_metadata
from quantizer.formats.opening import entry_point, member_for
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.calls import Calls
from quantizer.workloads.decoder.driving import open_decoder
from quantizer.workloads.decoder.signatures import Undrivable, find_decoder, has_cache
from quantizer.workloads.decoder.workload import Decoding
from quantizer.workloads.finding_state import as_recorded, stream_for
from quantizer.workloads.stream import Stream


def load_samples(data: Data, model: Model, options: SampleOptions) -> Samples:
    """Read the user's samples, with the workload that the options or their kind give them."""
    from quantizer.data.loading import read_samples

    def decoding(entry: EntryPoint) -> Decoding | None:
        is_chosen = options.signature is not None or entry != model.entry_points[0]
        decoder = None if options.stateful else open_decoder(model, entry if is_chosen else None)
        return Decoding(decoder) if decoder else None

    return read_samples(data, model, options, _asked_stream(model, options) or Calls(), decoding)


def split_samples(
    data: Data | None,
    eval_data: Data | None,
    model: Model,
    options: SampleOptions,
    runtime: Runtime,
    for_budget: bool = False,
) -> tuple[Samples | None, Samples | None]:
    """Read the user's samples, and return those that calibrate and those that measure. An empty side is None."""
    loaded = [None if each is None else load_samples(each, model, options) for each in (data, eval_data)]
    given, own = (each and as_recorded(each, model, runtime) for each in loaded)
    workloads = sorted((each.workload for each in (given, own) if each), key=lambda each: each.logits is None)
    return workloads[0].split(given, own, for_budget) if workloads else (None, None)


def other_workloads(
    model: Model, options: SampleOptions, covered: Collection[str | None] = (), may_run: bool = True
) -> Iterator[tuple[EntryPoint, Workload, Undrivable | None]]:
    """Yield a workload for each entry point that is not `covered`, with that entry point. A decoder has several.

    One that looks like a decoder and cannot be driven as one gets plain calls, and comes with the reason.
    """
    chosen, done, obstacle = entry_point(model, options.signature), set(covered), None
    try:
        find = open_decoder if may_run else find_decoder
        decoder = None if options.stateful else find(model, chosen if options.signature else None)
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
        roles = []
        if any(any(port.dynamic[1:] or port.dynamic) for port in entry.inputs):
            with suppress(QuantizerError):  # such as for text, whose declared shape will do
                member = member_for(model, entry)
                roles = find_roles(member.layers, entry, read_metadata(member))
        phases.append(phase_of([sized(role, USUAL_LENGTHS) for role in roles], entry.signature))
    return phases


def _asked_stream(model: Model, options: SampleOptions) -> Stream | None:
    return Stream(checked_state(model.entry_points, options.state)) if options.stateful else None
