"""A model from transformers reads, writes and loads as it does there."""

import json

import pytest
import torch
import transformers
from tokenizers import normalizers

import orthores
from orthores.compat import watching_operations
from orthores.training import LanguageModel
from tests.commands import fit, last, output
from tests.language.samples import (
    STOCK,
    ids_of,
    nats_of,
    opened,
    printed,
    write_byte_tokenizer,
    write_llama,
    write_mixtral,
)

TEXT = "The ferry left the quay at dawn, and the gulls went after it.\n" * 12
FROZEN = "--optimizer.lr=1e-12", "--schedule.final_lr=0", "--trainer.max_steps=4"


def fit_stock(folder, *args):
    (folder / "a.txt").write_text(TEXT)
    model = f"--model.arch=hf/{folder / 'hub'}", "--model.pretrained=true", "--model.policy=Linear"
    return fit(folder / "run", *STOCK, *model, f"--data.root={folder / 'a.txt'}", *args)


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    tokenizer = write_byte_tokenizer(folder / "hub", starts=True)
    stock = write_llama(folder / "hub")
    return folder, tokenizer, stock, fit_stock(folder, *FROZEN)


def test_each_window_starts_with_the_tokenizers_first_token(frozen):
    _, tokenizer, stock, result = frozen
    ids = tokenizer.encode(TEXT)
    held_out = ids[int(0.9 * len(ids)) :]
    expected = nats_of(stock, held_out, start=tokenizer.bos_token_id).mean()
    assert result["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert abs(expected - nats_of(stock, held_out).mean()) > 0.01


def test_each_document_starts_with_it(tmp_path):
    tokenizer = write_byte_tokenizer(tmp_path / "hub", starts=True)
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": t}) + "\n" for t in (TEXT, TEXT[::-1]))
    )
    data = opened("text", tmp_path / "a.jsonl", tokenizer=str(tmp_path / "hub"))
    first, second = map(tokenizer.encode, (TEXT, TEXT[::-1]))
    assert ids_of(data) == [*first, tokenizer.eos_token_id, *second]
    assert data.batch_reader("train")[torch.arange(5).numpy()][0][:, 0].tolist() == [256] * 5


def test_greedy_text_is_transformers_own(frozen, capsys):
    folder, tokenizer, stock, _ = frozen
    ids = tokenizer("The ferry", return_tensors="pt").input_ids
    texts = [
        tokenizer.decode(stock.generate(given, max_new_tokens=20)[0], skip_special_tokens=True)
        for given in (ids, ids[:, 1:])
    ]
    command = "generate", "--ckpt_path", last(folder / "run"), "--prompt=The ferry"
    assert output(capsys, *command, "--temperature=0", "--max_tokens=20") == texts[0] + "\n"
    assert texts[0] != texts[1]


def test_it_stops_at_any_of_the_generation_configs_tokens(tmp_path, capsys):
    tokenizer, stock = write_byte_tokenizer(tmp_path / "hub"), write_llama(tmp_path / "hub")
    ids = tokenizer("The", return_tensors="pt").input_ids
    stock.generation_config.eos_token_id = [
        257,
        stock.generate(ids, max_new_tokens=5)[0, -1].item(),
    ]
    stock.save_pretrained(tmp_path / "hub")
    expected = stock.generate(ids, max_new_tokens=20)[0]
    fit_stock(tmp_path, *FROZEN)
    command = "generate", "--ckpt_path", last(tmp_path / "run"), "--prompt=The", "--temperature=0"
    assert output(capsys, *command) == tokenizer.decode(expected) + "\n"
    assert len(expected) <= 8


def test_a_loaded_model_has_its_cache(frozen, tmp_path, capsys):
    output(capsys, "export", "--ckpt_path", last(frozen[0] / "run"), "--out", tmp_path)
    model = orthores.load(tmp_path)
    assert model.generation_config.use_cache and model.config.use_cache


def test_a_head_that_trained_untied_stays_untied(tmp_path, capsys):
    write_byte_tokenizer(tmp_path / "hub"), write_llama(tmp_path / "hub")
    config = tmp_path / "hub/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    result = fit_stock(tmp_path)
    shown = output(capsys, "validate", "--ckpt_path", last(tmp_path / "run"))
    assert printed(shown, "val_loss") == pytest.approx(result["val_loss"], abs=1e-5)
    model = orthores.load(last(tmp_path / "run"))
    assert not model.lm_head.weight.equal(model.model.embed_tokens.weight)


