"""Labelled images as tables, parquet and arrays. Image `i` is filled with the level `i`."""

import json
import os
import unicodedata
import warnings

import numpy as np
import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from orthores.errors import InputError
from tests.data.layouts import png, put
from tests.data.reading import opened

PIXELS = np.arange(12, dtype=np.uint8).reshape(12, 1, 1, 1) * np.ones((8, 8, 3), dtype=np.uint8)
NUMBERS = np.arange(12) % 3 // 2
NAMES = [("café", "dog, big")[number] for number in NUMBERS]
TRAIN, VAL = range(8), range(8, 12)


def found(root, **options):
    """Each split's images and their class names."""
    data = opened("folder", root, **options)
    return {
        name: {
            int(np.asarray(split.images.open(row))[0, 0, 0]): data.classes[label]
            for row, label in zip(split.rows, split.labels, strict=True)
        }
        for name, split in data._shipped.splits.items()
    }


def notes(root, **options):
    return " ".join(opened("folder", root, **options).notes)


def named(indices, names=NAMES):
    return {index: str(names[index]) for index in indices}


def write_images(folder, indices=range(12), first=0):
    for index in indices:
        put(folder / f"{index - first}.png", png(PIXELS[index]))


def table(header="image,label\n", row='{i}.png,"{name}"\n', indices=range(12), first=0):
    return header + "".join(row.format(i=i - first, name=NAMES[i]) for i in indices)


@pytest.mark.parametrize(
    "content",
    [
        table(),
        unicodedata.normalize("NFD", table()),
        table("id,breed\n", '{i},"{name}"\n'),
        table("id,label\n", '{i}.0,"{name}"\n'),
        table(",Label,File Name,width\n", '0,"{name}",images/{i}.PNG,8\n'),
        table("path\tclass\r", "C:\\me\\images\\{i}.png\t{name}\r"),
        table("\ufeffsep=;\r\nMy pets;;\r\n;;\r\nimage;label;\r\n", " {i}.png ; {name};\r\n;;\r\n"),
        table(indices=[*reversed(range(12)), 3]),
        table().encode("utf-8-sig"),
    ],
    ids=range(9),
)
def test_a_table_as_people_save_it(tmp_path, content):
    write_images(tmp_path / "images")
    put(tmp_path / "labels.csv", content)
    with warnings.catch_warnings(action="error"):
        assert found(tmp_path) == {"train": named(range(12))}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-32"])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding):
    write_images(tmp_path / "images")
    put(tmp_path / "labels.csv", table().encode(encoding))
    with pytest.raises(InputError, match=r"labels\.csv: line [12]: .*data\.encoding"):
        found(tmp_path)
    assert found(tmp_path, encoding=encoding) == {"train": named(range(12))}


def test_a_column_with_another_name_gives_the_labels_only_if_it_is_named(tmp_path):
    write_images(tmp_path / "images")
    put(tmp_path / "labels.csv", table("photo,animal\n"))
    with pytest.raises(InputError, match=r"set data\.label_column to one of 'animal'"):
        found(tmp_path)
    assert found(tmp_path, label_column="animal") == {"train": named(range(12))}


