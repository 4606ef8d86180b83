"""A small seeded language model: in NumPy, as litert-torch would export it, and as an ONNX decoder.

decoder = TinyDecoder()
quantizer.quantize(decoder.tflite(), data=decoder.write(2000))
"""

import json
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from flatbuffers import flexbuffers
from onnx import helper

from quantizer.data.options import SampleOptions
from quantizer.workloads.registry import load_samples
from support import onnx_graphs
from support.builder import Builder
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Signature, Tensor
from tflite_schema.writer import lay_out, to_bytes

EPSILON = 1e-5
START = 0  # the token "<s>"


@dataclass(frozen=True)
class TinyDecoder:
    """Rotary attention, a gated MLP and a tied table. As in trained models, a few channels are far larger than most."""

    width: int = 64
    depth: int = 2
    vocabulary: int = 256
    cache: int = 64
    prefills: tuple[int, ...] = (8, 32)
    heads: int = 2
    hidden: int = 128
    seed: int = 0
    ring: int = 0  # the slots of the first block's sliding window, in the .tflite; 0 for none

    @property
    def head(self):
        return self.width // self.heads

    @cached_property
    def weights(self):
        rng, width = np.random.default_rng(self.seed), self.width

        def matrix(rows, columns, gain=1.0):
            values = rng.standard_normal((rows, columns), np.float32)
            values *= np.float32(gain * columns**-0.5)
            return values

        def norm(gain=1.0):
            values = rng.uniform(0.7, 1.3, width) * np.where(np.arange(width) % 29 == 3, 4, 1)
            return (gain * values / np.sqrt(np.mean(values**2))).astype(np.float32)

        # The signs keep the tied head from predicting the token that it was just given.
        found = {"table": matrix(self.vocabulary, width, width**0.5), "norm": norm(4 * width**-0.5)}
        found["norm"] *= rng.choice(np.float32([-1, 1]), width)
        for n in range(self.depth):
            found |= {f"{n}.norm1": norm(), f"{n}.qkv": matrix(3 * width, width), f"{n}.out": matrix(width, width, 0.7)}
            found |= {f"{n}.norm2": norm(), f"{n}.gate": matrix(self.hidden, width)}
            found |= {f"{n}.up": matrix(self.hidden, width), f"{n}.down": matrix(width, self.hidden, 0.7)}
        return found

    @property
    def frequencies(self):
        return (10000.0 ** (-np.arange(self.head // 2) / (self.head // 2))).astype(np.float32)

    def logits(self, tokens):
        """For the token after each one, worked out with no cache."""
        w, count = self.weights, len(tokens)
        angles = np.arange(count)[:, None] * self.frequencies

        def normed(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * w[name]

        def rotated(x):
            a, b = np.split(x, 2, -1)
            return np.concatenate(
                [a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)], -1
            )

        x = w["table"][np.asarray(tokens)]
        for n in range(self.depth):
            qkv = normed(x, f"{n}.norm1") @ w[f"{n}.qkv"].T
            q, k, v = qkv.reshape(count, 3, self.heads, -1).transpose(1, 2, 0, 3)
            seen = np.tri(count) - (np.tri(count, k=-self.ring) if self.ring and not n else 0)
            scores = np.where(seen, rotated(q) @ rotated(k).swapaxes(1, 2) * self.head**-0.5, -np.inf)
            x = x + (softmax(scores) @ v).swapaxes(0, 1).reshape(count, -1) @ w[f"{n}.out"].T
            y = normed(x, f"{n}.norm2")
            gate = y @ w[f"{n}.gate"].T
            x = x + (gate / (1 + np.exp(-gate)) * (y @ w[f"{n}.up"].T)) @ w[f"{n}.down"].T
        return normed(x, "norm") @ w["table"].T

    def write(self, count, seed=0):
        """Token ids that the model finds likely: it picks each from the last few."""
        rng, tokens = np.random.default_rng(seed), [1 + seed % (self.vocabulary - 1)]
        while len(tokens) < count:
            chances = softmax(self.logits(tokens[-4:])[-1, 1:])
            tokens.append(1 + int(rng.choice(len(chances), p=chances)))
        return np.array(tokens, np.int32)

    def text(self, count, seed=0):
        """The same as words, sixteen to a line."""
        return "".join(f"w{n}" + (" " if (at + 1) % 16 else "\n") for at, n in enumerate(self.write(count, seed)))

    def tokenizer(self, starts=False):
        """Hugging Face's JSON, in which the word "w7" is token 7. If it `starts`, every text begins with "<s>"."""
        words = {"<s>": START} | {f"w{n}": n for n in range(1, self.vocabulary)}
        single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
        template = {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
        }
        parts = {"pre_tokenizer": {"type": "WhitespaceSplit"}, "post_processor": template if starts else None}
        model = {"type": "WordLevel", "vocab": words, "unk_token": "w1"}
        return json.dumps({"version": "1.0", "added_tokens": [], **parts, "model": model})

    def graph(self, mask=True, embedder=False):
        """Without `mask` it makes its own, and with "attn_mask" that has the positions on its second axis.

        With `embedder` it takes embeddings, which another signature looks up."""
        buffers = {name: values.reshape(-1).view(np.uint8) for name, values in self.weights.items()}
        keys = {f"prefill_{length}": length for length in self.prefills} | {"decode": 1}
        first = Builder()
        builders = [first, *(first.subgraph() for _ in range(len(keys) - 1))]
        for b, (key, length) in zip(builders, keys.items(), strict=True):
            _Signature(self, b, buffers, key, length).build(mask, embedder)
        if embedder:
            _Signature(self, first.subgraph(), buffers, "embedder", 1).build_embedder()
        return first.model.link()

    def tflite(self, **options):
        return to_bytes(self.graph(**options))

    def save_tflite(self, path, **options):
        """Without a second copy of the weights in memory."""
        with path.open("wb") as file:
            lay_out(self.graph(**options)).write(file)
        return path

    def onnx(self, cache=True, positions=True, branch=False, causal=True):
        """`positions` and `branch` add the inputs position_ids and use_cache_branch."""
        return _Onnx(self).build(cache, positions, branch, causal)


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True).astype(np.float64))
    return powers / powers.sum(-1, keepdims=True)


class _Signature:
    def __init__(self, decoder, b, buffers, key, length):
        self.decoder, self.b, self.buffers, self.key, self.length = decoder, b, buffers, key, length
        self.tensors = {}

    def weight(self, name):
        if name not in self.tensors:
            shape = self.decoder.weights[name].shape
            self.tensors[name] = self.b.graph.add(Tensor(f"{self.key}/{name}.weight", shape, data=self.buffers[name]))
        return self.tensors[name]

    def reshape(self, x, *shape):
        return self.b.op(Op.RESHAPE, [x, list(shape)], shape, dtype=TensorType(x.type))

    def both(self, code, x, y):
        shape = np.broadcast_shapes(x.shape, getattr(y, "shape", ()))
        return self.b.op(code, [x, y], shape, code.name.title())

    def slice(self, x, axis, start, size):
        shape = tuple(size if at == axis else n for at, n in enumerate(x.shape))
        return self.b.op(Op.SLICE, [x, [start * (at == axis) for at in range(len(shape))], list(shape)], shape)

    def transpose(self, x, *order):
        return self.b.op(Op.TRANSPOSE, [x, list(order)], tuple(x.shape[axis] for axis in order))

    def product(self, x, y):
        return self.b.op(Op.BATCH_MATMUL, [x, y], (*x.shape[:3], y.shape[2]), "BatchMatMul", adj_y=True)

    def dense(self, x, name, label=None):
        weights, label = self.weight(name), f"{self.key}/{label or name}"
        shape = (*x.shape[:-1], weights.shape[0])
        return self.b.op(
            Op.FULLY_CONNECTED, [x, weights, None], shape, "FullyConnected", name=label, keep_num_dims=True
        )

    def lookup(self, tokens):
        shape, flat = (self.length, self.decoder.width), self.reshape(tokens, self.length)
        rows = self.b.op(Op.EMBEDDING_LOOKUP, [flat, self.weight("table")], shape, name=f"{self.key}/lookup")
        return self.reshape(rows, 1, *shape)

    def norm(self, x, name):
        inner = _Signature(self.decoder, self.b.subgraph(), {}, self.key, self.length)
        b, both = inner.b, inner.both
        values, gains = b.input(x.shape), b.input(x.shape[-1:])
        mean = b.op(Op.MEAN, [both(Op.MUL, values, values), [2]], x.shape[:2], "Reducer")
        root = b.op(Op.RSQRT, [inner.reshape(both(Op.ADD, mean, EPSILON), *mean.shape, 1)], (*mean.shape, 1))
        b.graph.outputs = [both(Op.MUL, both(Op.MUL, values, root), gains)]
        attributes = np.frombuffer(bytes(flexbuffers.Dumps({"epsilon": EPSILON})), np.uint8)
        result = self.b.op(
            Op.STABLEHLO_COMPOSITE, [x, self.weight(name)], x.shape, "StableHLOComposite", name=f"{self.key}/{name}",
            composite_attributes=attributes, decomposition_subgraph_index=b.index,
        )  # fmt: skip
        self.b.graph.operators[-1].options["name"] = "odml.rms_norm"
        return result

    def rotated(self, x, cos, sin):
        half, both = x.shape[3] // 2, self.both
        a, b = self.slice(x, 3, 0, half), self.slice(x, 3, half, half)
        first = both(Op.SUB, both(Op.MUL, a, cos), both(Op.MUL, b, sin))
        second = both(Op.ADD, both(Op.MUL, b, cos), both(Op.MUL, a, sin))
        return self.b.op(Op.CONCATENATION, [first, second], x.shape, "Concatenation", axis=3)

    def joined(self, x, y, axis):
        shape = tuple(n + y.shape[at] * (at == axis) for at, n in enumerate(x.shape))
        return self.b.op(Op.CONCATENATION, [x, y], shape, "Concatenation", axis=axis)

    def updated(self, cache, update, position, axis):
        parts = [position if at == axis else [0] for at in range(4)]
        corner = self.b.op(Op.CONCATENATION, parts, (4,), "Concatenation", dtype=np.int32)
        return self.b.op(Op.DYNAMIC_UPDATE_SLICE, [cache, update, corner], cache.shape, name=f"{cache.name}_output")

    def input(self, name, shape, dtype=np.float32):
        return self.b.input(shape, dtype, f"{self.key}_{name}")

    def finish(self, outputs):
        """In a signature, a cache has one name at both ends."""
        self.b.graph.outputs = list(outputs.values())
        ends = [(t.name.removeprefix(f"{self.key}_"), t) for t in self.b.graph.inputs], list(outputs.items())
        self.b.model.signatures.append(Signature(self.key, self.b.graph, *ends))

    def build_embedder(self):
        self.finish({"embeddings": self.lookup(self.input("token_ids", (1, 1), np.int32))})

    def build(self, takes_mask, takes_embeddings):
        d, b, both, length, outputs = self.decoder, self.b, self.both, self.length, {}
        if takes_embeddings:
            x = self.input("embeddings", (1, length, d.width))
        else:
            x = self.lookup(self.input("tokens", (1, length), np.int32))
        positions = self.input("input_pos", (length,), np.int32)
        first = b.op(Op.SLICE, [positions, [0], [1]], (1,), dtype=np.int32)
        column = b.op(Op.CAST, [self.reshape(positions, 1, length, 1)], (1, length, 1))
        angles = both(Op.MUL, column, d.frequencies)
        cos, sin = (b.op(code, [angles], angles.shape) for code in (Op.COS, Op.SIN))
        if takes_mask == "attn_mask":
            mask = self.reshape(self.input("attn_mask", (1, length, 1, d.cache)), 1, 1, length, d.cache)
        elif takes_mask:
            mask = self.input("mask", (1, 1, length, d.cache))
        else:
            ahead = both(Op.SUB, column, np.arange(d.cache, dtype=np.float32))
            mask = both(Op.MUL, b.op(Op.MINIMUM, [ahead, 0.0], ahead.shape), 1e4)
        for n in range(d.depth):
            qkv = self.reshape(self.dense(self.norm(x, f"{n}.norm1"), f"{n}.qkv"), 1, length, 3 * d.heads, d.head)
            k, v = (self.slice(qkv, 2, at * d.heads, d.heads) for at in (1, 2))
            is_ring, own_mask = d.ring and not n, mask
            slots = d.ring if is_ring else d.cache
            old = [self.input(f"kv_cache_k_{n}", (1, d.heads, slots, d.head))]
            old.append(self.input(f"kv_cache_v_{n}", (1, d.heads, d.head, slots)))
            new = self.rotated(self.transpose(k, 0, 2, 1, 3), cos, sin), self.transpose(v, 0, 2, 3, 1)
            slot = b.op(Op.FLOOR_MOD, [first, [slots]], (1,), dtype=np.int32) if is_ring else first
            keys, values = (self.updated(x, y, slot, axis) for x, y, axis in zip(old, new, (2, 3), strict=True))
            outputs |= {f"kv_cache_k_{n}": keys, f"kv_cache_v_{n}": values}
            if is_ring:
                if length > 1:
                    keys, values = (self.joined(x, y, axis) for x, y, axis in zip(old, new, (2, 3), strict=True))
                own_mask = self.input("local_mask", (1, 1, length, keys.shape[2]))
            if self.key != "decode" and n == d.depth - 1:
                return self.finish(outputs)
            q = self.rotated(self.transpose(self.slice(qkv, 2, 0, d.heads), 0, 2, 1, 3), cos, sin)
            scores = both(Op.ADD, self.product(both(Op.MUL, q, d.head**-0.5), keys), own_mask)
            mixed = self.product(b.op(Op.SOFTMAX, [scores], scores.shape, "Softmax", beta=1.0), values)
            x = both(Op.ADD, x, self.dense(self.reshape(self.transpose(mixed, 0, 2, 1, 3), *x.shape), f"{n}.out"))
            y = self.norm(x, f"{n}.norm2")
            gate = self.dense(y, f"{n}.gate")
            gate = both(Op.MUL, gate, b.op(Op.LOGISTIC, [gate], gate.shape))
            x = both(Op.ADD, x, self.dense(both(Op.MUL, gate, self.dense(y, f"{n}.up")), f"{n}.down"))
        return self.finish({"logits": self.dense(self.norm(x, "norm"), "table", "head"), **outputs})


class _Onnx:
    def __init__(self, decoder):
        self.decoder, self.nodes, self.constants = decoder, [], {"table": decoder.weights["table"]}

    def op(self, kind, *inputs, name=None, outputs=1, **attributes):
        """Inputs that are not names become constants: float32, or int64."""
        names = []
        for each in inputs:
            names.append(each if isinstance(each, str) else f"c{len(self.constants)}")
            if not isinstance(each, str):
                self.constants[names[-1]] = np.asarray(each, "f4" if np.asarray(each).dtype.kind == "f" else "i8")
        made = [name or f"t{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, made, made[0], **attributes))
        return made if outputs > 1 else made[0]

    def dense(self, x, name):
        self.constants[f"{name}.weight"] = self.decoder.weights[name].T
        return self.op("MatMul", x, f"{name}.weight", name=name)

    def norm(self, x, name):
        op = self.op
        root = op("Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), axes=[-1]), EPSILON))
        return op("Mul", op("Div", x, root), self.decoder.weights[name])

    def rotated(self, x, cos, sin):
        op = self.op
        a, b = op("Split", x, axis=3, outputs=2)
        halves = op("Sub", op("Mul", a, cos), op("Mul", b, sin)), op("Add", op("Mul", b, cos), op("Mul", a, sin))
        return op("Concat", *halves, axis=3)

    def build(self, has_cache, takes_positions, takes_branch, is_causal):
        d, op, info = self.decoder, self.op, onnx_graphs.info
        inputs = [info("input_ids", ["batch", "new"], "i8"), info("attention_mask", ["batch", "all"], "i8")]
        inputs += [info("position_ids", ["batch", "new"], "i8")] * takes_positions
        inputs += [info("use_cache_branch", [1], bool)] * takes_branch
        outputs = [info("logits", ["batch", "new", d.vocabulary])]
        new, total = (op("Gather", op("Shape", name), 1) for name in ("input_ids", "attention_mask"))
        past = op("Sub", total, new)
        if takes_branch:  # a merged export ignores its cache unless it is told to use it
            past = op("Mul", past, op("Squeeze", op("Cast", "use_cache_branch", to=7)))
        slots = op("Unsqueeze", op("Range", past, op("Add", past, new), 1), [0])
        column = op("Unsqueeze", op("Cast", "position_ids" if takes_positions else slots, to=1), [1, 3])
        angles = op("Mul", column, d.frequencies)
        cos, sin = op("Cos", angles), op("Sin", angles)
        seen = op("Unsqueeze", op("Cast", "attention_mask", to=9), [1, 2])
        if is_causal:
            seen = op("And", seen, op("LessOrEqual", op("Range", 0, total, 1), op("Unsqueeze", slots, [1, 3])))
        mask = op("Where", seen, 0.0, float(np.finfo("f4").min))
        x = op("Gather", "table", "input_ids", name="lookup")
        for n in range(d.depth):
            qkv = op("Reshape", self.dense(self.norm(x, f"{n}.norm1"), f"{n}.qkv"), [0, 0, -1, d.head])
            q, k, v = op("Split", op("Transpose", qkv, perm=[0, 2, 1, 3]), axis=1, outputs=3)
            cached = {"key": self.rotated(k, cos, sin), "value": v}
            for part in cached if has_cache else ():
                inputs.append(info(f"past_key_values.{n}.{part}", ["batch", d.heads, "past", d.head]))
                outputs.append(info(f"present.{n}.{part}", ["batch", d.heads, "all", d.head]))
                cached[part] = op("Concat", inputs[-1].name, cached[part], axis=2, name=outputs[-1].name)
            keys = op("Transpose", cached["key"], perm=[0, 1, 3, 2])
            scores = op("Add", op("Mul", op("MatMul", self.rotated(q, cos, sin), keys), d.head**-0.5), mask)
            mixed = op("Transpose", op("MatMul", op("Softmax", scores), cached["value"]), perm=[0, 2, 1, 3])
            x = op("Add", x, self.dense(op("Reshape", mixed, [0, 0, -1]), f"{n}.out"))
            y = self.norm(x, f"{n}.norm2")
            gate = self.dense(y, f"{n}.gate")
            gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), self.dense(y, f"{n}.up"))
            x = op("Add", x, self.dense(gated, f"{n}.down"))
        op("MatMul", self.norm(x, "norm"), op("Transpose", "table"), name="logits")
        body = onnx_graphs.graph(self.nodes, inputs, outputs, **self.constants)
        return helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)


def text_samples(model, data, **options):
    """Windows to calibrate on and windows to measure on, for an open model."""
    samples = load_samples(data, model, SampleOptions(**options))
    return samples.workload.split(samples, None, False)
