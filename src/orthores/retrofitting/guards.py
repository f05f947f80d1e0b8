"""What keeps a rule from being bypassed or dropped by a model's own tools."""

import functools
import sys
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch import Tensor, fx, nn

from orthores.residual.site import ResidualSite, find_sites
from orthores.retrofitting.rule_format import save_rule

# The functions that store weights for a stock loader.
_LIBRARIES = {"accelerate", "diffusers", "huggingface_hub", "peft", "timm", "transformers"}
_STOCK_SAVERS = {"save_pretrained", "_save_pretrained", "save_model", "save_for_hf"}


class StockSite(ResidualSite):
    """A site in a model whose tools know nothing of it."""

    def forward(self, x: Tensor, f: Tensor) -> Tensor:
        if isinstance(x, fx.Proxy):  # one node that calls this module, whatever its rule
            return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), (x, f), {})
        return super().forward(x, f)


def close_fused_paths(model: nn.Module, undo: ExitStack) -> None:
    """In eval mode torch's encoder layers run as one kernel, which would go around their sites."""
    switches = {
        nn.TransformerEncoderLayer: "activation_relu_or_gelu",
        nn.TransformerEncoder: "use_nested_tensor",
    }
    for module in model.modules():
        for cls, switch in switches.items():
            has_sites = isinstance(module, cls) and any(
                isinstance(part, ResidualSite) for part in module.modules()
            )
            if has_sites and hasattr(module, switch):
                undo.callback(setattr, module, switch, getattr(module, switch))
                setattr(module, switch, False)


def watch_saving(model: nn.Module) -> None:
    """Have each stock saver write the rule beside the weights.

    A wrapper or a part of the model saves through `state_dict`. The model itself may be handed one
    that was made earlier.
    """
    for site in find_sites(model):
        site.register_state_dict_pre_hook(_before_state_dict)
    if hasattr(type(model), "save_pretrained"):
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is not None and kwargs.get("is_main_process", True):
        save_rule(model, save_directory)
    return type(model).save_pretrained(model, save_directory, *args, **kwargs)


def _before_state_dict(site: ResidualSite, *args: Any, **kwargs: Any) -> None:
    """No saver has a hook that tells of its folder, so that is read from its arguments."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not _is_stock_saver(frame):
        frame = frame.f_back
    if frame is None or not frame.f_locals.get("is_main_process", True):
        return
    given, saver = frame.f_locals, frame.f_locals.get("self")
    candidates = given.get("model"), saver, getattr(saver, "model", None)
    model = next(module for module in candidates if isinstance(module, nn.Module))
    if site is find_sites(model)[0]:
        save_rule(model, given.get("save_directory") or given["output_dir"])


def _is_stock_saver(frame: FrameType) -> bool:
    library = frame.f_globals.get("__name__", "").partition(".")[0]
    return frame.f_code.co_name in _STOCK_SAVERS and library in _LIBRARIES
