"""Data sets as they lie on disk. No model runs here."""

import json
import os
import unicodedata

import numpy as np
import pytest
from PIL import Image

from fixtures.squares import write_data_set
from pytest_npu.checks.accuracy.labels import ClassList
from pytest_npu.checks.parity.inputs.data_set import open_data_set
from pytest_npu.checks.parity_options import check_options
from pytest_npu.errors import UsageError


def opened(inputs, **options):
    return open_data_set(inputs, check_options(inputs, **options))


def rows(data):
    return [
        (label.rows / (*label.size, *label.size, 1, 1)).round(6).tolist() for label in data.by_file
    ]


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(folder / name)
    return folder


def written(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


@pytest.fixture
def yaml(tmp_path):
    return write_data_set(tmp_path, 3)


def test_yolo_text_and_coco_json_give_the_same_boxes(yaml, tmp_path):
    wanted = rows(opened(yaml))
    assert [len(each) for each in wanted] == [3, 3, 3]
    assert rows(opened(yaml, labels=tmp_path / "coco.json")) == wanted
    assert rows(opened(tmp_path / "images", labels=tmp_path / "labels")) == wanted
    assert (
        rows(opened(sorted(tmp_path.glob("images/*/*")), labels=tmp_path / "labels/val")) == wanted
    )


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1 0.5 0.5 0.5 0.25", "utf-8"),
        ("\r\n1.0\t.5  5e-1 0.5 0.25 \r\n\r\n", "utf-16"),
        ("1 0.25 0.375 0.75 0.375 0.5 0.625\n", "utf-8-sig"),
        ("1 0.5 0.5 0.5 0.25 0.4 0.4 2 0 0 0\n", "utf-8"),
    ],
)
def test_boxes_polygons_and_keypoints_however_saved(yaml, tmp_path, text, encoding):
    written(tmp_path / "labels/val/img0.txt", text, encoding)
    assert rows(opened(yaml))[0] == [[0.25, 0.375, 0.75, 0.625, 1, 0]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 0.5 0.5 0.1", "3 numbers follow the class"),
        ("0 0.5 0.5 0.1 0.1 0.9", "5 numbers follow the class"),
        ("0 120 80 30 30", "120 is not a share of the picture"),
        ("3 0.5 0.5 0.1 0.1", "from 0 to 2, not 3"),
        ("red 0.5 0.5 0.1 0.1", "'red' is not a number"),
        ("0 0,5 0,5 0,1 0,1", "a decimal point"),
        ("0 nan 0.5 0.1 0.1", "'nan' is not a number"),
        ("0 0.5 0.5 -0.01 0.1", "cannot be negative"),
    ],
)
def test_a_broken_label_file_gets_one_line(yaml, tmp_path, line, cause):
    file = written(tmp_path / "labels/val/img1.txt", f"0 0.5 0.5 0.1 0.1\n\n{line}\n")
    with pytest.raises(UsageError) as error:
        opened(yaml)
    (message,) = str(error.value).splitlines()
    assert message.startswith(f"labels {file}, line 3: ")
    assert cause in message


def test_a_missing_or_empty_file_is_no_object_but_a_lost_picture_is_named(yaml, tmp_path):
    (tmp_path / "labels/val/img0.txt").unlink()
    written(tmp_path / "labels/val/img1.txt", "")
    data = opened(yaml)
    assert ([len(each) for each in rows(data)], data.caveats) == ([0, 0, 3], [])
    (tmp_path / "labels/val/img1.txt").rename(tmp_path / "labels/val/IMG1.txt")
    most, lost = opened(yaml).caveats
    assert "2 of 3 pictures have no label file" in most
    assert "lack 1 labelled picture" in lost and "IMG1.txt" in lost
    (tmp_path / "labels").rename(tmp_path / "other")
    with pytest.raises(UsageError, match="no picture has a label file"):
        opened(yaml)


