"""Real inputs, in the forms that users have them, and gates on the task."""

import gc
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fixtures.parity import DIGITS_SAMPLES
from fixtures.sim import DIGITS, YOLO
from pytest_npu.checks.accuracy.decode import match
from pytest_npu.checks.accuracy.detection import f1
from pytest_npu.checks.parity import compare
from pytest_npu.checks.parity.measure import comparison_run
from pytest_npu.checks.parity.values import Sample, fingerprint, real
from pytest_npu.errors import UsageError
from pytest_npu.model import Model
from pytest_npu.model.tflite.build import GraphBuilder

GRAPH = Model.load(DIGITS).subgraphs[0]
N = 12


def save_pictures(folder, x, y):
    for number, (sample, label) in enumerate(zip(x, y, strict=True)):
        (folder / f"{number:02}-{label}").mkdir(parents=True)
        pixels = (sample[..., 0].astype(int) + 128).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:02}-{label}" / "digit.png")
    (folder / "notes.txt").write_text("not a picture")
    return folder


def saved(path, save, *arrays, **named):
    save(path, *arrays, **named)
    return path


def test_every_form_gives_the_same_samples(load, digits, tmp_path):
    x, y = (array[:N] for array in digits)
    folder = save_pictures(tmp_path / "pictures", x, y)
    forms = {
        "batched rows": x[:, None],
        "bare pictures": x[..., 0],
        "list": list(x),
        "rows": [[sample[None]] for sample in x],
        "iterator": iter(x),
        "nested lists": x.tolist(),
        "by name": {GRAPH.tensors[GRAPH.inputs[0]].name: x},
        "floats": real(x, GRAPH.tensors[GRAPH.inputs[0]]),
        "npy": str(saved(tmp_path / "x.npy", np.save, x)),
        "fortran npy": saved(tmp_path / "f.npy", np.save, np.asfortranarray(x)),
        "npz": saved(tmp_path / "x.npz", np.savez_compressed, x=x, y=y),
        "folder": folder,
        "paths": sorted(folder.rglob("*.png")),
    }
    npu = load()
    wanted = npu.assert_parity(x, inner=False).inputs_id
    found = {name: npu.compare(form, inner=False).inputs_id for name, form in forms.items()}
    assert found == dict.fromkeys(forms, wanted)
    assert npu.compare(DIGITS_SAMPLES, samples=N, inner=False).inputs_id == wanted

    def preprocess(image):
        return (np.asarray(image.convert("L")).astype(int) - 128).astype(np.int8)

    labels = {path.name: int(path.name[-1]) for path in folder.glob("*-*")}
    result = npu.compare(folder, preprocess=preprocess, labels=labels, inner=False)
    assert result.inputs_id == wanted
    assert result.task["npu"] > 0.9


def test_several_inputs_as_columns_rows_or_names(load):
    graph = GraphBuilder()
    a, b = (graph.input([1, 6], name=name) for name in "ab")
    npu = load(graph.build(graph.op("SUB", [a, b])))
    first, second = np.random.default_rng(0).normal(size=(2, 5, 6))
    forms = [(first, second), list(zip(first, second, strict=True)), {"b": second, "a": first}]
    assert len({npu.assert_parity(form).inputs_id for form in forms}) == 1
    with pytest.raises(UsageError, match=r"equal numbers of samples, given \[5, 4\]"):
        npu.compare((first, second[:4]))
    with pytest.raises(UsageError, match=r"expected 2 arrays .* given 1"):
        npu.compare(first)
    with pytest.raises(UsageError, match=r"expected arrays named \['a', 'b'\], given \['a', 'c'\]"):
        npu.compare({"a": first, "c": second})


def test_wrong_data_shows_expected_beside_given(load, digits, tmp_path):
    x, y = (array[:4] for array in digits)
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.png").write_bytes(b"not a picture")
    (tmp_path / "cut.npy").write_bytes(saved(tmp_path / "x.npy", np.save, x).read_bytes()[:-9])
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    cases = [
        (
            np.zeros((4, 9, 9, 1), np.int8),
            {},
            r"expected int8 \[-?1, 8, 8, 1\].* int8 \[4, 9, 9, 1",
        ),
        (x.astype(np.uint8), {}, r"expected int8 .* given uint8"),
        (np.full((8, 8), np.nan), {}, "NaN"),
        ([[x[0], x[1]]], {}, "expected 1 array .* given 2"),
        ([], {}, "at least one sample"),
        (7, {}, "expected int8"),
        (x, {"labels": y[:3]}, "labels for 4 or more samples, given 3"),
        (x, {"labels": digits[1]}, "labels for 4 samples, given 100"),
        (x, {"labels": [[1, [2]]] * 4}, "expected an array, given"),
        (x, {"expected": []}, "expected stored outputs for 1 or more"),
        (x, {"labels": list("abcd")}, "a label must be a class"),
        (x, {"labels": {"a.png": 1}}, "these inputs are not files"),
        (tmp_path / "x.npy", {"labels": {"a.png": 1}}, "no entry for the file 'x.npy'"),
        (x, {"expected": np.zeros((4, 3), np.int8)}, r"output .* expected int8 \[-?1, 10\]"),
        (x, {"task": "boxes"}, "Pass a function"),
        (x, {"task": lambda outputs, label: None}, "must return a number"),
        (x, {"signature": "encode"}, "no signature 'encode'"),
        (None, {"labels": y}, "labels needs inputs"),
        (tmp_path / "empty", {}, "holds no"),
        (tmp_path / "absent", {}, "is missing"),
        (tmp_path / "absent.npz", {}, "No such file"),
        (tmp_path / "bad.png", {}, "cannot read"),
        (tmp_path / "cut.npy", {}, "truncated"),
        (tmp_path / "objects.npy", {}, "pickled objects"),
    ]
    npu = load()
    for inputs, options, message in cases:
        with pytest.raises(UsageError, match=message):
            npu.compare(inputs, max_steps=99, **options)


