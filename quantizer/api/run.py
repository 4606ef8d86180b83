"""What `quantize-model run` does: every sample's outputs, into one .npz."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from quantizer.api.interpreter import as_codes
from quantizer.core.errors import DataError
from quantizer.core.files import replacing, together
from quantizer.core.ledger import current, recording
from quantizer.core.model import Port
from quantizer.core.progress import Progress
from quantizer.core.runner import Engine
from quantizer.data.export import Export
from quantizer.data.inputs import check_shapes
from quantizer.data.options import SampleOptions
from quantizer.data.samples import WRITTEN
from quantizer.data.spool import Spool
from quantizer.evaluation.options import Judging
from quantizer.formats.opening import entry_point, open_model
from quantizer.numerics import Array
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.decoder.windows import longest
from quantizer.workloads.registry import encoder_decoder_for, load_samples

_TEXT = "text"  # what an encoder-decoder wrote
_TOKENS = "tokens"  # the array of windows that is written beside a decoder's logits


class Column:
    """One output of every sample. It waits in a spool, since an archive takes one array at a time."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.shape: tuple[int, ...] = ()
        self.dtype = np.dtype(bool)
        self._rows = Spool()

    def append(self, value: Array, sample: str) -> None:
        value = value.astype(np.bytes_) if value.dtype.hasobject else value  # an object array would need a pickle
        if self.shape and value.shape != self.shape[1:]:
            raise DataError(
                f"output {self.name!r} has shape {value.shape} for sample {sample} but {self.shape[1:]} before it, "
                "which one array cannot hold; run the samples apart, or use quantizer.Interpreter"
            )
        self.dtype = np.result_type(self.dtype, value.dtype) if self.shape else value.dtype
        self._rows.append({self.name: value})
        self.shape = (len(self._rows), *value.shape)

    def write(self, file: IO[bytes]) -> None:
        np.lib.format.write_array_header_1_0(
            file, {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        )
        for index in range(len(self._rows)):
            file.write(self._rows[index][self.name].astype(self.dtype, copy=False).tobytes())


@dataclass(frozen=True, slots=True)
class Written:
    samples: int
    columns: Sequence[Column]
    warnings: Sequence[str]
    notes: Sequence[str]


@recording()
def run_to_file(
    model: str,
    data: str,
    output: Path,
    *,
    output_name: Sequence[str],
    engine: Engine,
    raw: bool | None,
    progress: Progress,
    **sample_options: Any,
) -> Written:
    options = SampleOptions(**sample_options, export=Export.beside(model))
    opened = open_model(model)
    entry = entry_point(opened, options.signature)
    with Runtime(engine).load(opened) as executor, current().watching():
        check_shapes(opened, options)
        samples = load_samples(data, opened, options)
        if whole := encoder_decoder_for(opened, options, samples):
            samples = whole.with_texts(samples, executor, progress)
        samples.workload.verify(executor, opened.name)
        if whole:
            columns, ports = [Column(_TEXT)], dict[str, Port]()
        elif logits := samples.workload.logits:
            columns, ports = [Column(logits.name), Column(_TOKENS)], {}
            samples = longest(samples)  # one array holds them all
        else:
            columns = [Column(name) for _, name in Judging.checked(output_name).select([entry])]
            ports = {port.name: port for port in entry.outputs}
        for sample, results in samples.run(executor, progress):
            results |= {} if sample.tokens is None else {_TOKENS: sample.tokens}
            if whole:
                results[_TEXT] = np.array(samples.spelled(results[WRITTEN][len(whole.generation.prompt) :]).strip())
            raw = sample.is_codes if raw is None else raw
            for column in columns:
                value = results[column.name]
                column.append(as_codes(value, ports[column.name]) if raw and ports else value, sample.name)
    with together(current()), replacing(output) as file, zipfile.ZipFile(file, "w") as archive:
        for column in columns:
            with archive.open(f"{column.name}.npy", "w", force_zip64=True) as member:
                column.write(member)
    return Written(len(samples), columns, samples.warnings, samples.notes)
