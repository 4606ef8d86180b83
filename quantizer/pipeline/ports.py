"""The ranges of integer inputs and outputs whose codes an application handles without reading their scales.

Firmware copies a state's codes from the output back to the input, and MediaPipe Tasks feeds pixels as codes.
"""

from collections.abc import Mapping

import numpy as np

from quantizer.data.state import state_pairs
from quantizer.formats.metadata import read_metadata
from quantizer.numerics.ranges import Distribution
from quantizer.pipeline.job import Job

#: A pair that only looks like state is left alone if one scale would cost either end more than 3 bits.
_MOST_UNLIKE = 8


def tied_states(job: Job, ranges: Mapping[str, Distribution]) -> tuple[dict[str, str], dict[str, Distribution]]:
    """Return the state that each port holds, by label, and for those labels the range of all the state's ports.

    A state is known by its input's name, so that signatures which hand it to each other agree too.
    """
    named, states = dict[str, str](), dict[str, str]()
    for calibrator in job.calibrators:
        named |= calibrator.samples.workload.state
    for entry in job.model.entry_points:
        inputs, outputs = ({port.name: port.label for port in end} for end in (entry.inputs, entry.outputs))
        guessed = {given: made for given, made in state_pairs(entry) if made not in named.values()}
        for given, made in (guessed | named).items():
            labels = inputs.get(given, ""), outputs.get(made, "")
            if all(label in ranges for label in labels):
                before, after = (ranges[label].peak for label in labels)
                if given in named or not before or max(before, after) <= _MOST_UNLIKE * min(before, after):
                    states |= dict.fromkeys(labels, given)
    merged = {name: Distribution.merge(ranges[x] for x in states if states[x] == name) for name in set(states.values())}
    return states, {label: merged[name] for label, name in states.items()}


def pixel_ranges(job: Job) -> dict[str, Distribution]:
    """Return, by label, the range that makes a picture's codes its pixels, where the metadata gives one."""
    found = {}
    for port, recorded in read_metadata(job.original).inputs.items() if job.target.input_type == "uint8" else ():
        if (normalization := recorded.normalization) and normalization.is_uniform:
            found[port.label] = Distribution.of(np.array(normalization.range)).whole_range()
    return found
