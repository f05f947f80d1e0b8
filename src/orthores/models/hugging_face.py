"""transformers' causal language models by name, with residual sites."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from orthores.errors import InputError, one_line, require_positive
from orthores.residual.policy import Policy
from orthores.residual.probe import side_pass
from orthores.residual.rules.basic import Linear
from orthores.residual.spec import is_same_policy
from orthores.retrofitting import retrofit
from orthores.retrofitting.rule_format import RULE_FILE, read_rule
from orthores.retrofitting.values import outputs_agree

PREFIX = "hf/"
_BALANCING = "output_router_logits"  # the entry of a config that asks for the balancing loss


def source_of(arch: str) -> str:
    """The name on the Hub, or the folder."""
    name = arch.removeprefix(PREFIX)
    return str(Path(name).expanduser()) if name.startswith("~") else name


def require_plain_weights(arch: str, settings: Any) -> None:
    """Pretrained weights are taken for those of x + f, in floating point."""
    if getattr(settings, "quantization_config", None):
        raise InputError("has quantised weights, which cannot be trained")
    path = Path(source_of(arch), RULE_FILE)
    if path.exists() and not is_same_policy(Linear(), read_rule(path)[0]["policy"]):
        raise InputError(
            f"its weights belong to the rule in {RULE_FILE}; load both with from_pretrained and "
            "orthores.huggingface.load_rule, or delete that file to use the weights without it"
        )


@contextmanager
def naming_errors(arch: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(f"{arch}: {error}; pip install 'orthores[transformers]'") from error
    except InputError as error:
        raise InputError(f"{arch}: {error}") from error
    except Exception as error:  # transformers, the hub client and its HTTP library have their own
        raise InputError(f"{arch}: cannot be loaded: {one_line(error)}") from error


def is_whole(config: object) -> bool:
    """Whether a `config` option describes the model with no need of its source."""
    return isinstance(config, dict) and "model_type" in config


def is_from_transformers(net: nn.Module) -> bool:
    return type(net).__module__.startswith("transformers.") and hasattr(net, "generation_config")


def position_limit(net: Any) -> int | None:
    """The most tokens that a model from transformers reads, if it says."""
    config = net.config if is_from_transformers(net) else None
    return getattr(config, "max_position_embeddings", None)


def needs_balancing(net: Any) -> bool:
    """Whether it is a mixture of experts whose config asks for that loss, or that is untrained.

    A published config is meant for inference, so its default says nothing about training.
    """
    if not is_from_transformers(net) or getattr(net, "is_unbalanced_on_purpose", False):
        return False
    has_experts = any(type(module).__name__.endswith("Experts") for module in net.modules())
    is_asked_for = getattr(net.config, _BALANCING, False)
    return is_asked_for or (has_experts and not net.name_or_path)


def create_causal_model(
    *,
    arch: str,
    policy: Policy,
    vocab_size: int | None = None,
    context: int | None = None,
    config: dict[str, Any] | None = None,
    generation: dict[str, Any] | None = None,
    checkpointing: bool = False,
    pretrained: bool = False,
) -> nn.Module:
    """A stock transformers language model in float32, with residual sites put into it.

    Args:
        arch: hf/NAME, with a name on the Hugging Face Hub or a folder.
        policy: The residual rule.
        vocab_size: The number of token ids. Pretrained weights keep their own, which may be more.
        context: The most tokens that it will read at once.
        config: Entries that replace those of the model's config.json, such as {n_layer: 2}. With a
            model_type they are the whole config.
        generation: The whole generation config, such as {eos_token_id: [1, 106]}. The default is
            the one that comes with pretrained weights.
        checkpointing: Recompute each block during backward, to save memory.
        pretrained: Download the model's weights, which must be safetensors.
    """
    require_positive(vocab_size=1 if vocab_size is None else vocab_size)
    with naming_errors(arch):
        settings = read_settings(arch, config or {})
        _require_language_model(settings)
        if vocab_size is not None and not (pretrained or is_whole(config)):
            _resize_vocabulary(settings, vocab_size)
        _check_fit(settings, vocab_size, context)
        model = _load(arch, settings) if pretrained else _build(settings)
        _settle_generation(model, generation)
        if checkpointing:
            model.activation_checkpointing_enable()
        example = torch.arange(8).view(2, 4) % settings.vocab_size
        _require_causal(retrofit(model, policy, example), example)
    model.is_unbalanced_on_purpose = (config or {}).get(_BALANCING) is False
    for experts in (module for module in model.modules() if _has_grouped_weights(module)):
        experts.forward = partial(_forward_of_experts, experts)
    # With its whole config stored, the model can be built again without its source.
    model.resolved_options = {"config": without_code(model.config.to_diff_dict())}
    if pretrained:
        model.resolved_options["generation"] = without_code(model.generation_config.to_diff_dict())
        model.data_memory = {"tokenizer": source_of(arch)}
    return model


def _has_grouped_weights(module: nn.Module) -> bool:
    """In sizes that the grouped product takes in 16 bits, which are multiples of 16 bytes."""
    weights = [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]
    is_aligned = all(size % 8 == 0 for weight in weights for size in weight.shape[1:])
    return hasattr(module, "is_transposed") and bool(weights) and is_aligned


def _forward_of_experts(experts: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Autocast does not know the grouped product, which would stay in float32."""
    weights = dict(experts.named_parameters(recurse=False))
    weight = next(iter(weights.values()))
    device = weight.device.type
    in_bf16 = (
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
    )
    if in_bf16 and weight.dtype == torch.float32:
        return functional_call(experts, {n: w.bfloat16() for n, w in weights.items()}, args, kwargs)
    return type(experts).forward(experts, *args, **kwargs)


