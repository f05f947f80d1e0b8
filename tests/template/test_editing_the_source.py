"""Edits under src/, made in a copy of the package and run in a real process."""

import importlib
import shutil
import sys

import pytest
import torch

from orthores.models import ViT
from orthores.policies import Orthogonal
from tests.commands import ROOT, VIT, forked, status_of


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "src/orthores", tmp_path / "src/orthores")
    return tmp_path


def edit(copy, name, old, new):
    path = copy / "src/orthores" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def main_of(copy, args):
    """The libraries stay imported, and the package is imported anew from the copy."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "orthores"]:
        del sys.modules[name]
    sys.path.insert(0, str(copy / "src"))
    sys.stdout = sys.stderr = (copy / "log").open("w", buffering=1)
    importlib.import_module("orthores.cli").main(args)


def fit_in(copy, *args):
    command = ["fit", *VIT, f"--trainer.default_root_dir={copy}/runs", *args]
    assert status_of(forked(main_of, copy, command)) == 0
    return (copy / "log").read_text()


def test_a_new_option_renames_no_run_and_edits_are_named(copy):
    assert "done:" in fit_in(copy)
    edit(
        copy,
        "models/vit.py",
        "        heads: int,\n        policy",
        "        heads: int,\n        head_bias: bool = True,\n        policy",
    )
    edit(
        copy,
        "models/vit.py",
        "nn.Linear(width, num_classes)",
        "nn.Linear(width, num_classes, head_bias)",
    )
    used = "residual/projection.py", "training/classification.py", "data/images/augment/mixing.py"
    for name in *used, "models/resnet.py":
        with (copy / "src/orthores" / name).open("a") as file:
            file.write("EDITED = True\n")

    (first,) = (copy / "runs").iterdir()
    output = fit_in(copy)
    assert "a new version" in output and f"{first.name}-code-" in output
    assert all(f"orthores/{name}" in output for name in (*used, "models/vit.py"))
    assert "resnet.py" not in output
    output = fit_in(copy, "--model.head_bias=false")
    assert "done:" in output and first.name not in output

    # A changed default keeps the folder's name, so the run in it must not pass for the new one.
    edit(copy, "models/vit.py", 'pool: Literal["token", "mean"] = "token"', 'pool: str = "mean"')
    assert "a new version" in fit_in(copy)
    message = fit_in(copy, f"--run_dir={first}", "--new_if_edited=false")
    assert 'model.pool: "token" -> "mean"' in message


EDITS = {
    "the head reads the mean": ("x[:, 0] if", "x.mean(1) if"),
    "a branch mixes tokens": ("self.mlp(h)", "self.mlp(h + h.mean(1, keepdim=True))"),
    "a branch needs the patches": ("self.mlp(h)", "self.mlp(h * h[:, 1, None])"),
    "a branch is halved": ("self.mlp(h)", "self.mlp(h) / 2"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_to_the_vit_holds_in_the_last_block(name):
    source = (ROOT / "src/orthores/models/vit.py").read_text()
    assert source.count(EDITS[name][0]) == 1
    at_zero = "nn.init.zeros_(self.head.weight)"  # which must not hide the edit
    edited = source.replace(*EDITS[name]).replace(
        'if init != "default":', f"{at_zero}\n        if False:"
    )
    exec(edited, module := {})
    sizes = {"num_classes": 3, "image_size": 8, "width": 8, "depth": 1, "heads": 2}
    net, images = module["ViT"](**sizes, policy=Orthogonal()), torch.randn(2, 3, 8, 8)
    net.head.reset_parameters()
    with net.blocks[-1].register_forward_hook(lambda *args: None):
        expected = net(images)
    torch.testing.assert_close(net(images), expected)
    stock = ViT(**sizes, policy=Orthogonal())
    stock.load_state_dict(net.state_dict())
    assert not torch.allclose(stock(images), expected)