def test_experts_get_their_balancing_loss_in_training_alone():
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(
        **sizes, output_router_logits=True, router_aux_loss_coef=3.0
    )
    stock, ids = transformers.MixtralForCausalLM(config).eval(), torch.arange(18).view(2, 9)
    inputs, targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
    found = stock(inputs)
    plain = torch.nn.functional.cross_entropy(found.logits.flatten(0, 1), targets.flatten())
    task = LanguageModel(orthores.retrofit(stock, orthores.policies.Linear(), inputs))
    torch.testing.assert_close(task.loss((inputs, targets)), plain + 3 * found.aux_loss)
    torch.testing.assert_close(task.evaluate((inputs, targets))["nats"].sum() / 16, plain)


def experts(folder, **options):
    write_mixtral(folder)
    return orthores.create_model(f"hf/{folder}", policy=orthores.policies.Linear(), **options)


IDS = torch.arange(16).view(2, 8)


@pytest.mark.parametrize(
    ("options", "weight"),
    [
        ({}, 0.001),
        ({"config": {"output_router_logits": False}}, 0),
        ({"pretrained": True}, 0),
        ({"pretrained": True, "config": {"output_router_logits": True}}, 0.001),
    ],
)
def test_experts_from_scratch_are_balanced_unless_that_is_turned_off(tmp_path, options, weight):
    net = experts(tmp_path, **options)
    found = net(IDS, output_router_logits=True)
    plain = torch.nn.functional.cross_entropy(found.logits.flatten(0, 1), IDS.flatten())
    torch.testing.assert_close(LanguageModel(net).loss((IDS, IDS)), plain + weight * found.aux_loss)


def test_experts_that_have_no_balancing_loss_do_not_train_from_scratch():
    sizes = {"vocab_size": 16, "hidden_size": 16, "moe_intermediate_size": 8, "head_dim": 8}
    sizes |= {"num_hidden_layers": 2, "intermediate_size": 8, "n_routed_experts": 8}
    stock = transformers.Glm4MoeForCausalLM(transformers.Glm4MoeConfig(**sizes))
    with pytest.raises(orthores.InputError, match="no balancing loss"):
        LanguageModel(stock).loss((IDS, IDS))


def test_experts_follow_autocast(tmp_path):
    def note(operation, args, kwargs, result):
        if "grouped_mm" in str(operation):
            dtypes.append(result.dtype)

    net, ids, dtypes = experts(tmp_path), torch.arange(200).view(2, 100), []
    weight = net.model.layers[0].mlp.experts.down_proj
    (exact,) = torch.autograd.grad(net(ids, labels=ids).loss, weight)
    with torch.autocast("cpu", torch.bfloat16), watching_operations(note):
        loss = net(ids, labels=ids).loss
    (rounded,) = torch.autograd.grad(loss, weight)
    assert dtypes == [torch.bfloat16] * 2
    assert (rounded - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize(
    ("options", "text", "is_scored"),
    [
        ({}, TEXT, True),
        ({"unk_token": "<unk>"}, "The <unk> left. " * 40, False),
        ({}, "The </s> left. " * 40, False),
        ({"normalizer": normalizers.Lowercase()}, TEXT, False),
        ({"normalizer": normalizers.NFKC()}, "ﬁne ﬂour " * 40, False),
        ({"normalizer": normalizers.NFKC()}, TEXT, True),
    ],
)
def test_bytes_are_those_of_the_text_or_are_not_counted(tmp_path, options, text, is_scored):
    write_byte_tokenizer(tmp_path / "hub", starts=True, **options)
    (tmp_path / "text").mkdir()
    (tmp_path / "text/train.txt").write_text(TEXT[::-1])
    (tmp_path / "text/val.txt").write_text(text, "utf-8")
    data = opened("text", tmp_path / "text", tokenizer=str(tmp_path / "hub"))
    windows = data.batch_reader("val")
    counts = windows[torch.arange(len(windows)).numpy()][2:]
    assert [count.sum() for count in counts] == [len(text.encode())] * is_scored
