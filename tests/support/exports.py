"""A small seeded encoder-decoder, in the layouts that optimum and litert-torch export, and ONNX Runtime as its oracle.

folder = TinyWriter().export(tmp_path / "model")
quantizer.quantize(folder, data=clips(tmp_path / "clips"))
"""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
import soundfile
from onnx import helper

from support import onnx_graphs
from support.builder import Builder
from support.decoders import TinyDecoder, softmax
from support.onnx_graphs import info
from tflite_schema.enums import Op
from tflite_schema.graph import Signature
from tflite_schema.writer import to_bytes

START, END, PLAIN, BARRED, LANGUAGES = 0, 2, 3, 4, (5, 6)
BANDS, FRAMES, LONGEST = 16, 100, 12
SOUND = {
    "feature_extractor_type": "WhisperFeatureExtractor",
    "feature_size": BANDS,
    "chunk_length": 1,
    "sampling_rate": 16000,
}
CACHES = [f"0.{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]


@dataclass(frozen=True)
class TinyWriter:
    """It hears a second of sound or reads tokens, and writes up to twelve tokens. Its head is tied to its table."""

    hears: bool = True
    width: int = 64
    vocabulary: int = 128
    seed: int = 0

    @cached_property
    def weights(self):
        rng, width = np.random.default_rng(self.seed), self.width
        shapes = dict.fromkeys(
            ("mix", "q", "k", "v", "out", "cross_q", "cross_k", "cross_v", "cross_out"), (width, width)
        )
        shapes |= {"bands": (BANDS, width), "words": (self.vocabulary, width), "table": (self.vocabulary, width)}
        found = {name: rng.standard_normal(shape, "f4") * shape[0] ** -0.5 for name, shape in shapes.items()}
        found |= {name: found[name] * self.vocabulary**0.5 for name in ("words", "table")}
        found |= {"places": rng.standard_normal((LONGEST, width), "f4"), "cross_out": 3 * found["cross_out"]}
        # The signs keep the tied head from predicting the token that it was just given.
        return found | {"signs": rng.choice(np.float32([-0.3, 0.3]), width)}

    @property
    def prompt(self):
        return [(START,), LANGUAGES, (7,), (PLAIN,)] if self.hears else [(START,)]

    @property
    def generation(self):
        found = {"decoder_start_token_id": START, "eos_token_id": END, "suppress_tokens": [BARRED]}
        if self.hears:
            languages = dict(zip(("<|en|>", "<|de|>"), LANGUAGES, strict=True))
            found |= {"lang_to_id": languages, "task_to_id": {"transcribe": 7}, "no_timestamps_token_id": PLAIN}
        return found

    def logits(self, source, tokens):
        """For the token after each one, worked out with no cache."""
        w, count = self.weights, len(tokens)
        states = np.tanh((source.T @ w["bands"] if self.hears else w["words"][source]) @ w["mix"])
        x = w["table"][np.asarray(tokens)] + w["places"][:count]
        scores = np.where(np.tri(count), (x @ w["q"]) @ (x @ w["k"]).T / 8, -np.inf)
        x = x + softmax(scores) @ (x @ w["v"]) @ w["out"]
        x = x + softmax((x @ w["cross_q"]) @ (states @ w["cross_k"]).T) @ (states @ w["cross_v"]) @ w["cross_out"]
        return (x * w["signs"]) @ w["table"].T

    def settings(self, folder):
        config = {"model_type": "whisper" if self.hears else "t5", "max_target_positions": LONGEST}
        files = {"config.json": config, "generation_config.json": self.generation}
        for name, content in (files | ({"preprocessor_config.json": SOUND} if self.hears else {})).items():
            (folder / name).write_text(json.dumps(content))
        (folder / "tokenizer.json").write_text(TinyDecoder(vocabulary=self.vocabulary).tokenizer())

    def export(self, folder, files=("", "_with_past", "_merged"), inside="", **saving):
        """`files` names the decoders to write, and `inside` the sub-folder for the models."""
        (folder / inside).mkdir(parents=True)
        self.settings(folder)
        first, later = (_Onnx(self).decoder(has_past) for has_past in (False, True))
        models = {"encoder_model": _Onnx(self).encoder(), "decoder_model": first, "decoder_with_past_model": later}
        models["decoder_model_merged"] = _merged(first, later)
        wanted = {"": "decoder_model", "_with_past": "decoder_with_past_model", "_merged": "decoder_model_merged"}
        for name in ("encoder_model", *map(wanted.get, files)):
            model = helper.make_model(models[name], opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
            onnx.save(model, folder / inside / f"{name}.onnx", location=f"{name}.onnx_data", **saving)
        return folder

    def tflite(self):
        """Its inputs are only numbered, and its decoder has no cache."""
        w, width, decode = self.weights, self.width, Builder()
        encode = decode.subgraph()

        def dense(b, x, weights):
            shape = (*x.shape[:-1], weights.shape[1])
            return b.op(
                Op.FULLY_CONNECTED,
                [x, np.ascontiguousarray(weights.T), None],
                shape,
                "FullyConnected",
                keep_num_dims=True,
            )

        def both(code, x, y):
            return decode.op(code, [x, y], x.shape, code.name.title())

        def attended(x, source, names, adjust):
            q, k, v = (dense(decode, each, w[name]) for each, name in zip((x, source, source), names, strict=False))
            scores = adjust(decode.op(Op.BATCH_MATMUL, [q, k], (1, LONGEST, k.shape[1]), "BatchMatMul", adj_y=True))
            shares = decode.op(Op.SOFTMAX, [scores], scores.shape, "Softmax", beta=1.0)
            return both(
                Op.ADD, x, dense(decode, decode.op(Op.BATCH_MATMUL, [shares, v], x.shape, "BatchMatMul"), w[names[3]])
            )

        features = encode.input((1, BANDS, FRAMES), name="encode_args_0")
        frames = encode.op(Op.TRANSPOSE, [features, [0, 2, 1]], (1, FRAMES, BANDS))
        mixed = dense(encode, dense(encode, frames, w["bands"]), w["mix"])
        encode.graph.outputs = [encode.op(Op.TANH, [mixed], mixed.shape)]
        states, ids = (
            decode.input(mixed.shape, name="decode_args_0"),
            decode.input((1, LONGEST), np.int32, "decode_args_1"),
        )
        mask = decode.input((1, 1, LONGEST, LONGEST), name="decode_args_2")
        square = decode.op(Op.RESHAPE, [mask, [1, LONGEST, LONGEST]], (1, LONGEST, LONGEST))
        x = both(Op.ADD, decode.op(Op.GATHER, [w["table"], ids], (1, LONGEST, width), "Gather"), w["places"][None])
        x = attended(x, x, ("q", "k", "v", "out"), lambda scores: both(Op.ADD, both(Op.MUL, scores, 1 / 8), square))
        x = attended(x, states, ("cross_q", "cross_k", "cross_v", "cross_out"), lambda scores: scores)
        decode.graph.outputs = [dense(decode, both(Op.MUL, x, w["signs"]), w["table"].T)]
        for key, b in (("decode", decode), ("encode", encode)):
            inputs = [(each.name.removeprefix(f"{key}_"), each) for each in b.graph.inputs]
            decode.model.signatures.append(Signature(key, b.graph, inputs, [("output_0", b.graph.outputs[0])]))
        return to_bytes(decode.model.link())

    def greedy(self, predict):
        """`predict` gives the logits of the token after those that it is given."""
        tokens = [START]
        for choices in self.prompt[1:]:
            tokens.append(max(choices, key=predict(tokens).__getitem__))
        while len(tokens) < LONGEST and tokens[-1] != END:
            tokens.append(int(np.argmax(np.where(np.arange(self.vocabulary) == BARRED, -np.inf, predict(tokens)))))
        return tokens

    def words(self, tokens):
        return " ".join(f"w{token}" if token else "s" for token in tokens[len(self.prompt) :])


class _Onnx:
    def __init__(self, writer):
        self.writer, self.nodes, self.constants = writer, [], {}

    def op(self, kind, *inputs, name=None, **attributes):
        """Inputs are the names of tensors or of weights, or else values that become Constant nodes."""
        names = []
        for each in inputs:
            if not isinstance(each, str):
                values = np.asarray(each, "f4" if np.asarray(each).dtype.kind == "f" else "i8")
                self.nodes.append(onnx_graphs.constant(each := f"c{len(self.nodes)}", values))
            elif each in self.writer.weights:
                self.constants[each] = self.writer.weights[each]
            names.append(each)
        made = name or f"/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [made], made, **attributes))
        return made

    def dense(self, x, name, made=None):
        return self.op("MatMul", x, name, name=made or f"/{name}/MatMul")

    def encoder(self):
        if self.writer.hears:
            inputs = [info("input_features", ["batch", BANDS, FRAMES])]
            x = self.dense(self.op("Transpose", "input_features", perm=[0, 2, 1]), "bands")
        else:
            inputs = [info(name, ["batch", "length"], "i8") for name in ("input_ids", "attention_mask")]
            x = self.op("Gather", "words", "input_ids")
        self.op("Tanh", self.dense(x, "mix"), name="last_hidden_state")
        return onnx_graphs.graph(
            self.nodes, inputs, [info("last_hidden_state", ["batch", "length", self.writer.width])], **self.constants
        )

    def decoder(self, has_past):
        op, width, cache = self.op, self.writer.width, {}
        inputs = [info("input_ids", ["batch", "new"], "i8")]
        inputs += [] if self.writer.hears else [info("encoder_attention_mask", ["batch", "length"], "i8")]
        if has_past:
            inputs += [info(f"past_key_values.{name}", ["batch", 1, f"past_{name}", width]) for name in CACHES]
        else:
            inputs.append(info("encoder_hidden_states", ["batch", "length", width]))
        past = op("Gather", op("Shape", f"past_key_values.{CACHES[0]}"), 2) if has_past else 0
        total = op("Add", op("Gather", op("Shape", "input_ids"), 1), past)
        places = op("Range", past, total, 1)
        x = op("Unsqueeze", op("Add", op("Gather", "table", "input_ids"), op("Gather", "places", places)), [1])
        for name, weight in zip(CACHES, ("k", "v", "cross_k", "cross_v"), strict=True):
            if not has_past:
                source = op("Unsqueeze", "encoder_hidden_states", [1]) if "encoder" in name else x
                cache[name] = self.dense(source, weight, f"present.{name}")
            elif "decoder" in name:
                cache[name] = op(
                    "Concat", f"past_key_values.{name}", self.dense(x, weight), axis=2, name=f"present.{name}"
                )
            else:
                cache[name] = f"past_key_values.{name}"
        keys, values, cross_keys, cross_values = cache.values()
        seen = op("LessOrEqual", op("Range", 0, total, 1), op("Unsqueeze", places, [1]))
        scores = op("Mul", op("MatMul", self.dense(x, "q"), op("Transpose", keys, perm=[0, 1, 3, 2])), 1 / 8)
        x = op("Add", x, self.dense(op("MatMul", op("Softmax", op("Where", seen, scores, -1e9)), values), "out"))
        scores = op("MatMul", self.dense(x, "cross_q"), op("Transpose", cross_keys, perm=[0, 1, 3, 2]))
        if not self.writer.hears:
            scores = op("Where", op("Unsqueeze", op("Cast", "encoder_attention_mask", to=9), [1, 2]), scores, -1e9)
        x = op("Add", x, self.dense(op("MatMul", op("Softmax", scores), cross_values), "cross_out"))
        self.constants["head"] = np.ascontiguousarray(self.writer.weights["table"].T)
        op("MatMul", op("Squeeze", op("Mul", x, "signs"), [1]), "head", name="logits")
        outputs = [info("logits", ["batch", "new", self.writer.vocabulary])]
        outputs += [
            info(made, ["batch", 1, f"all_{name}", width]) for name, made in cache.items() if "past" not in made
        ]
        return onnx_graphs.graph(self.nodes, inputs, outputs, **self.constants)


def _merged(first, later):
    """The weights lie outside both branches, and the later one gives empty tensors for the encoder's cache."""
    empty = np.zeros((0, 1, 1, first.output[1].type.tensor_type.shape.dim[3].dim_value), "f4")
    absent = [each for each in first.output if "encoder" in each.name]
    nodes = [*later.node, *(onnx_graphs.constant(each.name, empty) for each in absent)]
    branches = {
        "else_branch": helper.make_graph(first.node, "first", [], first.output),
        "then_branch": helper.make_graph(nodes, "later", [], first.output),
    }
    choice = helper.make_node("If", ["use_cache_branch"], [each.name for each in first.output], "if", **branches)
    inputs = {each.name: each for each in (*first.input, *later.input, info("use_cache_branch", [1], bool))}
    return helper.make_graph([choice], "merged", list(inputs.values()), first.output, first.initializer)


class OnOnnxRuntime:
    """Runs a folder as optimum does: with the merged decoder, or else with the two others."""

    def __init__(self, folder, is_merged=True):
        names = ["decoder_model_merged"] * 2 if is_merged else ["decoder_model", "decoder_with_past_model"]
        paths = (next(folder.rglob(f"{name}.onnx")) for name in ("encoder_model", *names))
        self.encoder, *self.decoders = (onnx_graphs.session(str(path)) for path in paths)

    def logits(self, source, tokens):
        """For the token after each one."""
        ones = np.ones((1, len(source)), "i8")
        feeds = (
            {"input_features": source[None]}
            if source.ndim == 2
            else {"input_ids": source[None], "attention_mask": ones}
        )
        feeds = {"encoder_hidden_states": self.encoder.run(None, feeds)[0], "encoder_attention_mask": ones}
        feeds |= {
            f"past_key_values.{x}": np.zeros((1, 1, 0, feeds["encoder_hidden_states"].shape[2]), "f4") for x in CACHES
        }
        rows = []
        for step, token in enumerate(tokens):
            session = self.decoders[step > 0]
            feeds |= {"input_ids": np.int64([[token]]), "use_cache_branch": np.array([step > 0])}
            logits, *cache = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
            rows.append(logits[0, 0])
            feeds |= {f"past_key_values.{x}": y for x, y in zip(CACHES[: 2 if step else 4], cache, strict=False)}
        return np.array(rows)


def clips(folder, count=16, seed=0):
    """Write chirps of under a second, so that each is padded."""
    folder.mkdir()
    rng = np.random.default_rng(seed)
    for number in range(count):
        time = np.arange(rng.integers(6000, 14000))
        sound = sum(np.sin(time * rng.uniform(0.05, 1.5) * (1 + time * rng.uniform(-3e-5, 3e-5))) for _ in range(3))
        soundfile.write(folder / f"{number:02}.wav", 0.2 * sound * np.sin(time * rng.uniform(3e-4, 2e-3)), 16000)
    return folder


def features_of(path):
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor(**SOUND)(soundfile.read(path)[0], sampling_rate=16000)["input_features"][0]
