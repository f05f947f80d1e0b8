"""`hub/NAME`, on local folders in the Hub's layout, since the tests have no network."""

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow.parquet import write_table

from orthores.data import create_datamodule
from orthores.errors import InputError
from orthores.formats.text import token_cache
from tests.commands import VIT, checkpoint_of, fit, last, output, refusal
from tests.data.reading import identities, opened
from tests.language import samples
from tests.language.samples import TINY, ids_of, printed, prose, text_of

datasets = pytest.importorskip("datasets")

ROWS = [prose(40, seed) for seed in range(400)]
CARD = """---
configs:
- config_name: small
  data_files: [{split: train, path: small/a.parquet}, {split: dev, path: small/b.parquet},
               {split: extra, path: small/c.parquet}]
- config_name: large
  data_files: [{split: train, path: large/*}]
---
"""


@pytest.fixture(autouse=True)
def _private_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    write_table(pa.table({"body": rows}), path)


@pytest.fixture
def corpus(tmp_path):
    parts = {"small/a": ROWS[:9], "small/b": ROWS[9:12], "small/c": ROWS[12:14], "large/0": ROWS}
    for name, rows in parts.items():
        write_rows(tmp_path / f"corpus/{name}.parquet", rows)
    (tmp_path / "corpus/README.md").write_text(CARD)
    return tmp_path / "corpus"


def hub_text(corpus, **options):
    data = create_datamodule(f"hub/{corpus}", **{"column": "body", "context": 8} | options)
    return data, data.open_splits()


@pytest.mark.parametrize("options", [{}, {"streaming": True, "max_tokens": 10**6}])
def test_text_with_its_config_splits_and_column(corpus, options):
    data, summary = hub_text(corpus, config="small", **options)
    assert [text_of(data, split) for split in ("train", "val")] == [
        "\n\n".join(rows) for rows in (ROWS[:9], ROWS[9:12])
    ]
    assert "left out: extra" in summary.notes
    data, _ = hub_text(corpus, config="small", splits={"train": "dev", "val": "extra"}, **options)
    assert text_of(data, "val") == "\n\n".join(ROWS[12:14])


def test_it_has_the_tokens_of_the_same_files_and_follows_their_changes(corpus):
    for rows in ROWS, ROWS[:50]:
        write_rows(corpus / "large/0.parquet", rows)
        local = samples.opened("text", corpus / "large", column="body")
        assert ids_of(hub_text(corpus, config="large")[0]) == ids_of(local)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"small.*large.*data\.config"),
        ({"config": "small", "column": "text"}, r"has no column 'text', only \['body'\]"),
        ({"config": "small", "splits": {"train": "all"}}, "has the splits train, dev, extra"),
        ({"config": "small", "splits": {"train": "dev", "val": "dev"}}, "each at most once"),
        ({"config": "large", "streaming": True}, r"data\.max_tokens: .*trainer\.max_steps"),
    ],
)
def test_what_is_unclear_is_refused(corpus, options, message):
    with pytest.raises(InputError, match=message):
        hub_text(corpus, **options)


def test_a_stream_is_read_as_far_as_the_budget_goes(corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(token_cache, "_BATCH_CHARACTERS", 500)
    options = [*TINY, f"--data.name=hub/{corpus}", "--data.config=large", "--data.column=body"]
    options += ["--data.streaming=true", "--data.val_tokens=64", f"--data.cache_dir={tmp_path}/c"]
    short = fit(tmp_path / "short", *options)
    long = fit(tmp_path / "long", *options, "--budget.tokens_per_parameter=0.1")
    for name, result in ("short", short), ("long", long):
        assert result["settings"]["data.max_tokens"] == result["steps"] * 64 + 8
        assert result["val_samples"] == 8
        assert checkpoint_of(tmp_path / name)["orthores"]["progress"]["epoch"] == 0
    assert long["steps"] > short["steps"] and long["basis"] == short["basis"]
    read = max(path.stat().st_size for path in tmp_path.glob("c/text/*.tokens"))
    assert read < long["steps"] * 64 + 1000 < len("".join(ROWS)) / 10
    said = output(capsys, "validate", f"--ckpt_path={last(tmp_path / 'long')}")
    assert printed(said, "val_loss") == pytest.approx(long["val_loss"], abs=1e-5)
    again = ["fit", *options, "--budget.tokens_per_parameter=0.1", f"--run_dir={tmp_path}/long"]
    assert "already ended" in output(capsys, *again)
    assert "data.root is not an option" in refusal(capsys, *again, "--data.root=here")


def test_images_are_those_of_the_same_files_and_train(tmp_path, capsys):
    root, draw = tmp_path / "pets", np.random.default_rng(0)
    kinds = {"photo": datasets.Image(), "animal": datasets.ClassLabel(names=["dog", "cat"])}
    for split, labels in ("train", [0, 1] * 8), ("validation", [1, 0, 1]), ("test", [-1, -1]):
        photos = [Image.fromarray(draw.integers(256, size=(8, 8, 3), dtype="u1")) for _ in labels]
        part = {"photo": photos, "animal": labels}
        (root / "data").mkdir(parents=True, exist_ok=True)
        path = root / f"data/{split}-00000-of-00001.parquet"
        datasets.Dataset.from_dict(part, datasets.Features(kinds)).to_parquet(path)
    hub, local = (
        opened(name, place, label_column="animal")
        for name, place in ((f"hub/{root}", None), ("folder", root))
    )
    assert hub.classes == ["cat", "dog"]
    assert hub.notes == ["left out: the split test, which has no labels"]
    assert hub.fingerprint == local.fingerprint
    assert identities(hub.val_dataloader()) == identities(local.val_dataloader())

    command = [*VIT, f"--data.name=hub/{root}"]
    assert "data.label_column" in refusal(capsys, "check-data", *command)
    result = fit(tmp_path / "run", *command, "--data.label_column=animal", "--data.num_workers=1")
    said = output(capsys, "validate", f"--ckpt_path={last(tmp_path / 'run')}")
    assert printed(said, "val_loss") == pytest.approx(result["val_loss"], abs=1e-5)