@pytest.mark.parametrize("name", ["labels.csv", "trainLabels.csv"])
def test_a_competition_whose_test_images_have_the_same_names(tmp_path, name):
    write_images(tmp_path / "train", TRAIN)
    write_images(tmp_path / "test", VAL, first=8)
    put(tmp_path / name, table("id,label\n", '{i},"{name}"\n', TRAIN))
    put(tmp_path / "sample_submission.csv", "id,label\n0,a\n")
    put(tmp_path / "test.csv", "id\n0\n")
    assert found(tmp_path) == {"train": named(TRAIN)}
    assert "test.csv" in notes(tmp_path) and "sample_submission.csv" in notes(tmp_path)
    (tmp_path / "train/1.png").unlink()
    with pytest.raises(InputError, match="line 3: the"):
        found(tmp_path)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_hugging_face_metadata(tmp_path, suffix):
    for split, indices in ("train", TRAIN), ("validation", VAL):
        first, path = indices[0], tmp_path / split / f"metadata.{suffix}"
        write_images(tmp_path / split, indices, first)
        rows = [{"file_name": f"{i - first}.png", "label": NAMES[i]} for i in indices]
        if suffix == "parquet":
            write_table(pa.Table.from_pylist(rows), path)
        elif suffix == "jsonl":
            put(path, "\n".join(map(json.dumps, rows)))
        else:
            put(path, table("file_name,label\n", indices=indices, first=first))
    assert found(tmp_path) == {"train": named(TRAIN), "val": named(VAL)}


def test_splits_from_a_column_or_from_two_tables(tmp_path):
    for root in "one", "two":
        write_images(tmp_path / root / "images")
    rows = [
        table("", f'{{i}}.png,"{{name}}",{s}\n', r) for s, r in (("Train", TRAIN), ("valid", VAL))
    ]
    put(tmp_path / "one/all.csv", "file,label,split\n" + "".join(rows))
    put(tmp_path / "two/train.csv", table(indices=TRAIN))
    put(tmp_path / "two/val.csv", table(indices=VAL))
    expected = {"train": named(TRAIN), "val": named(VAL)}
    assert found(tmp_path / "one") == found(tmp_path / "two", table="train.csv") == expected
    put(tmp_path / "two/val.csv", table(indices=range(7, 12)))
    assert notes(tmp_path / "two") == "left out of val: 1 of 5 images, which are also trained on"


def test_columns_can_be_named_and_numbers_sort_as_numbers(tmp_path):
    write_images(tmp_path)
    rows = "".join(f"{i}.png,{i}_mask.png,x,{('2', '10.0', '1.0e+01')[i % 3]}\n" for i in range(12))
    put(tmp_path / "t.csv", "scan,mask,site,grade\n" + rows)
    with pytest.raises(InputError, match=r"set data\.image_column to one of 'scan', 'mask'"):
        found(tmp_path)
    assert opened("folder", tmp_path, image_column="scan", label_column="Grade").classes == [
        "2",
        "10",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (table() + "12.png,a\n", "line 14: the image '12.png' is not in"),
        (table() + "other/3.png,a\n", "line 14: the image 'other/3.png' is not in"),
        (table() + "3.png,a\n", "line 14: 3.png is labelled 'café' and 'a'"),
        (table() + "3.png,\n", "line 14: has no label"),
        (table(row="{i}.png,{name}\n"), "line 4: has more cells"),
        (table() + '3.png,"a\n4.png,b\n', "line 15: unexpected end"),
        (table() + "3.png,caf\ufffd\n", "line 14: the label .* has lost a character"),
        (table("image,class,category\n", "{i}.png,a,b\n"), "'class' and 'category' could each"),
        (table("image,cat,dog\n", "{i}.png,0,1\n"), "no column of labels is recognised"),
        (table() + "3.png,#DIV/0!\n", "line 14: has no label"),
        ("", "has no rows"),
    ],
    ids=range(11),
)
def test_a_doubtful_table_is_refused(tmp_path, content, cause):
    write_images(tmp_path / "images")
    put(tmp_path / "labels.csv", content)
    with pytest.raises(InputError, match=rf"labels\.csv.*{cause}"):
        found(tmp_path)


@pytest.mark.parametrize("name", ["license_plates.csv", "readme.csv"])
def test_the_only_table_is_used_whatever_its_name(tmp_path, name):
    write_images(tmp_path / "images")
    put(tmp_path / name, table())
    put(tmp_path / "sample_submission.csv", "image,label\n0.png,a\n")
    with warnings.catch_warnings(action="error"):
        assert found(tmp_path) == {"train": named(range(12))}
    put(tmp_path / "test.csv", "id\n0\n")
    assert found(tmp_path) == {"train": named(range(12))}