def test_an_empty_path_is_not_the_working_folder(fake):
    with pytest.raises(UsageError, match="inputs is an empty path"):
        compare(fake(), "")


def test_strings_are_known_by_their_text_and_not_by_their_address():
    texts = [np.array([word * 2], object) for word in ("ab", "ab", "cd")]
    first, same, other = (fingerprint([Sample((text,))]) for text in texts)
    assert first == same != other


def test_a_long_run_streams_with_flat_memory_and_shows_progress(fake, digits, monkeypatch):
    monkeypatch.setattr(comparison_run, "_PROGRESS_SECONDS", 0)
    held, lines = {}, []

    def stream():
        for number in range(500):
            if number in (160, 480):
                gc.collect()
                held[number] = tracemalloc.get_traced_memory()[0]
            yield digits[0][number % 100]

    subject = fake(say=lines.append)
    tracemalloc.start()
    try:
        assert compare(subject, stream(), inner=False).require().samples == 500
    finally:
        tracemalloc.stop()
    assert held[480] - held[160] < 100 * 320
    assert lines[-1].endswith("496 samples")


def test_top_1_drop(load, digits):
    x, y = (array[:40] for array in digits)
    result = load().assert_parity(x, labels=np.eye(10)[y])
    assert result.task["reference"] > 0.9
    faulty = load(DIGITS, "bad-op:FULLY_CONNECTED")
    result = faulty.compare(DIGITS_SAMPLES, labels=DIGITS_SAMPLES, atol=1, max_drop=0.01)
    assert "top-1 accuracy is" in result.message.splitlines()[0]
    assert faulty.compare(x, labels=y, atol=1, max_drop=0.9).passed
    assert "min_score is 0.99" in load().compare(x, labels=(y + 1) % 10, min_score=0.99).message


def test_a_function_as_the_task(load, digits):
    def confidence(outputs, label):
        return outputs[0][0, label]

    x, y = (array[:20] for array in digits)
    options = {"labels": y, "task": confidence, "atol": 1, "max_drop": 0.05}
    assert load().assert_parity(x, **options).task["name"] == "confidence"
    assert not load(DIGITS, "bad-op:CONV_2D").compare(x, **options).passed


def test_boxes_match_in_any_order_but_not_across_classes():
    truth = np.array([[0, 0, 2, 2, 1], [5, 5, 8, 8, 2], [0, 5, 1, 9, 2]], float)
    assert match(truth[::-1] + np.array([0.1, 0, 0, 0, 0]), truth) == {0: 2, 1: 1, 2: 0}
    assert f1(truth[:2], truth) == pytest.approx(0.8)
    assert f1(truth + np.array([0, 0, 0, 0, 1]), truth) == 0
    assert f1(truth + np.array([0, 0, 0, 0, 1]), truth[:, :4]) == 1
    assert f1(truth[:0], truth[:0]) == 1


def test_the_boxes_of_a_detector(fake, load):
    def shrink(outputs, _):
        outputs[0][:, 2:4] /= 3
        return outputs

    assert load(YOLO).assert_parity(task="boxes").task["reference"] == 1
    result = compare(fake(YOLO, shrink), task="boxes", atol=1e6, max_drop=0.2)
    assert "F1 score of the boxes" in result.message.splitlines()[0]


def test_photographs(load, public_model, shared):
    npu = load(public_model("mobilenet_v1_0.25_128_quant"))
    result = npu.assert_parity(shared("models/inputs"), labels={"parrot.jpg": 89, "": 653})
    assert result.samples == 2
    assert result.task["npu"] >= 0.5


@pytest.mark.parametrize("name", ["x.npz", "x.npy", "x.png"])
def test_inputs_that_git_lfs_has_not_fetched(load, tmp_path, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    with pytest.raises(UsageError, match="run `git lfs pull`"):
        load().compare(tmp_path / name)
