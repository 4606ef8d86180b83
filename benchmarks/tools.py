"""The tools: the command with which each quantizes a model."""

from pathlib import Path

from benchmarks.workshop import Command, Workshop

OURS, LITERT, ONNXRUNTIME, NNCF, LLAMA_CPP = "quantize-model", "litert-quantizer", "ONNX Runtime", "NNCF", "llama.cpp"
#: Each peer's environment, and its module in peers/.
_PEERS = {
    LITERT: ("litert-quantizer", "litert"),
    ONNXRUNTIME: ("onnx-peers", "onnxruntime_tools"),
    NNCF: ("onnx-peers", "nncf_tools"),
    LLAMA_CPP: ("onnx-peers", "llama_cpp"),
}


def command(shop: Workshop, tool: str, model: Path, out: Path, *options: object) -> Command:
    if tool == OURS:
        return [shop.programs(OURS) / OURS, model, "-o", out, *options]
    environment, module = _PEERS[tool]
    programs = ["env", f"LLAMA_CPP={shop.programs(LLAMA_CPP)}"] if tool == LLAMA_CPP else []
    return [*programs, *shop.module(environment, f"peers.{module}", model, out, *options)]