def test_data_yaml_as_tools_write_it(yaml, tmp_path):
    wanted = rows(opened(yaml))
    written(
        tmp_path / "val.txt", "./images/val/img0.png\r\nimages\\val\\img1.png\nimages/val/img2.png"
    )
    np.save(tmp_path / "images/val/img0.npy", np.zeros(1))
    for text in (
        "path: /content/gone\nval: images/val\nnames: {2: 7, 0: no, 1: on}",
        "val: ../images/val\nnc: 3\nnames: ['no', 'on', '7']",
        "path: images\nval: [val]\nnames: [no, on, 7]",
        "val: val.txt\nnames: [no, on, 7]",
    ):
        data = opened(written(yaml, text))
        assert (rows(data), data.classes.names) == (wanted, ["no", "on", "7"])
    for text, cause in {
        "train: images/val": "no 'val'",
        "val: gone\nnc: 3": "does not exist",
        "val: images/val\nnc: 2\nnames: [a, b, c]": "nc is 2, but there are 3",
        "val: images/val\nnames: {1: a, 2: b, 3: c}": "numbered from 0",
        "val: images/val\nnames:\n 0: a\n 0: b": "line 4: '0' comes twice",
        "val: images/val\nnames:\n\t0: a": "line 3",
    }.items():
        with pytest.raises(UsageError, match=cause):
            opened(written(yaml, text))


def test_coco_json(yaml, tmp_path):
    file = tmp_path / "coco.json"
    good = file.read_text()

    def edited(change):
        change(data := json.loads(good))
        return opened(tmp_path / "images", labels=written(file, json.dumps(data), "utf-8-sig"))

    assert edited(lambda d: d["annotations"][0].update(iscrowd=1)).by_file[0].rows[0, 5] == 1
    assert (
        "lack 1 labelled"
        in edited(lambda d: d["images"].append({"id": 9, "file_name": "x"})).caveats[0]
    )

    def roboflow(data):
        data["categories"] = [each | {"supercategory": "all"} for each in data["categories"]]
        data["categories"].append({"id": 0, "name": "all"})

    assert edited(roboflow).classes.names == ["red", "green", "blue"]
    for change, cause in [
        (lambda d: d["images"][1].update(file_name="x.png"), "no entry for 'img1.png'"),
        (lambda d: d["images"][1].update(file_name="img0.png"), "both 'img0.png' and 'img0.png'"),
        (lambda d: d["images"][1].update(id=0), "two images have the same id"),
        (
            lambda d: d["annotations"][2].update(category_id=4),
            "annotations.2: no category has id 4",
        ),
        (lambda d: d["annotations"][2].update(image_id=44), "annotations.2: no image has id 44"),
        (lambda d: d["annotations"][2].update(bbox=[1, 2, -3, 4]), "annotations.2.bbox.2"),
        (lambda d: d.pop("annotations"), "annotations: Field required"),
    ]:
        with pytest.raises(UsageError, match=cause):
            edited(change)
    with pytest.raises(UsageError, match=r"coco\.json, line 2: not valid JSON"):
        opened(yaml, labels=written(file, "{\n,}"))


def test_a_models_class_count_says_how_it_numbers_sparse_ids():
    found = ClassList(["a", "b", "c"], [3, 7, 20]).numberings()
    assert {n: list(v) for n, v in found.items()} == {3: [0, 1, 2], 20: [2, 6, 19], 21: [3, 7, 20]}


@pytest.mark.parametrize(
    "text",
    [
        "img10.png 1\nimg2.png 2\nmy café.png 0\n",
        "file,label\r\nimg2,2\r\n\r\nimg10,1\r\nmy café,0\r\n,\r\n",
        '"val\\img2.JPG";"2"\n"./img10.png";"1.0"\n"my café.png";"0"',
        "img2.png\t2\n# checked\nimg10.png\t1\nmy café.png\t0",
    ],
)
def test_lines_of_name_and_class(tmp_path, text):
    folder = pictures(
        tmp_path / "val", "img2.png", "img10.png", unicodedata.normalize("NFD", "my café.png")
    )
    data = opened(folder, labels=written(tmp_path / "labels.txt", text))
    assert (data.by_file, data.caveats) == ([1, 2, 0], [])


