"""What `lm-eval` generates, and how far into a text any command reads."""

import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import orthores
from orthores.exchange.harness import HarnessModel
from orthores.exchange.text_model import TextModel, load_text_model
from orthores.formats.text.vocabulary import named_vocabulary
from tests.commands import fit, last, output, refusal
from tests.language.samples import STOCK, prose, write_byte_tokenizer, write_llama

CPU = torch.device("cpu")
PROMPTS = "The ferry left the quay at dawn, and the gulls went after it.", "A", "The ferry", "Go on"


def requests(**options):
    options = {"until": ["e"], "max_gen_toks": 10} | options
    return [
        Instance("generate_until", {}, (prompt, options), 0, ("mine", 0, 1)) for prompt in PROMPTS
    ]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tokenizer, stock = write_byte_tokenizer(folder), write_llama(folder)
    ours = TextModel(stock, named_vocabulary(str(folder)), 24, CPU)
    return ours, HFLM(stock, tokenizer=tokenizer, max_length=24)


@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 5.0, "top_p": 0.5}, {"num_beams": 3, "until": []}],
    ids=str,
)
def test_generation_is_that_of_the_harnesss_own_wrapper(llama, options):
    ours, theirs = HarnessModel(llama[0], batch_size=3), llama[1]
    expected, rows = theirs.generate_until(requests(**options)), set()
    embedding = ours.model.net.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: rows.add(len(args[0]))):
        assert ours.generate_until(requests(**options)) == expected and any(expected)
    assert max(rows) == 3 * options.get("num_beams", 1)
    assert ours.was_cut == {"mine": [True, False, False, False]}


def own_gpt():
    torch.manual_seed(0)
    net = orthores.create_model("gpt_nano", vocab_size=128, context=24, width=16, depth=1).eval()
    for weight in net.parameters():
        torch.nn.init.normal_(weight)
    return HarnessModel(TextModel(net, named_vocabulary("bytes"), 24, CPU), batch_size=3)


def test_our_gpt_generates_in_a_batch_what_it_would_alone():
    wrapper, expected = own_gpt(), []
    for prompt in PROMPTS:
        ids = list(prompt.encode())[-14:]
        for _ in range(10):
            ids.append(int(wrapper.model.net(torch.tensor([ids]))[0, -1].argmax()))
        expected.append(bytes(ids[-10:]).decode())
    end = expected[0][5]
    found = wrapper.generate_until(requests(until=[end], num_beams=1))
    assert found == [text.partition(end)[0] for text in expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.7}, "sampling"),
        ({"num_beams": 2}, "num_beams, which only"),
        ({"custom_generate": "a/b"}, "custom_generate, which is not offered"),
        ({"max_gen_toks": 24}, "no room for its prompt"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(orthores.InputError, match=message):
        own_gpt().generate_until(requests(**options))


@pytest.mark.parametrize("pretrained", [False, True])
def test_no_command_reads_a_position_that_was_never_trained(tmp_path, capsys, pretrained):
    write_byte_tokenizer(tmp_path / "hub")
    config = transformers.GPT2Config(vocab_size=258, n_embd=8, n_layer=1, n_head=2, n_positions=32)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "hub")
    (tmp_path / "a.txt").write_text(prose(120), "utf-8")
    model = f"--model.arch=hf/{tmp_path / 'hub'}", f"--model.pretrained={pretrained}"
    short = "--model.policy=Linear", "--trainer.max_steps=4", "--stream.enabled=false"
    fit(tmp_path / "run", *STOCK, *model, *short, f"--data.root={tmp_path / 'a.txt'}")
    checkpoint, export = last(tmp_path / "run"), tmp_path / "export"
    output(capsys, "export", "--ckpt_path", checkpoint, "--out", export)
    assert load_text_model(export, CPU).context == (32 if pretrained else 8)
    validate = "validate", "--ckpt_path", checkpoint, "--data.context=16"
    if pretrained:
        output(capsys, *validate)
        return
    (tmp_path / "b.txt").write_text(prose(30, seed=1), "utf-8")
    text = "--data.name=text", f"--data.root={tmp_path / 'b.txt'}", "--data.context=16"
    generate = "generate", "--ckpt_path", checkpoint, "--context=16"
    for command in validate, generate, ("inspect", export, *text, f"--out={tmp_path}"):
        assert "has learned 8 positions, not 16" in refusal(capsys, *command)