def test_arrays_and_the_tables_of_two_splits_may_be_named_like_a_licence(tmp_path):
    write_images(tmp_path / "tables/images")
    put(tmp_path / "tables/licence_train.csv", table(indices=TRAIN))
    put(tmp_path / "tables/licence_val.csv", table(indices=VAL))
    for options in {}, {"table": "licence_train.csv"}:
        assert found(tmp_path / "tables", **options) == {"train": named(TRAIN), "val": named(VAL)}
    (tmp_path / "arrays").mkdir()
    np.savez(tmp_path / "arrays/license_plates.npz", x=PIXELS, y=NUMBERS)
    assert found(tmp_path / "arrays") == {"train": named(range(12), NUMBERS)}


@pytest.mark.parametrize("chosen", [None, "train.csv"])
def test_predictions_are_not_taken_for_the_labels_of_a_test(tmp_path, chosen):
    write_images(tmp_path / "train", TRAIN)
    write_images(tmp_path / "test", VAL)
    put(tmp_path / "train.csv", table(indices=TRAIN))
    put(tmp_path / "test_submission.csv", table(indices=VAL))
    assert found(tmp_path, table=chosen) == {"train": named(TRAIN)}
    assert "test_submission.csv" in notes(tmp_path, table=chosen)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train.csv", table(indices=VAL), "is not among the training images"),
        ("train.csv", table(row='val/{i}.png,"{name}"\n', indices=VAL), "among the training"),
        ("dev.csv", table("image,label,split\n", "{i}.png,a,train\n"), "in a val table"),
        ("val/train.csv", table(indices=VAL), "more than one split"),
    ],
    ids=range(4),
)
def test_what_is_named_for_evaluation_never_trains(tmp_path, name, content, cause):
    write_images(tmp_path / "train", TRAIN)
    write_images(tmp_path / "val", VAL)
    put(tmp_path / name, content)
    with pytest.raises(InputError, match=cause):
        found(tmp_path)


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("file,set\n", '{i}.png,"{name}"\n', {"label_column": "set"}),
        ("file,Subset,split\n", '{i}.png,"{name}",train\n', {"label_column": "subset"}),
        ("id,name\n", '{i},"{name}"\n', {"label_column": "name"}),
        ("label,class\n", '{i}.png,"{name}"\n', {"image_column": "label"}),
        ("name,Pets\nphoto,kind\n", '{i}.png,"{name}"\n', {"label_column": "kind"}),
    ],
)
def test_no_guess_takes_a_column_that_the_user_has_named(tmp_path, header, row, options):
    write_images(tmp_path / "images")
    put(tmp_path / "labels.csv", table(header, row))
    with warnings.catch_warnings(action="error"):
        assert found(tmp_path, **options) == {"train": named(range(12))}


@pytest.mark.parametrize("name", ["classes", "data", "test_result"])
def test_no_guess_takes_an_array_that_the_user_has_named(tmp_path, name):
    np.savez(tmp_path / "set.npz", x=PIXELS, **{name: NUMBERS})
    assert found(tmp_path, label_column=name) == {"train": named(range(12), NUMBERS)}


@pytest.mark.parametrize("options", [{"image_column": "file"}, {"label_column": "label"}])
def test_labels_stored_as_bytes_do_not_pass_for_images(tmp_path, options):
    write_images(tmp_path)
    cells = {"file": [f"{i}.png" for i in range(12)], "label": [name.encode() for name in NAMES]}
    write_table(pa.table(cells), tmp_path / "labels.parquet")
    assert found(tmp_path, **options) == {"train": named(range(12))}