def test_a_name_that_is_missing_or_means_two_files_is_an_error(tmp_path):
    folder = pictures(tmp_path / "val", "a/1.png", "b/1.png")
    file = tmp_path / "labels.txt"
    assert opened(folder, labels=written(file, "b/1.png 5\na/1.png 4")).by_file == [4, 5]
    for text, cause in {
        "1.png 4": "fits both 'a/1.png' and 'b/1.png'",
        "a/1.png 4\nc/1.png 5": "no entry for 'b/1.png'",
        "a/1.png 4\nb/1.png cat": "line 2: expected a file's name and a class number",
        "a/1.png 4\na/1.png 5": "line 2: 'a/1.png' has another class above",
        "x.png 4\ny.png 5": "line 1: expected a class number, not 'x.png'",
    }.items():
        with pytest.raises(UsageError, match=cause):
            opened(folder, labels=written(file, text))


def test_class_folders(tmp_path):
    folder = pictures(tmp_path / "val", "cat/1.png", "dog/more/1.png", "dog/2.png")
    file = tmp_path / "names.txt"
    assert opened(folder, labels=["dog", "bird", "cat"]).by_file == [2, 0, 0]
    assert opened(folder / "cat", labels=["dog", "bird", "cat"]).by_file == [2]
    for text in (
        "dog\r\nbird\r\ncat\r\n\r\n",
        "2  cat\n0  dog",
        "dog a dog, hound\nbird x\ncat a cat",
    ):
        assert opened(folder, labels=written(file, text)).by_file == [2, 0, 0]
    for text, cause in {
        "dog\nbird": "no class is named like the folder 'cat'",
        "dog\n\ncat": "line 2: it is empty",
        "dog\ncat\ndog": r"'dog' fits classes \[0, 2\]",
    }.items():
        with pytest.raises(UsageError, match=cause):
            opened(folder, labels=written(file, text))
    digits = pictures(tmp_path / "digits", "0/a.png", "1/a.png", "1/b.png")
    assert opened(digits, labels=written(file, "1\n0")).by_file == [1, 0, 0]
    assert opened(digits, labels=written(file, "0\n1\n1")).labels == [0, 1, 1]


def test_labels_by_position_say_when_numeric_order_differs(tmp_path):
    folder = pictures(tmp_path / "a", *(f"img{n}.png" for n in range(12)))
    (caveat,) = opened(folder, labels=list(range(12))).caveats
    assert "'img11.png' comes before 'img2.png'" in caveat
    assert opened(sorted(folder.iterdir()), labels=list(range(12))).caveats == [caveat]
    assert not opened([folder / f"img{n}.png" for n in range(12)], labels=list(range(12))).caveats
    padded = pictures(tmp_path / "b", *(f"img{n:02}.png" for n in range(12)))
    assert not opened(padded, labels=list(range(12))).caveats


def test_masks_keep_their_palettes_indices_and_refuse_colours(tmp_path):
    folder = pictures(tmp_path / "val", "a.jpg")
    os.mkdir(masks := tmp_path / "masks")
    image = Image.fromarray(np.arange(4, dtype=np.uint8).reshape(2, 2))
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    image.save(masks / "a.png")
    assert next(opened(folder, labels=masks).by_file).pixels.tolist() == [[0, 1], [2, 3]]
    image.convert("RGB").save(masks / "a.png")
    with pytest.raises(UsageError, match=r"a\.png has colours"):
        next(opened(folder, labels=masks).by_file)
    with pytest.raises(UsageError, match=r"no entry for 'b\.jpg'"):
        opened(pictures(folder, "b.jpg"), labels=masks)
