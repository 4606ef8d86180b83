#!/usr/bin/env -S uv run --script
# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = [
#     "torch==2.13.0", "optimum==2.1.0", "optimum-onnx==0.1.0", "transformers==4.57.6", "huggingface-hub==0.36.2",
#     "onnx==1.24.0", "onnxruntime==1.32.0", "onnxscript==0.7.2", "sentencepiece", "pillow",
# ]
# ///
"""Export a Hugging Face model as optimum does: hub_models.py OUT_DIR NAME REPOSITORY TASK [fused]

With `fused`, the model is saved as ONNX Runtime's optimizer leaves it.
On Linux, `uv run --find-links DIR` with a CPU wheel of torch in DIR saves 3 GB of CUDA downloads.
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
from onnxruntime.transformers.optimizer import optimize_model
from optimum.exporters.onnx import main_export


def export(parent: str, name: str, repository: str, task: str, fused: str = "") -> None:
    main_export(repository, output=Path(parent, name), task=task, do_validation=False)
    if fused:
        model = str(Path(parent, name, "model.onnx"))
        optimize_model(model, model_type="bert", opt_level=0).save_model_to_file(model)


if __name__ == "__main__":
    export(*sys.argv[1:]) if len(sys.argv) in (5, 6) else sys.exit(__doc__)
