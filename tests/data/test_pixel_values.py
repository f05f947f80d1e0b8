"""Which pixels a file gives: bit depth, colour profiles and the faster crop."""

import io
import json
import os
import struct
import warnings
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

import orthores
from orthores.cli import main
from orthores.data import Augmentation, ImageFiles, load_for_prediction
from orthores.data.images.augment.crops import CropDraws, sample_crop_boxes
from orthores.errors import InputError
from orthores.formats.images.decoding import Decoding, decode_image
from tests.commands import ROOT
from tests.data.layouts import png, put
from tests.data.reading import finished, opened

RAMP = np.arange(256).reshape(16, 16)


def saved(image, form, **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def deep_png(values):
    """Pillow cannot write 16 bits in more than one channel."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def deep_tiff(values, deflate):
    height, width, _ = values.shape
    data = values.astype("<u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8, 277: 3}
    tags |= {278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


def decoded(content, **options):
    return np.asarray(decode_image(content, name="x", decoding=Decoding(**options)))


def write_scans(root, dtype="uint16", step=1):
    random = np.random.default_rng(0)
    for name, low in ("dim", 0), ("bright", 60):
        for index in range(10):
            values = random.integers(low, low + 60, (8, 8)) * step
            put(root / name / f"{index}.png", png(values.astype(dtype)))
    return root


@pytest.mark.parametrize(
    ("dtype", "form", "black", "step"),
    [("uint16", "PNG", 0, 16), ("int32", "TIFF", -1000, 5), ("float32", "TIFF", -3, 0.25)],
)
def test_a_range_is_spread_over_the_levels_and_clips(dtype, form, black, step):
    content = saved(Image.fromarray((black + RAMP * step).astype(dtype)), form)
    assert (decoded(content, value_range=(black, black + 255 * step)) == RAMP[..., None]).all()
    window = decoded(content, value_range=(black + 100 * step, black + 151 * step))
    assert (window[..., 0] == (5 * (RAMP - 100)).clip(0, 255)).all()


@pytest.mark.parametrize("kind", ["RGB", "RGBA", "LA", "TIFF", "deflated TIFF"])
def test_16_bit_colour_keeps_its_low_bytes(kind):
    levels = np.stack([RAMP] * 3 if kind == "LA" else [RAMP, RAMP.T, 255 - RAMP], axis=2)
    values, opaque = levels * 3, np.full((16, 16, 1), 65535)
    if "TIFF" in kind:
        content = deep_tiff(values, deflate=kind != "TIFF")
    else:
        planes = {"RGB": [values], "RGBA": [values, opaque], "LA": [values[..., :1], opaque]}
        content = deep_png(np.concatenate(planes[kind], axis=2))
    assert (decoded(content, value_range=(0, 765)) == levels).all()
    assert (decoded(content) == values >> 8).all()


def test_floats_outside_the_default_range_are_not_called_damaged():
    values = RAMP.astype("float32")
    with pytest.raises(InputError, match=r"^x: its values run from 0 to 255.*data\.value_range"):
        decoded(saved(Image.fromarray(values), "TIFF"))
    values[3, 3] = np.nan
    with pytest.raises(InputError, match="NaN"):
        decoded(saved(Image.fromarray(values), "TIFF"), value_range=(0, 255))


def test_collapsed_images_are_refused_with_their_range(tmp_path):
    with pytest.raises(InputError, match=r"8 of 8 .* collapse.*value_range '\[0, 119\]'"):
        opened("folder", write_scans(tmp_path / "deep"))
    with pytest.raises(InputError, match="collapse"):
        opened("folder", tmp_path / "deep", value_range=(500, 900))
    with warnings.catch_warnings(action="error"):
        ranged = opened("folder", tmp_path / "deep", value_range=(0, 255))
        plain = opened("folder", write_scans(tmp_path / "plain", "uint8"))
        opened("folder", write_scans(tmp_path / "full", step=500))
    assert ranged.fingerprint == plain.fingerprint
    assert "have 8 bits" in opened("folder", tmp_path / "plain", value_range=(0, 119)).notes[0]


@pytest.mark.parametrize("values", [(3, 3), (1,), (0, float("inf")), "0-9"], ids=str)
def test_a_bad_range_is_refused(values):
    with pytest.raises(InputError, match=r"data\.value_range: expected"):
        opened("digits", value_range=values)


def test_the_range_stays_with_the_model(tmp_path, capsys):
    root, run = write_scans(tmp_path / "scans"), tmp_path / "run"
    (root / "dim").rename(root / os.fsdecode(b"d\xe9j\xe0"))
    (root / "bright").rename(root / "=1+1\t\x1b[2J")
    data = ["--data.name=folder", f"--data.root={root}", "--data.value_range=[0, 119]"]
    short = ["--data.batch_size=6", "--model.depth=1", "--trainer.max_epochs=3", f"--run_dir={run}"]
    assert main(["fit", f"--config={ROOT}/configs/quickstart.yaml", *data, *short]) == 0
    last, export = f"--ckpt_path={run}/checkpoints/last.ckpt", tmp_path / "export"
    assert main(["export", last, f"--out={export}"]) == 0
    model = orthores.load(export)
    assert model.class_names == ["=1+1\t\x1b[2J", os.fsdecode(b"d\xe9j\xe0")]

    file = put(tmp_path / "one.png", png(np.full((8, 8), 119, "uint16")))
    white = (1 - torch.tensor(model.preprocessing["mean"])) / torch.tensor(
        model.preprocessing["std"]
    )
    torch.testing.assert_close(load_for_prediction([file], model.preprocessing)[0, :, 0, 0], white)

    def printed(*args):
        capsys.readouterr()
        assert main(list(args)) == 0
        return capsys.readouterr()

    predict = "predict", f"--ckpt_path={export}", str(file)
    table = printed(*predict).out
    assert {row.split("\t")[2] for row in table.splitlines()[1:]} == {
        r"'=1+1\t\x1b[2J",
        r"d\udce9j\udce0",
    }
    assert printed(*predict, "--value_range", "0", "119").out == table
    assert printed(*predict, "--value_range", "-9", "9999").out != table
    scores = printed("validate", last).out
    loss = json.loads((run / "result.json").read_text())["val_loss"]
    assert float(scores.split("val_loss")[1].split()[0]) == pytest.approx(loss, abs=1e-3)
    assert printed("validate", last, "--data.value_range=null").out == scores


def test_data_without_the_models_range_is_refused(tmp_path):
    memory = opened("folder", write_scans(tmp_path), value_range=(0, 119)).memory()
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match="value_range"):
        opened("folder", tmp_path).check_memory(memory)


def test_a_colour_profile_is_applied_only_when_asked(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    red = Image.new("RGBA", (4, 4), (200, 0, 0, 255))
    red.putpixel((1, 0), (0, 0, 0, 0))
    for image in red, red.quantize():
        content = saved(image, "PNG", icc_profile=swapped)
        assert decoded(content)[0, :2].tolist() == [[200, 0, 0], [255, 255, 255]]
        converted = decoded(content, color_profiles=True)[0, :2]
        np.testing.assert_allclose(converted, [[0, 0, 200], [255, 255, 255]], atol=2)
    with pytest.raises(InputError, match="x: its colour profile cannot be applied"):
        decoded(saved(red, "PNG", icc_profile=b"rubbish"), color_profiles=True)


@pytest.mark.parametrize("size", [(500, 375), (40, 900), (1, 1), (4000, 3000)])
def test_crop_draws_give_the_box_of_the_batched_sampler(size):
    ranges = {"scale": (0.08, 1.0), "ratio": (3 / 4, 4 / 3)}
    for seed in range(100):
        first, second = (torch.Generator().manual_seed(seed) for _ in range(2))
        top, left, height, width = sample_crop_boxes(1, size[::-1], generator=first, **ranges)[0]
        assert CropDraws(generator=second, **ranges).box(size) == (
            left,
            top,
            left + width,
            top + height,
        )


@pytest.mark.parametrize(("form", "tolerance"), [("PNG", 0.3), ("JPEG", 2)])
def test_fast_decode_takes_the_same_crops(tmp_path, form, tolerance):
    """A reduced JPEG's crop may move by a pixel, and neighbours here differ by about two levels."""
    random, exif = np.random.default_rng(0), Image.Exif()
    for index in range(16):
        smooth = Image.fromarray(random.integers(0, 255, (3, 4, 3), dtype="uint8")).resize(
            (803, 601)
        )
        exif[0x0112] = index // 2 + 1  # every orientation
        put(tmp_path / "ab"[index % 2] / f"{index}.jpg", saved(smooth, form, exif=exif))
    options = {"image_size": 128, "batch_size": 14, "augment": Augmentation(crop="resized")}
    exact, fast = (opened("folder", tmp_path, fast_decode=f, **options) for f in (False, True))
    ours, expected = (next(iter(data.train_dataloader())).images for data in (fast, exact))
    errors = (ours.float() - expected).abs().mean(dim=(1, 2, 3))
    assert 0 < errors.max() < tolerance
    assert torch.equal(*(finished(d, d.val_dataloader())[0][0] for d in (fast, exact)))


def test_a_jpeg_is_reduced_only_as_far_as_its_crop_allows(tmp_path):
    images = ImageFiles([put(tmp_path / "a.jpg", saved(Image.new("RGB", (800, 640)), "JPEG"))])
    for side, left in (99, 99), (100, 50), (240, 60), (640, 80):
        assert images.open_part(0, lambda _, s=side: (0, 0, s, s), 50).size == (left, left)


def test_a_pipe_named_like_an_image_is_refused(tmp_path):
    os.mkfifo(write_scans(tmp_path, "uint8") / "dim/pipe.png")
    with pytest.raises(InputError, match=r"pipe\.png: is a pipe"):
        opened("folder", tmp_path)
