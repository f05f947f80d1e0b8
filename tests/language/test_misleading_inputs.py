"""Networks and files that would give a fine loss that means nothing."""

import json
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from lightning import Trainer
from torch import nn

import orthores
from orthores.cli import main
from orthores.errors import InputError
from orthores.policies import Orthogonal
from orthores.training import LanguageModel
from tests.commands import fit, refusal
from tests.language.samples import TINY, opened, prose

PLAIN = [flag for flag in TINY if not flag.startswith("--model.")]


class ReadsAhead(nn.Module):
    def __init__(self, vocab_size: int, tokens_first: bool = False):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.mix, self.tokens_first = nn.Linear(8, 8), tokens_first
        nn.init.zeros_(self.mix.weight)  # which hides the leak until it has trained

    def forward(self, ids):
        x = self.embed(ids)
        logits = self.head(x + self.mix(x.flip(1)))
        return logits.transpose(0, 1) if self.tokens_first else logits


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("tokens_first", "message"), [("false", "see later ones"), ("true", "must give logits")]
)
def test_a_network_that_cheats_is_stopped(tmp_path, capsys, tokens_first, message):
    options = [f"--model.arch={__name__}.ReadsAhead", f"--model.tokens_first={tokens_first}"]
    options += ["--data.batch_size=4", f"--run_dir={tmp_path}"]
    assert message in refusal(capsys, "fit", *PLAIN, *options)


def test_token_files_that_would_be_misread_are_refused(tmp_path):
    np.arange(1, 200, dtype="<u4").tofile(tmp_path / "train.bin")
    with pytest.raises(orthores.InputError, match=r"train\.bin: every second token is 0"):
        opened("tokens", tmp_path, vocab_size=256)
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 2, "itos": ["a", "b"]}))
    with pytest.raises(orthores.InputError, match=r"meta\.pkl says"):
        opened("tokens", tmp_path, tokenizer="bytes")


def test_using_a_checkpoint_on_other_text_or_under_other_options(tmp_path, capsys):
    (tmp_path / "a.txt").write_text(prose())
    (tmp_path / "b.txt").write_text("abcdefgh" * 100 + "i")
    options = [*TINY, "--data.name=text", f"--data.root={tmp_path}/a.txt", "--model.tie_head=false"]
    fit(tmp_path / "run", *options)
    last = tmp_path / "run/checkpoints/last.ckpt"
    capsys.readouterr()
    assert main(["validate", f"--ckpt_path={last}", f"--data.root={tmp_path}/b.txt"]) == 0
    assert capsys.readouterr().out.split("val_samples")[1].split()[0] == "100"

    again = ["fit", *options, f"--init_from={last}", f"--run_dir={tmp_path}/next"]
    assert "text that is also trained on" in refusal(capsys, *again, "--data.val_fraction=0.5")
    assert "ties head.weight" in refusal(capsys, *again, "--model.tie_head=true")


def test_fewer_layers_of_a_model_that_lists_their_types(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "vocab_size": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 3}
    config = {"model_type": "qwen3", "layer_types": ["full_attention"] * 3, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    net = orthores.create_model(f"hf/{tmp_path}", config={"num_hidden_layers": 2})
    assert len(orthores.find_sites(net)) == 4


@pytest.mark.parametrize(
    ("precision", "leak", "is_refused"),
    [("32-true", 2e-3, True), ("bf16-mixed", 2e-3, False), ("bf16-mixed", 3e-2, True)],
)
def test_a_sharded_network_may_round_as_its_precision_does(
    monkeypatch, precision, leak, is_refused
):
    task = LanguageModel(orthores.create_model("gpt_nano", vocab_size=4, context=2, depth=1))
    task.trainer = Trainer(precision=precision, accelerator="cpu", barebones=True)
    monkeypatch.setattr("orthores.training.language.is_sharded", lambda net: True)
    task.forward = lambda ids: 1 + leak * ids.flip(1)[..., None].float()
    with pytest.raises(orthores.InputError, match="later") if is_refused else nullcontext():
        task._require_causal(torch.tensor([[0, 1]]))


def test_a_folder_that_was_saved_under_a_rule_is_not_read_as_linear(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    orthores.retrofit(model, Orthogonal(), torch.arange(8)[None]).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="belong to the rule"):
        orthores.create_model(f"hf/{tmp_path}", pretrained=True)
