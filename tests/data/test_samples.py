import io
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from support.samples import random_samples, samples_for, stacked


def port(name="x", shape=(1, 4), dtype="float32", quantization=None):
    sizes = tuple(n or 1 for n in shape)
    return Port(
        name, f"serving_default_{name}:0", sizes, tuple(n is None for n in shape), np.dtype(dtype), quantization
    )


X = np.arange(24, dtype=np.float32).reshape(6, 1, 4)
TEXT = [port("ids", (1, None), "int32"), port("mask", (1, None), "int32")]


def folder_of(tmp_path, arrays, suffix):
    for index, array in enumerate(arrays):
        path = tmp_path / f"frame{index * 4}{suffix}"
        np.savez(path, x=array) if suffix.lower() == ".npz" else np.save(path, array)
    (tmp_path / "notes.txt").write_text("stray")
    (tmp_path / "._frame0.npy").write_text("resource fork")
    return tmp_path


def saved(path, save, *arrays, **named):
    save(path, *arrays, **named)
    return path


def reusing_its_buffer():
    buffer = np.empty((1, 4), np.float32)
    for row in X:
        buffer[:] = row
        yield [buffer]


FORMS = {
    "npz": lambda t: saved(t / "a.npz", np.savez, x=X),
    "npz under any name": lambda t: str(saved(t / "a.npz", np.savez, X)),
    "npz by tensor name, among others": lambda t: saved(
        t / "a.npz", np.savez, **{"serving_default_x:0": X, "y": X[:2]}
    ),
    "compressed, without the leading 1": lambda t: saved(t / "a.npz", np.savez_compressed, x=X[:, 0]),
    "Fortran order": lambda t: saved(t / "a.npz", np.savez_compressed, x=np.asfortranarray(X)),
    "npy of big-endian float64": lambda t: saved(t / "a.npy", np.save, X.astype(">f8")),
    "npy of uint8": lambda t: saved(t / "a.npy", np.save, X.astype(np.uint8)),
    "folder of single samples": lambda t: folder_of(t, X, ".npy"),
    "folder of samples without the leading 1": lambda t: folder_of(t, X[:, 0], ".npy"),
    "folder of batches": lambda t: folder_of(t, [X[:4], X[4:]], ".npz"),
    "array": lambda t: X,
    "dict of int64": lambda t: {"x": X.astype(np.int64)},
    "list of dicts": lambda t: [{"x": row} for row in X],
    "one-shot iterator": lambda t: iter(X),
    "representative dataset": lambda t: reusing_its_buffer,
    "signature pairs": lambda t: [pair for row in X for pair in (("main", {"x": row}), ("other", {"y": 1, "z": 2}))],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples_each_time(form, tmp_path):
    samples = samples_for(FORMS[form](tmp_path), [port()], signature="main")
    assert len(samples) == 6
    for _ in range(2):
        np.testing.assert_array_equal(stacked(samples), X, strict=True)
    np.testing.assert_array_equal(stacked(samples.select([5, 1, 3]).select([0, 1])), X[[5, 1]])


def test_free_axes_take_each_samples_own_length(tmp_path):
    for length in (3, 5):
        np.savez(tmp_path / f"{length}.npz", mask=np.ones(length, bool), ids=np.arange(length), labels=length)
    first, second = samples_for(tmp_path, TEXT)
    assert (first.name, first.label, second.feeds["mask"].shape) == ("3.npz", 3, (1, 5))
    np.testing.assert_array_equal(first.feeds["ids"], np.array([[0, 1, 2]], np.int32), strict=True)


def test_axis_0_counts_samples_even_where_every_axis_is_free():
    samples = samples_for({"x": X[:, 0]}, [port(shape=(None, None))])
    np.testing.assert_array_equal(stacked(samples), X)


def test_a_folder_may_hold_a_file_for_each_input(tmp_path):
    for name, array in {"ids": X, "mask": X > 3, "labels": np.arange(6)}.items():
        np.save(tmp_path / name, array)
    samples = samples_for(tmp_path, TEXT)
    np.testing.assert_array_equal(stacked(samples, "mask"), X > 3)
    assert [sample.label for sample in samples] == list(range(6))


def test_grey_images_may_lack_their_channel_axis():
    assert stacked(samples_for(np.zeros((3, 8, 8)), [port(shape=(1, 8, 8, 1))])).shape == (3, 1, 8, 8, 1)


def test_scalar_inputs():
    samples = samples_for({"x": np.arange(3)}, [port(shape=(), dtype="int32")])
    np.testing.assert_array_equal(stacked(samples), np.arange(3, dtype=np.int32), strict=True)


def test_a_quantized_input_takes_real_values_or_its_own_codes():
    inputs = [port(dtype="int8", quantization=(0.5, -10))]
    np.testing.assert_array_equal(stacked(samples_for(X / 3, inputs)), X / 3, strict=True)
    np.testing.assert_array_equal(stacked(samples_for(X.astype(np.int8), inputs)), (X + 10) / 2, strict=True)


@pytest.mark.parametrize("labels", [np.arange(6), np.arange(6.0)[:, None], np.eye(7)[:6]])
def test_labels_are_numbers_or_one_hot(labels):
    assert [sample.label for sample in samples_for({"a": X, "labels": labels}, [port()])] == list(range(6))


def test_an_input_may_be_called_labels():
    (sample,) = samples_for({"labels": X[:1], "x": X[1:2]}, [port(), port("labels")])
    assert sample.label is None
    np.testing.assert_array_equal(sample.feeds["labels"], X[0])


def test_an_infinite_mask_is_kept():
    assert np.isneginf(stacked(samples_for(np.full((1, 4), -np.inf), [port()]))).all()
    for name, row in (("x", [0, 0, -np.inf, -np.inf]), ("attention_bias", [0, -0.5, -1, -np.inf])):
        np.testing.assert_array_equal(stacked(samples_for(np.array([row]), [port(name)]), name), [[row]])


IMAGE = [port(shape=(1, 8, 8, 3))]


@pytest.mark.parametrize(
    ("data", "inputs", "message"),
    [
        ({"ids": X, "msk": X}, TEXT, "no array for input 'mask'; it has: ids, msk"),
        (
            np.zeros((2, 3, 8, 8)),
            IMAGE,
            r"\(3, 8, 8\), but input 'x' takes \(1, 8, 8, 3\).*NCHW where the model takes NHWC",
        ),
        ([np.zeros((1, 8, 8, 3))], [port(shape=(None, 3, 8, 8))], r"\(any, 3, 8, 8\).*NHWC where the model takes NCHW"),
        (np.zeros((2, 192)), IMAGE, r"\(192,\), but"),
        ({"ids": X, "mask": X[:4]}, TEXT, "'ids' has 6, 'mask' has 4"),
        ({"x": X, "labels": [1, 2]}, [port()], "'x' has 6, 'labels' has 2"),
        ({"x": X, "labels": ["cat"] * 6}, [port()], "must hold class numbers"),
        ({"x": X, "labels": [0.5] * 6}, [port()], "but it is 0.5"),
        (X + 0.5, [port(dtype="int32")], "holds 0.5, which input 'x'"),
        (X.astype(np.int64) + 2**40, [port(dtype="int32")], "holds 1099511627776"),
        (X.astype(np.float64) + 1e300, [port()], r"holds 1e\+300"),
        (np.where(X == 9, np.nan, X), [port()], "sample 2 holds nan"),
        (np.where(X == 9, np.inf, X), [port()], "sample 2 holds inf"),
        (np.where(X == 9, -np.inf, X), [port()], "sample 2 holds -inf.*logarithm of zero"),
        (np.array([[0, 0, 0, np.inf]]), [port("mask")], "holds inf"),
        (X.astype(str), [port()], "holds str"),
        (X[:0], [port()], "holds no samples"),
        (iter(()), [port()], "holds no samples"),
        ([(X[0], X[0], X[0])], [port()], "has 3 array.*takes 1"),
        ({"x": [[1], [1, 2]]}, [port()], "is not an array"),
        (7, [port()], "not int"),
        ("absent.npz", [port()], "cannot read absent.npz"),
    ],
)
def test_a_misfit_says_what_was_found(data, inputs, message):
    with pytest.raises(DataError, match=message):
        list(samples_for(data, inputs))


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def npz_bytes(content, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr(zipfile.ZipInfo("x.npy"), content, compression)
    return file.getvalue()


def claiming(size):
    content = bytearray(npz_bytes(npy_bytes(X)))
    at = content.index(b"PK\x01\x02") + 24
    content[at : at + 4] = size.to_bytes(4, "little")
    return content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"1,2,3,4\n", "not an .npz or .npy"),
        (npy_bytes(X)[:-1], "cut short"),
        (npz_bytes(npy_bytes(X))[:-30], "cut short"),
        (npz_bytes(npy_bytes(np.ones((4, 999))), zipfile.ZIP_STORED).replace(b"\xf0?", b"\xf0@", 1), "Bad CRC"),
        (npy_bytes(np.array([None])), "never loaded"),
        (npz_bytes(npy_bytes(X).replace(b"(6, 1, 4), }        ", b"(999999999, 1, 4), }")), "cannot hold shape"),
        (npz_bytes(npy_bytes(X), zipfile.ZIP_BZIP2), "NumPy does not write"),
        (claiming(2**31), "more than it can hold"),
        (npy_bytes(np.zeros((10**12, 0))), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause(content, message, tmp_path):
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(DataError, match=message):
        list(samples_for(tmp_path / "a.npz", [port(shape=(1, None))]))


SEEDS = [npy_bytes(X), npz_bytes(npy_bytes(X)), npz_bytes(npy_bytes(np.asfortranarray(X)), zipfile.ZIP_STORED)]


@settings(
    max_examples=300, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.sampled_from(SEEDS), st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=4))
def test_any_bytes_give_samples_or_a_data_error(tmp_path, seed, edits):
    content = bytearray(seed)
    for position, byte in edits:
        content[position % len(content)] = byte
    (tmp_path / "a.npz").write_bytes(content)
    try:
        samples = list(samples_for(tmp_path / "a.npz", [port()]))
    except DataError:
        return
    assert {(sample.feeds["x"].shape, sample.feeds["x"].dtype) for sample in samples} == {((1, 4), X.dtype)}


@pytest.mark.parametrize("is_file", [True, False])
def test_memory_does_not_grow_with_the_samples(is_file, tmp_path):
    row = np.ones(1 << 18, np.float32)
    rows = np.broadcast_to(row, (96, len(row)))
    data = saved(tmp_path / "a.npz", np.savez_compressed, x=rows) if is_file else iter(rows)
    tracemalloc.start()
    try:
        total = sum(sample.feeds["x"][0, -1] for sample in samples_for(data, [port(shape=(1, len(row)))]))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 96
    assert peak < rows.nbytes / 4


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 300))
def test_a_quarter_is_held_out(count):
    calibration, held = random_samples([port()], count).split()
    assert len(held) == max(count // 4, 1)
    assert sorted([*calibration.indices, *held.indices]) == list(range(count))


@pytest.mark.parametrize("labels", [np.arange(400) // 100, np.arange(400) % 4], ids=["sorted", "in rotation"])
def test_every_class_is_held_out_alike(labels):
    _, held = samples_for({"x": np.random.default_rng(0).random((400, 4)), "labels": labels}, [port()]).split()
    assert np.abs(np.bincount([sample.label for sample in held]) - 25).max() <= 2


def test_stateful_samples_split_into_two_runs():
    calibration, held = samples_for(np.zeros((8, 4)), [port()], stateful=True).split()
    assert (calibration.indices, held.indices, held.workload.is_serial) == ([0, 1, 2, 3, 4, 5], [6, 7], True)


def test_random_integers_are_safe_as_indices_and_masks():
    inputs = [port("mask", (4, 3), "int64"), port("flag", (), "bool"), port()]
    masks = stacked(random_samples(inputs), "mask")
    assert set(masks.flat) == {0, 1}
    assert masks.any(axis=-1).all()
    np.testing.assert_array_equal(stacked(random_samples(inputs)), stacked(random_samples(inputs)))
    assert len(np.unique(stacked(random_samples(inputs)))) == 64
