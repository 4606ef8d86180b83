"""Runs a bundle in Google's own runtime for it, in that runtime's environment, and prints JSON. See bundles.py.

python bundle_runtimes.py MODEL.litertlm | MODEL.task PHOTOS.zip
"""

import io
import json
import sys
import zipfile
from pathlib import Path

PROMPTS = ("What is the capital of France?", "Write one sentence about the sea.")


def answers(bundle: str) -> dict:
    import litert_lm

    texts = []
    with litert_lm.Engine(bundle, backend=litert_lm.Backend.CPU(), cache_dir=":nocache") as engine:
        for prompt in PROMPTS:
            with engine.create_conversation() as conversation:
                texts.append(conversation.send_message(prompt, max_output_tokens=24)["content"][0]["text"])
    return {"texts": texts}


def landmarks(bundle: str, photos: str) -> dict:
    """For each photo in which something is found, its points and, for a face, its blendshapes' scores."""
    import mediapipe
    import numpy as np
    from mediapipe.tasks.python import BaseOptions, vision
    from PIL import Image

    kind = next(kind for kind in ("face", "hand", "pose") if kind in Path(bundle).name)
    more = {"output_face_blendshapes": True} if kind == "face" else {}
    options = getattr(vision, f"{kind.title()}LandmarkerOptions")(BaseOptions(bundle), **more)
    found = {}
    with (
        getattr(vision, f"{kind.title()}Landmarker").create_from_options(options) as task,
        zipfile.ZipFile(photos) as z,
    ):
        for name in z.namelist():
            pixels = np.array(Image.open(io.BytesIO(z.read(name))).convert("RGB"))
            result = task.detect(mediapipe.Image(mediapipe.ImageFormat.SRGB, pixels))
            for points in getattr(result, f"{kind}_landmarks")[:1]:
                scores = [each.score for each in result.face_blendshapes[0]] if more else []
                found[name] = {"points": [(point.x, point.y) for point in points], "scores": scores}
    return found


if __name__ == "__main__":
    print(json.dumps((answers if len(sys.argv) == 2 else landmarks)(*sys.argv[1:])))
