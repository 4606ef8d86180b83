import json
import tomllib
from pathlib import Path

import pytest

import quantizer
from quantizer.recipe.rules import byte_count
from support.bundles import litertlm
from support.networks import perceptron

MODEL = perceptron()
TOML = Path(__file__).with_name("version_1.toml").read_text()
JSON = json.dumps(tomllib.loads(TOML), indent=1)
EXPECTED = ["int8 weight-only", "int4 hybrid, blocks of 32", "unchanged"]


def encodings(model=MODEL, **options):
    return [str(step.encoding) for step in quantizer.quantize(model, **options).plan]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="recipe"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("scheme", "Scheme").replace("weight-only", "WEIGHT_ONLY").replace("op:F", "OP:f"),
        lambda text: text.replace("block_size", "block-size").replace(" 32", ' "32"'),
    ],
    ids=["clean", "bom and crlf", "letter case", "dashes and quotes"],
)
def test_a_version_1_recipe_opens_however_it_was_saved(saved, text, retype):
    assert encodings(recipe=saved(retype(text))) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("shceme = 'hybrid'", "unknown key 'shceme'; did you mean 'scheme'"),
        ("[[rule]]\nmatch = 'first'", "did you mean 'rules'"),
        ("scheme = 'hybird'", "did you mean 'hybrid'"),
        ("bits = 6", "must be 8, 4 or 2"),
        ("bits = true", "must be a whole number"),
        ("bits = 4\nBITS = 8", "twice"),
        ('{"bits": 4, "bits": 8}', "twice"),
        ("runtime_version = 2.20", "in quotes"),
        ("version = 2\nnovelty = 1", "format version 2; upgrade"),
        ("[[rules]]\nbits = 4", "rule 1 needs `match` or `regex`"),
        ("[[rules]]\nmatch = 'first'", "rule 1 sets nothing"),
        ("[[rules]]\nregex = '('\nbits = 4", "not a regular expression"),
        ("[[rules]]\nmatch = 'frist'\nbits = 4", "rule 1: 'frist' matches no layer; did you mean 'first'"),
        ("[[custom_operators]]\nname = 'Mix'\nweight_inputs = 1", "declares 'Mix', but the model has"),
        ("bits = ", "not valid TOML"),
        ('{"bits": 4,}', "not valid JSON"),
        ("[" * 100_000, "not valid"),
        ("", "is empty"),
        ("bits = 4".encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_wrong_recipe_names_the_cause(saved, content, message):
    with pytest.raises(quantizer.OptionError) as caught:
        quantizer.quantize(MODEL, recipe=saved(content))
    assert message in str(caught.value)


def test_options_come_over_the_recipes_defaults_and_under_its_rules():
    recipe = {"bits": 8, "rules": [{"match": "first", "scheme": "float16"}, {"match": "third", "bits": 8}]}
    assert encodings(recipe=recipe, bits=4) == ["float16", "int4 hybrid", "int8 hybrid"]
    assert encodings(recipe=recipe, skip="first")[0] == "unchanged"


def test_a_name_is_tried_literally_before_as_a_glob():
    model = perceptron(("a[1]", "a1", "b1"))
    assert encodings(model, skip="a[1]") == ["unchanged", "int8 hybrid", "int8 hybrid"]
    assert encodings(model, skip="[ab]1") == ["int8 hybrid", "unchanged", "unchanged"]


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [("secnod", "'second'"), ("op:CONV_2D", "op:FULLY_CONNECTED"), ("fully_connected", "'op:FULLY_CONNECTED'")],
)
def test_a_pattern_that_matches_nothing_suggests_near_names(pattern, hint):
    with pytest.raises(quantizer.OptionError, match=f"matches no layer.*{hint}"):
        quantizer.quantize(MODEL, skip=[pattern])


@pytest.mark.parametrize(("text", "count"), [("230kB", 230_000), ("4 MB", 4_000_000), ("1.5KiB", 1536), ("77", 77)])
def test_sizes_have_decimal_and_binary_units(text, count):
    assert byte_count(text, "--max-size") == count


def their_rule(regex=".*", operation="*", algorithm="min_max_uniform_quantize", precision="INTEGER", **weights):
    weights = {"num_bits": 8, "symmetric": True, "granularity": "CHANNELWISE", "dtype": "INT", **weights}
    config = {"weight_tensor_config": weights, "compute_precision": precision, "skip_checks": False}
    return {"regex": regex, "operation": operation, "algorithm_key": algorithm, "op_config": config}


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("dynamic_wi8_afp32", "int8 hybrid"),
        ("weight_only_wi4_afp32", "int4 weight-only"),
        ("dynamic_wi2c_afp32", "int2 hybrid"),
        ("dynamic_wi2b64_afp32", "int4 hybrid, blocks of 64"),
        ("dynamic_wi4b32_afp32", "int4 hybrid, blocks of 32"),
    ],
)
def test_litert_quantizers_names_are_recipes(name, encoding):
    assert encodings(recipe=name) == [encoding] * 3


