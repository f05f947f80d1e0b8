"""The manual's commands and programs that test_docs.py does not follow as a tutorial."""

import sys
from functools import partial
from pathlib import Path

import pytest
import timm
import torch

from orthores.cli import main
from orthores.config.layers import read_arguments
from orthores.runs.configuring import read_config
from tests.commands import VIT, fit, result_of
from tests.data.layouts import make_sample, png, put, write_class_folders
from tests.language.samples import prose
from tests.studies.tiny import TINY, fit_in_this_process
from tests.test_docs import PAGES, blocks, commands

# These need a download, a cluster or a checkpoint that the page does not train.
NOT_RUN = ("configs/recipes/", "hf/", "hub/", "timm/", "DIR", "NAME", "lm-eval")
SHORTER = ["--trainer.max_steps=2", "--trainer.val_check_interval=2", "--trainer.accelerator=cpu"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def commands_of(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", "")
    ours = (line for line in text.splitlines() if line.startswith("python train.py "))
    return commands("\n".join(ours))


@pytest.mark.parametrize(
    "page", ["baselines", "language", "method", "optimizers", "policies", "runs", "scoring"]
)
def test_a_page_is_followed_with_shorter_runs(page):
    Path("book.txt").write_text(prose(3000))
    runnable = [
        command
        for command in commands_of(f"{page}.md")
        if not any(word.startswith(NOT_RUN) for word in command)
    ]
    for command in runnable:
        assert main([*command, *SHORTER] if command[0] == "fit" else command) == 0, command
    assert {result_of(run)["status"] for run in Path("runs").iterdir()} == {"done"}


def test_each_recipe_takes_the_flags_that_the_manual_gives_it():
    with_recipes = [
        command[1:]
        for page in PAGES
        for command in commands_of(page)
        if command[0] in ("fit", "describe") and "configs/recipes/" in command[2]
    ]
    assert with_recipes
    for flags in with_recipes:
        config = read_config(read_arguments(flags))
        assert all(config.sets(flag[2:]) for flag in flags[::2] if flag != "--config")


def test_a_folder_of_images():
    write_class_folders(Path("pets"), make_sample("cifar10"))
    check, train = commands_of("data.md")
    assert main(check) == 0
    assert main([*train, *TINY[2:], "--model.arch=vit_nano", "--data.batch_size=8"]) == 0


def test_an_image_set_of_your_own():
    Path("galaxies.py").write_text(blocks("data.md", "python")[0])
    for split, count in ("train", 16), ("val", 6):
        names = [f"{split}{index}.png" for index in range(count)]
        for name in names:
            put(Path("sky", name), png(torch.randint(256, (8, 8, 3), dtype=torch.uint8).numpy()))
        rows = [f"{name},{'ab'[index % 2]}" for index, name in enumerate(names)]
        Path(f"sky/{split}.csv").write_text("\n".join(["file,class", *rows]))
    flags = [flag for flag in VIT if "subset" not in flag]
    result = fit(Path("run"), *flags, "--data.name=galaxies.Galaxies", "--data.root=sky")
    assert result["val_samples"] == 6


def test_exporting():
    pytest.importorskip("onnxruntime")
    fit(Path("runs/NAME"), *VIT)
    assert [main(command) for command in commands_of("export.md")] == [0]
    names = {"images": torch.randn(3, 3, 8, 8)}
    exec("\n".join(blocks("export.md", "python")), names)
    expected = names["net"](names["images"])
    torch.testing.assert_close(torch.tensor(names["logits"]), expected, rtol=0, atol=1e-4)


def test_a_sweep_is_inspected_and_read_from_python(monkeypatch):
    monkeypatch.setattr("orthores.cli.sweep.run_locally", fit_in_this_process)
    monkeypatch.setattr("orthores.cli.sweep.report_on", lambda folder: None)
    assert main([*commands_of("reproduce.md")[0], *TINY, "--seeds", "0"]) == 0
    assert main(commands_of("inspect.md")[0]) == 0
    exec(blocks("reports.md", "python")[0], {})
    assert Path("runs/figures/index.html").exists() and Path("depth.pdf").exists()


def test_retrofitting_a_model_of_timm(monkeypatch):
    untrained = partial(timm.create_model, pretrained=False)
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: untrained(name))
    names = {}
    exec(blocks("retrofit.md", "python")[0], names)
    assert len(names["orthores"].find_sites(names["model"])) == 8
