"""Small texts, token files, tokenizers and transformers models, made on the spot."""

import numpy as np
import torch
from torch.nn import functional

from orthores.data import create_datamodule
from tests.commands import flags

WORDS = ["the", "stream", "grows", "naïve", "branch", "and", "turns", "日本", "slowly.\n", "it's"]
TINY = flags(
    {
        "config": "configs/quickstart_text.yaml",
        "model.width": 16,
        "model.depth": 2,
        "model.heads": 2,
        "data.context": 8,
        "data.batch_size": 8,
        "schedule.warmup_steps": 2,
        "trainer.max_steps": 8,
        "trainer.val_check_interval": 4,
        "trainer.accelerator": "cpu",
        "stream.every_n_steps": 4,
    }
)
STOCK = [flag for flag in TINY if not flag.startswith("--model.")] + ["--data.name=text"]


def prose(words=300, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def opened(name, root, **options):
    data = create_datamodule(name, root=str(root), **{"context": 8, "batch_size": 4} | options)
    data.open_splits()
    return data


def ids_of(data, *splits):
    pieces = [
        piece for split in splits or ("train", "val") for piece in data._tokens(split).pieces()
    ]
    return np.concatenate(pieces).tolist()


def text_of(data, *splits):
    return data.vocabulary.decode(ids_of(data, *splits))


def nats_of(net, ids, context=8, start=None):
    """For each token but the first, one window at a time and without padding."""
    nats = []
    for begin in range(0, len(ids) - 1, context):
        window = torch.tensor(ids[begin : begin + context + 1])
        if start is not None:
            window[0] = start
        logits = net(window[None, :-1])
        logits = getattr(logits, "logits", logits)[0].double()
        nats += functional.cross_entropy(logits, window[1:], reduction="none").tolist()
    return np.array(nats)


def printed(shown, name):
    return float(shown.split(name)[1].split()[0])


def write_shard(path, ids, dtype="<u2"):
    """As llm.c does."""
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, len(ids)) if dtype == "<u2" else (20240801, 7, len(ids))
    path.write_bytes(header.tobytes() + np.asarray(ids, dtype).tobytes())


def write_tokenizer(folder, size=280):
    """A byte-level BPE like GPT-2's, with <|endoftext|> as token 0."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        [prose()], size, show_progress=False, special_tokens=["<|endoftext|>"]
    )
    folder.mkdir(exist_ok=True)
    trained.save(str(folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|endoftext|>"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_byte_tokenizer(folder, normalizer=None, starts=False, **special):
    """A token for each byte, then <s> and </s>, then the other special ones."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    special = {"bos_token": "<s>", "eos_token": "</s>"} | special
    names = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special.values()]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    if normalizer:
        core.normalizer = normalizer
    if starts:
        core.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 256)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_llama(folder, **options):
    """For `write_byte_tokenizer`. It writes only printable ASCII."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 258, "hidden_size": 16, "intermediate_size": 32, "eos_token_id": 257}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "bos_token_id": 256}
    model = LlamaForCausalLM(LlamaConfig(**sizes | {"initializer_range": 0.5} | options)).eval()
    model.lm_head.weight.data[94:] = 0
    model.save_pretrained(folder)
    return model


def as_gpt2_weights(stock):
    """The weights of transformers' GPT-2 under our names."""
    names = {
        "transformer.": "",
        "wte": "token_embed",
        "wpe": "pos_embed",
        "h.": "blocks.",
        "ln_1": "norm1",
        "ln_2": "norm2",
        "ln_f": "norm",
        "attn.c_attn": "attn.qkv",
        "attn.c_proj": "attn.proj",
        "c_fc": "fc1",
        "c_proj": "fc2",
        "lm_head": "head",
    }
    weights = {}
    for name, tensor in stock.state_dict().items():
        is_transposed = ".c_" in name and tensor.ndim == 2
        for theirs, ours in names.items():
            name = name.replace(theirs, ours)
        weights[name] = tensor.T if is_transposed else tensor
    return weights


def write_mixtral(folder):
    import transformers

    sizes = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    stock = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes))
    stock.save_pretrained(folder)
