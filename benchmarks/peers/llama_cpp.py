"""Run llama.cpp on a Llama-like model's folder, with an importance matrix. The settings are those of llama-quantize.

Its weights are then decoded into the ONNX graph, so that it is scored on the same windows as the other tools. The size
is that of its own file, and the time that of its own two programs.
"""

import json
import os
import resource
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.peers.job import PeerJob
from benchmarks.scorers.figures import Array, report

JOB = PeerJob.given()
CONFIG = json.loads((JOB.source / "config.json").read_text())
_HEADS = {"attn_q": CONFIG["num_attention_heads"], "attn_k": CONFIG["num_key_value_heads"]}
_TABLE = "token_embd.weight"


def named_weights(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto, bool]]:
    """Yield each weight's name in GGUF, its initializer, and whether that is transposed. The head is the table."""
    names, stored = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, CONFIG["num_hidden_layers"]), {}
    for tensor in model.graph.initializer:
        stored[tensor.name] = tensor
        if name := names.get_name(tensor.name, (".weight",)):
            yield name, tensor, False
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in stored:
            module = node.name.removesuffix("/MatMul").strip("/").replace("/", ".")
            yield _TABLE if module == "lm_head" else f"{names.get_name(module)}.weight", stored[node.input[1]], True


def row_order(name: str, rows: int) -> Array:
    """llama.cpp rotates neighbouring pairs of a head's channels, where the export rotates its two halves."""
    heads = _HEADS.get(name.split(".")[-2])
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel() if heads else np.arange(rows)


def write_gguf(model: onnx.ModelProto, path: Path) -> None:
    writer, tokenizer = gguf.GGUFWriter(path, "llama"), json.loads((JOB.source / "tokenizer.json").read_bytes())
    writer.add_block_count(CONFIG["num_hidden_layers"])
    writer.add_context_length(CONFIG["max_position_embeddings"])
    writer.add_embedding_length(CONFIG["hidden_size"])
    writer.add_feed_forward_length(CONFIG["intermediate_size"])
    writer.add_head_count(_HEADS["attn_q"])
    writer.add_head_count_kv(_HEADS["attn_k"])
    writer.add_rope_freq_base(CONFIG["rope_theta"])
    writer.add_layer_norm_rms_eps(CONFIG["rms_norm_eps"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    vocabulary: dict[str, int] = tokenizer["model"]["vocab"]
    writer.add_token_list(sorted(vocabulary, key=vocabulary.__getitem__))
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_add_bos_token(False)
    for name, tensor, is_transposed in named_weights(model):
        if not (name == _TABLE and is_transposed):
            values = numpy_helper.to_array(tensor).T if is_transposed else numpy_helper.to_array(tensor)
            writer.add_tensor(name, np.ascontiguousarray(values[row_order(name, len(values))]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def read_gguf(model: onnx.ModelProto, path: Path) -> None:
    coded = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, tensor, is_transposed in named_weights(model):
        values = gguf.dequantize(coded[name].data, coded[name].tensor_type)
        values = values[np.argsort(row_order(name, len(values)))]
        tensor.CopyFrom(numpy_helper.from_array(values.T if is_transposed else values, tensor.name))


def call(program: str, *arguments: Any) -> None:
    subprocess.run(
        [Path(os.environ["LLAMA_CPP"], program), *map(str, arguments)], check=True, stdout=subprocess.DEVNULL
    )


def quantize(source: Path, out: Path) -> None:
    model = onnx.load(source)
    kind, *options = (x for pair in JOB.settings.items() for x in pair if x and x != "--data")
    with TemporaryDirectory(dir=out.parent) as scratch:
        exact, matrix, small = (Path(scratch, f"{name}.gguf") for name in ("exact", "matrix", "small"))
        write_gguf(model, exact)
        call("llama-imatrix", "-m", exact, "-f", JOB.data, "-o", matrix, "--threads", 1, "--no-ppl")
        call("llama-quantize", "--imatrix", matrix, *options, exact, small, kind, 1)
        read_gguf(model, small)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        report({"bytes": small.stat().st_size, "cpu_seconds": usage.ru_utime + usage.ru_stime, "time_ratio": None})
    onnx.save(model, out)


if __name__ == "__main__":
    JOB.each_file(quantize)