def read_settings(arch: str, given: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    entries = given
    if not is_whole(given):
        published = AutoConfig.from_pretrained(source_of(arch), trust_remote_code=False)
        unknown = [key for key in given if not hasattr(published, key) and key != _BALANCING]
        if unknown:
            raise InputError(f"its config has no entry {unknown[0]}")
        aliases = published.attribute_map  # GPT-2 stores hidden_size as n_embd
        entries = published.to_diff_dict() | {aliases.get(k, k): v for k, v in given.items()}
        if "layer_types" in entries and "layer_types" not in given:  # one for each layer
            depth = entries.get("num_hidden_layers", len(entries["layer_types"]))
            entries["layer_types"] = list(islice(cycle(entries["layer_types"]), depth))
    return AutoConfig.for_model(**without_code(entries))


def _require_language_model(settings: Any) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if type(settings) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(
            f"is a {settings.model_type} model, not a causal language model; an image model "
            "needs a data set of images"
        )
    if settings.sub_configs:  # building one of those may fetch other models
        raise InputError("is made of several models, not one language model")


def without_code(entries: dict[str, Any]) -> dict[str, Any]:
    """Without what could name code to fetch, or a private path."""
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in entries.items()
        if not str(key).startswith("_") and "implementation" not in str(key) and key != "auto_map"
    }


def _resize_vocabulary(settings: Any, size: int) -> None:
    settings.vocab_size = size
    for name in "bos_token_id", "eos_token_id":
        ids = getattr(settings, name, None)
        if ids is not None and torch.tensor(ids).max() >= size:
            setattr(settings, name, None)
    # An embedding never trains its padding token, and in another vocabulary that is a real one.
    settings.pad_token_id = None


def _check_fit(settings: Any, vocab_size: int | None, context: int | None) -> None:
    positions = getattr(settings, "max_position_embeddings", None)
    if context and positions and context > positions:
        raise InputError(f"reads at most {positions:,} tokens, but the context is {context:,}")
    if vocab_size and vocab_size > settings.vocab_size:
        raise InputError(
            f"has {settings.vocab_size:,} token ids, but the data's vocab_size is {vocab_size:,}"
        )


def _build(settings: Any) -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(settings, dtype=torch.float32, trust_remote_code=False)


def _load(arch: str, settings: Any) -> Any:
    from transformers import AutoModelForCausalLM

    require_plain_weights(arch, settings)
    model, report = AutoModelForCausalLM.from_pretrained(
        source_of(arch),
        config=settings,
        dtype=torch.float32,
        trust_remote_code=False,
        use_safetensors=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"its weights lack {len(missing)} tensor(s), such as {missing[0]}")
    # transformers leaves a head apart if the file has one of its own, whatever the config says.
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
    return model


def _settle_generation(model: Any, entries: dict[str, Any] | None) -> None:
    """Only `generate` keeps keys and values. In training they would waste memory."""
    if entries is not None:
        model.generation_config = type(model.generation_config).from_dict(without_code(entries))
    if (entries or {}).get("use_cache") is None:  # a config's is often left off after training
        model.generation_config.use_cache = True
    model.config.use_cache = False


def untie_as_stored(model: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """The second release stored a config that ties a head which it had trained apart."""
    if not (is_from_transformers(model) and getattr(model, "architecture", None)):
        return
    head = model.get_output_embeddings()
    names = [n for n, p in model.named_parameters(remove_duplicate=False) if p is head.weight]
    stored = [weights[name] for name in names if name in weights]
    if len(stored) == 2 and not torch.equal(*stored):
        head.weight = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.architecture["config"]["tie_word_embeddings"] = False


def _require_causal(model: Any, example: torch.Tensor) -> None:
    """transformers offers BERT and its kin as causal models too, and they read ahead."""
    changed = example.clone()
    changed[:, -1] = (changed[:, -1] + 1) % model.config.vocab_size
    with side_pass(model):
        before, after = (model(ids).logits[:, :-1] for ids in (example, changed))
    if not outputs_agree(before, after, tolerance=1e-4):
        raise InputError("lets a token see later ones, so it is not a causal language model")
