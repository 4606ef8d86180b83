"""The models: where each comes from, which samples it takes, and what scores it."""

from dataclasses import dataclass

from benchmarks.corpus import MEDIAPIPE


@dataclass(frozen=True)
class Model:
    name: str  # of its file or folder
    #: The script in builders/ that makes it, and its arguments. Without one, it is in the corpus.
    builder: str = ""
    data: str = ""  # a set of scorers/arrays.py, or one of samples.py
    scorer: str = "file"


def _exported(name: str, repository: str, task: str, data: str) -> Model:
    return Model(name, f"hub_models {name} {repository} {task}", data, "folder")


_SPEECH, _TEXT_TO_TEXT = "automatic-speech-recognition-with-past", "text2text-generation-with-past"
_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MOBILE = ("mobilenetv3_small", "mobilenetv3_large", "efficientnet_b0")
LANDMARKERS = ("face_landmarker.task", "hand_landmarker.task", "pose_landmarker_full.task")

#: No threshold, margin or method was chosen by looking at these. If one ever is, it must leave this list.
UNSEEN = (
    _exported("whisper-base", "openai/whisper-base", _SPEECH, "speech"),
    _exported("flan-t5-small", "google/flan-t5-small", _TEXT_TO_TEXT, "reviews"),
    _exported("swin-tiny", "microsoft/swin-tiny-patch4-window7-224", "image-classification", "photos"),
    _exported("wav2vec2-base", "facebook/wav2vec2-base-960h", "automatic-speech-recognition", "speech"),
    _exported("e5-small", "intfloat/e5-small-v2", "feature-extraction", "reviews"),
    _exported("bert-ner", "dslim/bert-base-NER", "token-classification", "reviews"),
    _exported("ms-marco-minilm", "cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification", "reviews"),
    _exported("distilbert-squad", "distilbert/distilbert-base-cased-distilled-squad", "question-answering", "reviews"),
)
_ALL = (
    Model("anomaly.tflite", data="anomaly"),
    Model("resnet8.tflite", data="cifar10"),
    Model("vww.tflite", data="vww"),
    Model("mnist_lstm.tflite", data="mnist"),
    *(Model(f"{name}.tflite", data=name) for name in MEDIAPIPE),
    Model("resnet18.tflite", "large_models", "imagenet"),
    Model("minilm.tflite", "large_models", "sentences"),
    Model("minilm.onnx", "large_models", "sentences-onnx"),
    *(Model(f"{name}.tflite", f"mobile_models {name}", "imagenet") for name in MOBILE),
    *(Model(f"{name}.onnx", f"mobile_models {name}", "imagenet-onnx") for name in MOBILE),
    Model("whisper_encoder.tflite", "whisper_encoder", "mels"),
    *(Model(f"{name}.tflite", f"synthetic_models {name}") for name in ("wide", "huge", "deep10")),
    *(Model(name, "landmarkers", "photos", "landmarks") for name in LANDMARKERS),
    *(Model(f"smollm2.{suffix}", "language_model", "text", "decoder") for suffix in ("tflite", "litertlm")),
    _exported("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past", "text"),
    _exported("whisper-tiny", "openai/whisper-tiny", _SPEECH, "speech"),
    _exported("t5-small", "google-t5/t5-small", _TEXT_TO_TEXT, "reviews"),
    _exported("sst2", _SST2, "text-classification", "reviews"),
    _exported("sst2-fused", _SST2, "text-classification fused", "reviews"),
    _exported("dinov2-small", "facebook/dinov2-small", "feature-extraction", "photos"),
    *UNSEEN,
)
MODELS = {model.name: model for model in _ALL}