def test_the_column_of_splits_is_the_one_that_holds_them(tmp_path):
    write_images(tmp_path / "images")
    train = table("file,label,dataset,split\n", '{i}.png,"{name}",zoo,train\n', TRAIN)
    put(tmp_path / "labels.csv", train + table("", '{i}.png,"{name}",zoo,val\n', VAL))
    assert found(tmp_path) == {"train": named(TRAIN), "val": named(VAL)}


@pytest.mark.parametrize(
    ("content", "options", "key"),
    [
        (table(), {"label_column": "kind"}, "data.label_column"),
        (table("file,set\n"), {}, "data.label_column"),
        (table(), {"image_column": "photo"}, "data.image_column"),
        (table(), {"table": "gone.csv"}, "data.table"),
    ],
    ids=range(4),
)
def test_an_error_carries_the_key_of_its_option(tmp_path, content, options, key):
    write_images(tmp_path / "images")
    put(tmp_path / "labels.csv", content)
    with pytest.raises(InputError) as caught:
        found(tmp_path, **options)
    assert caught.value.key == key


@pytest.mark.parametrize("labels", [("cat", "Cat"), ("a b", "a  b"), ("0", "\uff10")])
def test_labels_that_look_alike_are_refused_unless_they_are_meant(tmp_path, labels):
    write_images(tmp_path / "images")
    rows = "".join(f"{i}.png,{labels[i % 2]}\n" for i in range(12))
    put(tmp_path / "labels.csv", "image,label\n" + rows)
    with pytest.raises(InputError, match=r"labels\.csv: .*differ only.*data\.exact_labels"):
        found(tmp_path)
    assert opened("folder", tmp_path, exact_labels=True).classes == sorted(labels)


def test_images_without_a_row_are_counted(tmp_path):
    write_images(tmp_path / "images")
    put(tmp_path / "labels.csv", table(indices=TRAIN))
    assert found(tmp_path) == {"train": named(TRAIN)} and "4 image(s) in no" in notes(tmp_path)


def test_folders_and_a_table_that_disagree_are_refused_until_one_is_chosen(tmp_path):
    write_images(tmp_path / "part_1", TRAIN)
    write_images(tmp_path / "part_2", VAL)
    put(tmp_path / "metadata.csv", table())
    with pytest.raises(InputError, match=r"metadata\.csv: line 2: .*data\.table.*data\.splits"):
        found(tmp_path)
    assert opened("folder", tmp_path, splits={"train": "."}).classes == ["part_1", "part_2"]
    assert found(tmp_path, table="metadata.csv") == {"train": named(range(12))}
    put(tmp_path / "metadata.csv", "image,label\n0.png,part_1\n")
    assert opened("folder", tmp_path).classes == ["part_1", "part_2"]
    put(tmp_path / "metadata.csv", "image,label,split\n0.png,part_1,test\n")
    with pytest.raises(InputError, match="other classes or splits"):
        found(tmp_path)


@pytest.mark.parametrize("folder", ["", "images", "train"])
def test_a_file_that_is_passed_over_is_named(tmp_path, folder):
    write_images(tmp_path / folder)
    put(tmp_path / "labels.xlsx", "")
    with pytest.raises(InputError, match=r"Passed over: .*labels\.xlsx.*Adding a data set"):
        found(tmp_path)


