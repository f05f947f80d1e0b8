"""Language models through the command line."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

import orthores
from orthores.cli import main
from orthores.errors import InputError
from orthores.policies import Linear
from orthores.storage.files import with_checksum
from orthores.training import LanguageModel
from tests.commands import (
    ROOT,
    assert_same_run,
    board_of,
    fit,
    last,
    output,
    refusal,
    result_of,
    srun,
    start,
    status_of,
)
from tests.language.samples import STOCK, TINY, nats_of, prose, write_tokenizer
from tests.runs.mishaps import FLAG
from tests.tiny import tiny_gpt, token_ids

TEXT = prose(120)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_text(TEXT, "utf-8")
    return [*TINY, "--data.name=text", f"--data.root={path}", "--data.tokenizer=characters"]


@pytest.fixture(scope="module")
def run(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(folder, *text)
    return folder


def assert_scores(folder):
    held_out, alphabet = TEXT[int(0.9 * len(TEXT)) :], sorted(set(TEXT))
    nats = nats_of(orthores.load(last(folder)), [alphabet.index(c) for c in held_out])
    expected = {
        "val_loss": nats.mean(),
        "val_perplexity": math.exp(nats.mean()),
        "val_bits_per_byte": nats.sum() / math.log(2) / len(held_out[1:].encode()),
    }
    assert len(nats) % 8 and len(held_out.encode()) > len(held_out)
    assert {name: result_of(folder)[name] for name in expected} == pytest.approx(expected, rel=1e-6)


def test_the_scores_are_those_of_the_whole_held_out_text(run, tmp_path):
    assert_scores(run)
    tags = {"val/loss", "val/perplexity", "val/bits_per_byte", "train/tokens_per_second"}
    assert tags | {"cos/blocks.1.mlp"} <= board_of(run).keys()
    assert main(["report", str(run), f"--out={tmp_path}"]) == 0
    page = (tmp_path / "index.html").read_text("utf-8")
    assert all(name in page for name in ("perplexity", "bits per byte", "Tokens/s"))
    figures = {path.stem for path in tmp_path.glob("*.png")}
    assert {"figure3", "first_token", "gradients"} <= figures


def test_a_killed_run_resumes_exactly(text, tmp_path):
    options = [*text, FLAG, "--model.dropout=0.1", "--trainer.limit_train_batches=3"]
    command = ["fit", *options, "--run_dir", tmp_path / "killed"]
    assert status_of(start(*command, MISHAP="step 5 SIGKILL")) == -9
    assert result_of(tmp_path / "killed")["steps"] == 4
    for name in "killed", "unbroken":
        fit(tmp_path / name, *options)
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


def test_two_ranks_resume_exactly_and_count_each_target_once(text, tmp_path):
    command = ["fit", *text, FLAG, "--model.dropout=0.1", "--data.max_device_batch=2", "--run_dir"]
    assert srun(*command, tmp_path / "killed", MISHAP="step 6 SIGKILL 0")[0] == -9
    for name in "killed", "unbroken":
        assert srun(*command, tmp_path / name) == [0, 0]
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")
    assert_scores(tmp_path / "killed")


@pytest.mark.parametrize("random", [True, False])
def test_counting_is_learned_and_random_tokens_are_not(tmp_path, capsys, random):
    ids = np.random.default_rng(0).integers(16, size=9000) if random else np.arange(9000) % 16
    ids.astype("<u2").tofile(tmp_path / "train.bin")
    options = ["--data.name=tokens", f"--data.root={tmp_path}", "--data.vocab_size=16"]
    longer = ["--trainer.max_steps=60", "--trainer.val_check_interval=60", "--optimizer.lr=2e-2"]
    result = fit(tmp_path / "run", *TINY, *options, *longer, "--stream.enabled=false")
    assert result["val_loss"] > math.log(16) - 0.01 if random else result["val_loss"] < 0.5
    assert "val_bits_per_byte" not in result
    assert "--tokenizer" in refusal(capsys, "generate", "--ckpt_path", last(tmp_path / "run"))


def test_an_export_generates_what_its_checkpoint_does(run, tmp_path, capsys):
    output(capsys, "export", "--ckpt_path", last(run), "--out", tmp_path)
    command = ["generate", "--prompt=the naïve", "--max_tokens=12", "--ckpt_path"]
    sample = output(capsys, *command, last(run))
    assert (
        output(capsys, *command, tmp_path)
        == sample
        != output(capsys, *command, tmp_path, "--seed=1")
    )

    net, alphabet, greedy = orthores.load(tmp_path), sorted(set(TEXT)), "the naïve"
    for _ in range(12):
        ids = torch.tensor([[alphabet.index(character) for character in greedy[-8:]]])
        greedy += alphabet[net(ids)[0, -1].argmax()]
    for flag in "--temperature=0", "--top_k=1", "--temperature=1e-9":
        assert output(capsys, *command, tmp_path, flag) == greedy + "\n"
    assert "'Z' is not among" in refusal(capsys, *command, tmp_path, "--prompt=Z")


def test_a_changed_vocabulary_in_an_export_is_noticed(run, tmp_path):
    orthores.save(orthores.load(last(run)), tmp_path)
    description = tmp_path / "orthores.json"
    description.write_bytes(description.read_bytes().replace(b"abc", b"acb"))
    with pytest.raises(InputError, match="checksum does not match"):
        orthores.load(tmp_path)


def test_generate_refuses_a_classifier(capsys):
    export = ROOT / "tests/samples/export_v1"
    assert "is not a language model" in refusal(capsys, "generate", "--ckpt_path", export)


def test_other_text_is_scored_in_the_models_vocabulary(run, tmp_path, capsys):
    (tmp_path / "train.txt").write_text("the the the")
    (tmp_path / "test.txt").write_text("turns slowly")
    shown = output(capsys, "test", "--ckpt_path", last(run), "--data.root", tmp_path)
    ids = [sorted(set(TEXT)).index(character) for character in "turns slowly"]
    loss = float(shown.split("test_loss")[1].split()[0])
    assert loss == pytest.approx(nats_of(orthores.load(last(run)), ids).mean(), abs=1e-5)


def test_weights_are_never_used_on_tokens_they_would_misread(run, text, tmp_path, capsys):
    validate = ["validate", "--ckpt_path", last(run)]
    assert "would misread" in refusal(capsys, *validate, "--data.tokenizer=bytes")
    assert "trained on" in refusal(capsys, *validate, "--data.val_fraction=0.5")
    (tmp_path / "a.txt").write_text(TEXT.replace("a", "Z"), "utf-8")
    other = [f"--data.root={tmp_path / 'a.txt'}"]
    assert "a.txt: 'Z' is not among" in refusal(capsys, *validate, *other)
    warm = ["fit", *text, *other, "--init_from", last(run), "--run_dir", tmp_path / "run"]
    assert "would misread" in refusal(capsys, *warm)


def test_a_model_of_padded_bare_ids_is_scored_on_text_once_its_tokenizer_is_named(tmp_path, capsys):
    np.frombuffer(TEXT.encode(), "u1").astype("<u2").tofile(tmp_path / "train.bin")
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    options = ["--data.name=tokens", f"--data.root={tmp_path}", "--data.vocab_size=320"]
    result = fit(tmp_path / "run", *TINY, *options)
    validate = ["validate", "--ckpt_path", last(tmp_path / "run"), "--data.name=text"]
    assert "trained on bare token ids" in refusal(capsys, *validate)
    shown = output(capsys, *validate, "--data.tokenizer=bytes")
    assert f"{result['val_loss']:.6f}" in shown and "val_bits_per_byte" in shown
    sample = ["generate", "--ckpt_path", last(tmp_path / "run"), "--tokenizer=bytes"]
    assert output(capsys, *sample, "--prompt=the", "--max_tokens=40").startswith("the")


def test_the_python_example_of_the_docs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page, names = (ROOT / "docs/language.md").read_text("utf-8"), {}
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["task"].last_scores["bits_per_byte"] < 8
    names["trainer"].save_checkpoint("own.ckpt")
    assert (
        output(capsys, "generate", "--ckpt_path=own.ckpt", "--max_tokens=2", "--prompt=a")[0] == "a"
    )
    shown = output(
        capsys,
        "validate",
        "--ckpt_path=own.ckpt",
        "--data.name=python_docs",
        "--data.context=32",
        "--data.val_tokens=1000",
    )
    assert f"{names['task'].last_scores['loss']:.4f}"[:-1] in shown


@pytest.mark.parametrize("name", ["gpt_shakespeare_cpu", "gpt_shakespeare", "gpt2_124m"])
def test_the_recipes_are_nanogpts(name, tmp_path, capsys):
    np.zeros(600_000, "<u2").tofile(tmp_path / "train.bin")
    root = ["--data.root", tmp_path] if name == "gpt2_124m" else []
    shown = output(capsys, "describe", f"--config=configs/recipes/{name}.yaml", *root)
    parameters = {
        "gpt_shakespeare_cpu": "804,096",
        "gpt_shakespeare": "10,745,088",
        "gpt2_124m": "124,373,760",
    }
    assert parameters[name] in shown


# transformers' models, from a folder that stands in for the Hub.


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "hub"
    size = len(write_tokenizer(folder))
    config = transformers.GPT2Config(vocab_size=size + 3, n_positions=16, n_embd=16, n_layer=2)
    config.update({"n_head": 2, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3})
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    rows = [json.dumps({"text": prose(9, seed)}) for seed in range(30)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    return folder


def test_a_pretrained_model_trains_with_its_tokenizer_and_outlives_its_source(
    hub, tmp_path, capsys
):
    stock = transformers.AutoModelForCausalLM.from_pretrained(hub)
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub)
    options = [*STOCK, f"--model.arch=hf/{hub}", f"--data.root={tmp_path / 'a.jsonl'}"]
    options += ["--model.pretrained=true", "--model.policy=Linear", "--model.checkpointing=true"]
    result = fit(tmp_path / "run", *options)
    assert main(["fit", *options, "--data.tokenizer=bytes", f"--run_dir={tmp_path / 'no'}"]) == 2
    assert "would misread" in capsys.readouterr().err
    fresh = orthores.create_model(f"hf/{hub}", pretrained=True, policy=Linear())
    ids = np.concatenate([[*tokenizer.encode(prose(9, seed)), 0] for seed in range(30)])[:-1]
    ids = ids[int(0.9 * len(ids)) :].tolist()
    np.testing.assert_allclose(nats_of(fresh, ids), nats_of(stock, ids), atol=1e-5)

    shutil.rmtree(hub)
    output(capsys, "export", "--ckpt_path", last(tmp_path / "run"), "--out", tmp_path / "export")
    nats = nats_of(orthores.load(tmp_path / "export"), ids)
    assert result["val_loss"] == pytest.approx(nats.mean(), rel=1e-5)
    assert result["val_loss"] < nats_of(stock, ids).mean() - 0.1
    text_bytes = sum(
        len(token) for token in tokenizer.convert_ids_to_tokens([i for i in ids[1:] if i])
    )
    bits = nats[np.array(ids[1:]) != 0].sum() / math.log(2) / text_bytes
    assert result["val_bits_per_byte"] == pytest.approx(bits, rel=1e-5)
    sample = ["generate", "--ckpt_path", tmp_path / "export", "--prompt=the", "--max_tokens=20"]
    assert output(capsys, *sample).startswith("the")
    shown = output(capsys, "validate", "--ckpt_path", last(tmp_path / "run"))
    assert f"{result['val_loss']:.4f}"[:-1] in shown

    description = json.loads((tmp_path / "export/orthores.json").read_text("utf-8"))
    description["architecture"]["config"] = None
    (tmp_path / "export/orthores.json").write_text(json.dumps(with_checksum(description)))
    with pytest.raises(InputError, match="never downloaded"):
        orthores.load(tmp_path / "export")


def test_a_model_from_its_config_takes_the_datas_vocabulary(hub, tmp_path):
    (hub / "model.safetensors").unlink()
    options = [f"--model.arch=hf/{hub}", "--model.config={num_hidden_layers: 1}"]
    data = [f"--data.root={tmp_path / 'a.jsonl'}", "--data.tokenizer=bytes"]
    assert list(fit(tmp_path / "run", *STOCK, *options, *data)["sites"]) == [
        "blocks.0.attn",
        "blocks.0.mlp",
    ]
    assert orthores.load(last(tmp_path / "run")).lm_head.out_features == 256


def test_pretrained_weights_under_another_function_get_a_warning(hub):
    with pytest.warns(UserWarning, match="Fade"):
        orthores.create_model(f"hf/{hub}", pretrained=True)


def test_no_pickle_is_loaded_and_no_remote_code_is_run(hub):
    with pytest.raises(InputError, match="at most 16 tokens"):
        orthores.create_model(f"hf/{hub}", context=17)
    with pytest.raises(InputError, match="no entry n_layers"):
        orthores.create_model(f"hf/{hub}", config={"n_layers": 1})
    weights = transformers.AutoModelForCausalLM.from_pretrained(hub).state_dict()
    torch.save(weights, hub / "pytorch_model.bin")
    (hub / "model.safetensors").rename(hub / "aside")
    with pytest.raises(InputError, match="safetensors"):
        orthores.create_model(f"hf/{hub}", pretrained=True)
    (hub / "own.py").write_text(f"open({str(hub / 'ran')!r}, 'w')")
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (hub / "config.json").write_text(json.dumps(own))
    with pytest.raises(InputError, match="custom code"):
        orthores.create_model(f"hf/{hub}")
    assert not (hub / "ran").exists()


def test_the_loss_is_float32_whatever_the_logits_are():
    task = LanguageModel(tiny_gpt(Linear()).bfloat16())
    ids = token_ids()
    logits = task(ids).double()
    exact = -logits.log_softmax(-1).gather(-1, ids[..., None]).sum((1, 2))
    torch.testing.assert_close(task.evaluate((ids, ids))["nats"], exact.float())