def test_litert_quantizers_json_keeps_its_meaning(saved):
    rules = [
        their_rule("second|third", "FULLY_CONNECTED", precision="FLOAT", num_bits=4),
        their_rule(operation="CONV_2D_TRANSPOSE"),
        their_rule("third;$", algorithm="no_quantize"),
    ]
    assert encodings(recipe=saved(json.dumps(rules))) == ["unchanged", "int4 weight-only", "unchanged"]
    assert encodings(recipe=[their_rule(), rules[2]]) == ["int8 hybrid", "int8 hybrid", "unchanged"]


@pytest.mark.parametrize(
    ("weights", "encoding"),
    [
        ({"num_bits": 2}, "int2 hybrid"),
        ({"num_bits": 4, "block_size": 0}, "int4 hybrid"),
        ({"num_bits": 4, "block_size": 32}, "int4 hybrid, blocks of 32"),
        ({"num_bits": 4, "granularity": "BLOCKWISE_64"}, "int4 hybrid, blocks of 64"),
    ],
)
def test_a_block_size_means_blocks_whatever_the_granularity_says(weights, encoding):
    assert encodings(recipe=[their_rule(**weights)]) == [encoding] * 3


BUNDLE = litertlm({"prefill_decode": perceptron(("a", "per_layer")), "aux": perceptron(("a",)), "embedder": MODEL})


def test_a_recipe_for_each_model_of_a_bundle_is_rules_a_name_or_a_file(tmp_path):
    (tmp_path / "beside.json").write_text(json.dumps([their_rule("^second", num_bits=2)]))
    by_model = {
        "tf_lite_prefill_decode": [their_rule("^a;", num_bits=4)],
        "tf_lite_embedder": "beside.json",
        "tf_lite_vision_encoder": "dynamic_wi4_afp32",
        "default": "weight_only_wi8_afp32_recipe.json",
    }
    (tmp_path / "recipe.json").write_text(json.dumps(by_model))
    assert encodings(BUNDLE, recipe=tmp_path / "recipe.json") == [
        *("int4 hybrid", "unchanged", "int8 weight-only", "unchanged", "int2 hybrid", "unchanged")
    ]
    with pytest.raises(quantizer.OptionError, match=r"default: 'gone\.json' is neither"):
        encodings(BUNDLE, recipe={"default": "gone.json"})


def test_the_recipes_for_gemma_keep_the_per_layer_projections_at_8_bits():
    found = encodings(BUNDLE, recipe="gemma4_mixed48_b32")
    assert found == ["int4 hybrid, blocks of 32", "int8 hybrid", *["unchanged"] * 4]


@pytest.mark.parametrize(
    ("recipe", "feature"),
    [
        ([their_rule(num_bits=3)], "3-bit INT weights"),
        ([their_rule(algorithm_params={"max_hadamard_size": 16})], "a max_hadamard_size under 64"),
        ("dynamic_wi8b32_afp32", "8-bit weights in blocks"),
        ([their_rule(algorithm="OSCAR")], "the algorithm 'OSCAR'"),
        ([their_rule(symmetric=False)], "asymmetric weights"),
    ],
    ids=lambda value: str(value)[:25],
)
def test_what_has_no_equivalent_is_refused_by_name(recipe, feature):
    with pytest.raises(quantizer.OptionError, match=f"no equivalent of {feature}"):
        quantizer.quantize(MODEL, recipe=recipe)


@pytest.mark.parametrize(
    "recipe",
    [
        "dynamic_wi4c_hr_afp32",
        "dynamic_wi4_afp32_hadamard_recipe",
        [their_rule(algorithm="HADAMARD_ROTATION", num_bits=4)],
        [their_rule(algorithm="DECOMPOSED_HADAMARD_ROTATION", num_bits=4, algorithm_params={"max_hadamard_size": 0})],
    ],
    ids=lambda value: str(value)[:25],
)
def test_their_hadamard_recipes_rotate_every_dense_layer(recipe):
    written = quantizer.quantize(MODEL, recipe=recipe, check=False).to_bytes()
    assert written == quantizer.quantize(MODEL, bits=4, min_elements=0, rotation="hadamard", check=False).to_bytes()
    assert b"rotation:" in written


def test_a_misspelt_recipe_name_suggests_the_right_one():
    with pytest.raises(quantizer.OptionError, match="did you mean 'dynamic_wi8_afp32'"):
        quantizer.quantize(MODEL, recipe="dynamic_wi8_afp23")
