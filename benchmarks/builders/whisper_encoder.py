#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = [
#     "litert-torch==0.10.0", "torch==2.13.0", "torchao==0.18.0", "transformers==5.27.1", "huggingface_hub==2.8.0",
#     "tensorflow-cpu==2.22.0",  # litert-torch imports it without declaring it
# ]
# ///
"""Export the encoder of openai/whisper-tiny by litert-torch, as whisper_encoder.tflite: whisper_encoder.py OUT_DIR"""

import sys
from pathlib import Path

import litert_torch
import torch
from transformers import AutoModel


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained("openai/whisper-tiny", attn_implementation="eager").encoder

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.encoder(features).last_hidden_state


if __name__ == "__main__":
    exported = litert_torch.convert(Encoder().eval(), (torch.zeros(1, 80, 3000),))
    exported.export(str(Path(sys.argv[1], "whisper_encoder.tflite")))