@pytest.mark.parametrize("name", ["labels.csv", "train.parquet", "set.npz"])
def test_a_pipe_is_refused(tmp_path, name):
    write_images(tmp_path)
    os.mkfifo(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: is a pipe"):
        found(tmp_path)


def test_classes_named_valid_and_invalid(tmp_path):
    write_images(tmp_path / "valid", TRAIN)
    write_images(tmp_path / "invalid", VAL)
    assert found(tmp_path) == {"train": named(range(12), ["valid"] * 8 + ["invalid"] * 4)}


def write_parquet(path, indices, labels, column="label"):
    cells = [{"bytes": png(PIXELS[i]), "path": None} for i in indices]
    features = {column: {"names": ["café", "dog, big"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    write_table(pa.table({"photo": cells, column: labels}, metadata=metadata), path)


def test_hugging_face_parquet(tmp_path):
    write_parquet(tmp_path / "data/train-00000-of-00002.parquet", range(5), NUMBERS[:5])
    write_parquet(tmp_path / "data/train-00001-of-00002.parquet", range(5, 8), NUMBERS[5:8])
    write_parquet(tmp_path / "data/validation/0000.parquet", VAL, NUMBERS[8:])
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", VAL, [-1] * 4)
    assert found(tmp_path) == {"train": named(TRAIN), "val": named(VAL)}
    assert "test-00000-of-00001.parquet, which has no labels" in notes(tmp_path)
    (tmp_path / "data/test-00000-of-00001.parquet").unlink()
    (tmp_path / "data/train-00001-of-00002.parquet").unlink()
    assert "the train split has 1 of its 2 files" in notes(tmp_path)


def test_one_parquet_file_with_a_named_column(tmp_path):
    write_parquet(tmp_path / "pets.parquet", range(12), NUMBERS, "animal")
    with pytest.raises(InputError, match=r"set data\.label_column to one of 'photo', 'animal'"):
        found(tmp_path)
    assert found(tmp_path / "pets.parquet", label_column="animal") == {"train": named(range(12))}


@pytest.mark.parametrize(
    ("keys", "pixels", "labels"),
    [
        (("{}_images", "{}_labels"), PIXELS, NUMBERS[:, None]),
        (("x_{}", "y_{}"), PIXELS[..., 0], NUMBERS.astype("float32")),
        (("X_{}", "Y_{}"), PIXELS.transpose(0, 3, 1, 2), np.eye(2)[NUMBERS]),
        (("{}X", "{}Y"), PIXELS[..., :1] / 255, NUMBERS.astype("S1")),
    ],
    ids=range(4),
)
def test_arrays(tmp_path, keys, pixels, labels):
    arrays = {
        key.format(split): values[indices]
        for split, indices in (("train", TRAIN), ("test", VAL))
        for key, values in zip(keys, (pixels, labels), strict=True)
    }
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    assert found(tmp_path) == {"train": named(TRAIN, NUMBERS), "test": named(VAL, NUMBERS)}


def test_a_file_for_each_split_with_class_names_and_a_range(tmp_path):
    for split, rows in ("train", TRAIN), ("val", VAL):
        arrays = {"images": PIXELS[rows].astype("int64"), "labels": NUMBERS[rows]}
        np.savez(tmp_path / f"{split}.npz", **arrays, classes=["café", "dog, big"])
    assert found(tmp_path, value_range=(0, 255)) == {"train": named(TRAIN), "val": named(VAL)}


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": PIXELS, "y": NUMBERS.astype(object)}, "y holds pickled objects"),
        ({"x": PIXELS, "y": NUMBERS[:5]}, "12 images but 5 labels"),
        ({"x": PIXELS, "y": np.ones((12, 3))}, "is not one-hot"),
        ({"x": PIXELS.reshape(12, -1), "y": NUMBERS}, "expected numbers of the shape"),
        ({"x": PIXELS * 1.0, "y": NUMBERS}, r"x\[2\]: its values run from 2 to 2"),
        ({"a": PIXELS, "b": NUMBERS}, "no column of images is recognised"),
    ],
    ids=range(6),
)
def test_doubtful_arrays_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "set.npz", **arrays)
    with pytest.raises(InputError, match=rf"set\.npz.*{cause}"):
        found(tmp_path)


def test_damaged_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "set.npz", x=PIXELS, y=NUMBERS)
    content = (tmp_path / "set.npz").read_bytes()
    put(tmp_path / "set.npz", content.replace(bytes([5] * 9), bytes(9), 1))
    with pytest.raises(InputError, match=r"set\.npz: not a whole \.npz file"):
        found(tmp_path)
