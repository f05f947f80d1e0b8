"""A rule through the tools that wrap, train and store a stock model."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from torchvision.models.feature_extraction import create_feature_extractor

import orthores
from orthores.huggingface import RuleCallback, load_rule, save_rule, unfreeze_rule
from orthores.policies import Fade, Linear, Orthogonal, ReZero, StreamScale, Switch
from tests.retrofitting.families import build, logits
from tests.tiny import tiny_gpt, token_ids

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|config file)")
LEARNED = StreamScale(Fade(share=1))
TEXTS = torch.randint(1, 50, (8, 6), generator=torch.Generator().manual_seed(0))


def llama():
    torch.manual_seed(0)
    return build("llama")[0]


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def loss(model):
    return model(TEXTS, labels=TEXTS).loss


def trainer_for(model, folder, callbacks=(), **options):
    options = {"max_steps": 4, "save_steps": 2, "logging_steps": 2, "learning_rate": 0.01} | options
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, use_cpu=True, disable_tqdm=True, **options
    )
    rows = [{"input_ids": text, "labels": text} for text in TEXTS]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=list(callbacks)
    )
    trainer.add_callback(RuleCallback(trainer))
    return trainer


def adapted(order):
    if order == "retrofit first":
        return unfreeze_rule(with_lora(orthores.retrofit(llama(), LEARNED, TEXTS)))
    return orthores.retrofit(with_lora(llama()), LEARNED, TEXTS)


@pytest.mark.filterwarnings("error:.*(rule|policy|frozen)")
@pytest.mark.parametrize("order", ["retrofit first", "PEFT first"])
def test_a_lora_run_reloads_and_resumes_with_its_learned_rule(tmp_path, order):
    model = adapted(order)
    trainer = trainer_for(model, tmp_path)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    assert all(site.update.alpha != 0 for site in orthores.find_sites(model))
    expected = loss(model.eval())

    reloaded = peft.PeftModel.from_pretrained(llama(), tmp_path / "final")
    assert not torch.isclose(loss(reloaded), expected)
    assert torch.equal(loss(load_rule(reloaded, tmp_path / "final")), expected)

    resumed = adapted(order)
    trainer_for(resumed, tmp_path).train(str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(loss(resumed.eval()), expected)


def test_the_callback_advances_the_rule_and_logs_the_stream(tmp_path):
    class Logger(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            seen.append(orthores.find_sites(model)[0].progress)

        def on_log(self, args, state, control, logs, **kwargs):
            logged.update(logs)

    seen, logged, model = [], {}, orthores.retrofit(llama(), Switch(epoch=1), TEXTS)
    trainer = trainer_for(model, tmp_path, [Logger()], seed=7)
    trainer.train()
    assert [(p.step, p.epoch) for p in seen] == [(0, 0), (1, 0), (2, 1), (3, 1)]
    assert {(p.seed, p.total_steps, p.steps_per_epoch) for p in seen} == {(7, 4, 2)}
    callback = trainer.pop_callback(RuleCallback)
    cos = orthores.measure_stream(model, callback.inputs)["blocks.1.mlp"]["cos"]
    assert logged["cos/blocks.1.mlp"] == trainer.state.log_history[1]["cos/blocks.1.mlp"] == cos

    with pytest.raises(orthores.InputError, match="was trained under Switch"):
        trainer_for(orthores.retrofit(llama(), Linear(), TEXTS), tmp_path).train(True)
    with pytest.raises(orthores.InputError, match="resume_from"):
        trainer_for(model, tmp_path / "other").train(str(tmp_path / "checkpoint-2"))


def test_the_callback_names_a_dominant_first_token_once_and_logs_it_apart(tmp_path):
    model, ids = orthores.retrofit(llama(), Linear(), TEXTS), torch.arange(1, 7)[None]
    model.get_input_embeddings().weight.data[1] *= 1000
    trainer = trainer_for(model, tmp_path, logging_steps=1)
    trainer.callback_handler.callbacks[-1].inputs = ids
    with pytest.warns(UserWarning, match="one token dominates") as caught:
        trainer.train()
    assert sum("dominates" in str(warning.message) for warning in caught) == 1
    squares = model.get_input_embeddings()(ids)[0].square().sum(1)
    last = trainer.state.log_history[3]
    parts = last["x_norm_sq.first/blocks.0.attn"], last["x_norm_sq.others/blocks.0.attn"]
    assert parts == pytest.approx((squares[0].item(), squares[1:].mean().item()))


def test_the_best_model_comes_back_with_its_rule(tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    model = adapted("PEFT first")
    trainer = trainer_for(model, tmp_path, **best)
    trainer.train()
    assert trainer.state.best_global_step == 2
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)


PROMPT = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)


@pytest.mark.parametrize("wrap", [with_lora, lambda model: peft.get_peft_model(model, PROMPT)])
def test_a_rule_that_peft_froze_does_not_train_until_it_is_thawed(wrap):
    model = wrap(orthores.retrofit(llama(), ReZero(), TEXTS))
    unusable = loss(model)
    with pytest.raises(orthores.InputError, match=r"parameters of ReZero.*unfreeze_rule"):
        unusable.backward()
    loss(unfreeze_rule(model)).backward()
    assert all(site.update.alpha.grad != 0 for site in orthores.find_sites(model))


def test_peft_cannot_freeze_the_rule_of_our_own_compiled_network_either():
    net = peft.get_peft_model(tiny_gpt(ReZero(), depth=1), peft.LoraConfig(target_modules=["proj"]))
    with pytest.raises(orthores.InputError, match="unfreeze_rule"):
        torch.compile(net, backend="eager")(token_ids()).sum().backward()


@pytest.mark.parametrize("wrap", [lambda model: model, lambda m: unfreeze_rule(with_lora(m))])
def test_a_rule_may_be_frozen_on_purpose(wrap):
    model = wrap(orthores.retrofit(llama(), StreamScale(), TEXTS))
    for site in orthores.find_sites(model):
        site.requires_grad_(False)
    loss(model).backward()
    assert any(parameter.grad is not None for parameter in model.parameters())


SAVERS = {
    "itself": lambda model, folder: model.save_pretrained(folder),
    "a copy": lambda model, folder: copy.deepcopy(model).save_pretrained(folder),
    "given weights": lambda m, folder: m.save_pretrained(folder, state_dict=m.state_dict()),
    "an adapter": lambda model, folder: with_lora(model).save_pretrained(folder),
    "its body": lambda model, folder: model.model.save_pretrained(folder),
    "a Trainer": lambda model, folder: transformers.Trainer(
        model, transformers.TrainingArguments(folder, use_cpu=True)
    ).save_model(),
    "accelerate": lambda model, folder: Accelerator(cpu=True).save_model(model, folder),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_a_stock_saver_writes_the_rule(tmp_path, saver):
    model = orthores.retrofit(llama(), LEARNED, TEXTS)
    orthores.advance(model, step=1, total_steps=4)
    for site in orthores.find_sites(model):
        site.update.alpha.data += 0.3
    expected = loss(model)
    SAVERS[saver](model, tmp_path)
    assert torch.equal(loss(load_rule(llama(), tmp_path, TEXTS)), expected)


def test_a_loaded_model_warns_under_a_new_rule_but_not_under_its_own(tmp_path):
    llama().save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with pytest.warns(UserWarning, match="Fade"):
        model = orthores.retrofit(load(tmp_path), Orthogonal(), TEXTS)
    save_rule(model, tmp_path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Fade")
        assert torch.equal(loss(load_rule(load(tmp_path), tmp_path)), loss(model))


def test_bad_rule_files_are_named(tmp_path):
    with pytest.raises(orthores.InputError, match="no such file"):
        load_rule(llama(), tmp_path)
    vit, images = build("vit_parallel")
    save_rule(orthores.retrofit(vit, ReZero(), images), tmp_path)
    with pytest.raises(orthores.InputError, match="has the sites"):
        load_rule(llama(), tmp_path, TEXTS)
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(orthores.InputError, match="is damaged"):
        load_rule(vit, tmp_path)


@pytest.mark.filterwarnings("ignore:the pretrained weights")
def test_a_device_map_with_an_offloaded_layer(tmp_path):
    model = llama()
    model.save_pretrained(tmp_path)
    parts = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    places = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    spread = type(model).from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "o")
    for net in model, spread:
        orthores.retrofit(net, StreamScale(Orthogonal()), TEXTS)
    torch.testing.assert_close(logits(spread, TEXTS), logits(model, TEXTS))


def test_a_feature_extractor_keeps_the_rule_and_its_clock():
    model, images = build("resnet")
    linear = model.forward_features(images)
    orthores.retrofit(model, Switch(step=1), images)
    extractor = create_feature_extractor(copy.deepcopy(model), ["layer4"])
    torch.testing.assert_close(extractor(images)["layer4"], linear)
    orthores.advance(extractor, step=1)
    orthores.apply_policy(model, Orthogonal())
    torch.testing.assert_close(extractor(images)["layer4"], model.forward_features(images))
    assert not torch.allclose(linear, model.forward_features(images))
