"""A model's size: FLOPs, and the paper's width per block."""

import re
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakTensorKeyDictionary

from orthores.compat import FUSED_CPU_ATTENTION, SOFTMAX, watching_operations
from orthores.errors import InputError
from orthores.residual.probe import call_model, side_pass
from orthores.residual.site import ResidualSite, find_sites
from orthores.retrofitting.values import tensors_in

_aten = torch.ops.aten
# Operations an entry, for those that are not one for each entry of the result.
_OF_THE_INPUT = {_aten.sum: 1, _aten.mean: 1, _aten.amax: 1, _aten.linalg_vector_norm: 2}
_OF_THE_INPUT |= {_aten.logsumexp: 3, SOFTMAX: 3, _aten.native_layer_norm: 5}
_OF_THE_RESULT = {_aten.clone: 0, _aten.addcmul: 2, _aten.addcmul_: 2, _aten.lerp: 3}
# Operations that have no formula are told by their names: those that multiply matrices, and those
# that may read a weight without doing so.
_PRODUCT = re.compile(
    r"(mm|mv|dot|dist|conv|conv\dd)(_|$)|matmul|linear$|attention|attn|convolution"
)
_NO_PRODUCT = re.compile(r"norm|embedding|index|scatter|gather|copy|cat$|stack$|prelu|sampler")


def gamma(model: nn.Module) -> float:
    """The blocks' mean width over their number."""
    widths = {(s.info.tower, s.info.block): s.info.width for s in find_sites(model)}
    return sum(widths.values()) / len(widths) ** 2


def forward_flops(model: nn.Module, inputs: Any) -> dict[str, int]:
    """FLOPs for these inputs, counted as the paper does: all tokens, two per multiply-add.

    `branches` covers the convolutions and matrix products outside the rule, and `rule` all the
    arithmetic that the model's own rule does at its sites. For comparison, `linear` is what the
    sites cost under the linear rule, and `orthogonal` what the feature-wise rule adds to that.

    It raises InputError if the count would leave out an operation.
    """
    flops = dict.fromkeys(["branches", "rule", "linear", "orthogonal"], 0)
    of_rules = {module for site in find_sites(model) for module in site.update.modules()}
    running: list[nn.Module] = [model]
    of_weights, unknown = WeakTensorKeyDictionary(), []

    def count_site(site: ResidualSite, args: Any, y: Tensor) -> None:
        flops["linear"] += y.numel()
        flops["orthogonal"] += 6 * y.numel() + 2 * (y.numel() // site.info.width)

    def count(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        products = _products(operation.overloadpacket, args, kwargs, result)
        inputs = list(tensors_in((args, kwargs)))
        weights = [t for t in inputs if isinstance(t, nn.Parameter) or t in of_weights]
        if weights and len(weights) == len(inputs):  # a view, a cast or the like
            of_weights.update(dict.fromkeys(tensors_in(result)))
        elif products is None and _may_hold_products(operation, weights):
            unknown.append(operation.overloadpacket)
        if running[-1] in of_rules:  # and not in the norm or the branch, which a rule may call
            flops["rule"] += products or _arithmetic(operation, args, result)
        else:
            flops["branches"] += products or 0

    def leave(*_: object) -> None:
        running.pop()

    with ExitStack() as hooks, side_pass(model), warnings.catch_warnings(action="ignore"):
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda m, _: running.append(m))
                )
                hooks.enter_context(module.register_forward_hook(leave))
        for site in find_sites(model):
            hooks.enter_context(site.register_forward_hook(count_site))
        # One fused call would hide nn.MultiheadAttention's products.
        fast_path = torch.backends.mha
        hooks.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
        fast_path.set_fastpath_enabled(False)
        with watching_operations(count):
            call_model(model, inputs)
    if unknown:
        raise InputError(f"{type(model).__name__} uses {unknown[0]}, whose FLOPs are not known")
    return flops


def _products(name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int | None:
    """The FLOPs of an operation that multiplies matrices, if there is a formula for it."""
    if name is FUSED_CPU_ATTENTION:  # torch has a formula only for the GPU's kernels
        queries, keys = args[:2]
        return 4 * queries.numel() * keys.shape[-2]
    if name in (_aten.mv, _aten.addmv, _aten.dot, _aten.vdot):
        return 2 * args[-2].numel()
    if "grouped_mm" in name.__name__ and [tensor.ndim for tensor in args[:2]] == [2, 3]:
        rows, experts = args[:2]  # each row meets one expert's matrix
        return 2 * rows.numel() * experts.shape[-1]
    if name is _aten.mkldnn_rnn_layer:
        tokens, input_weight, state_weight = args[:3]
        return 2 * tokens.shape[:-1].numel() * (input_weight.numel() + state_weight.numel())
    return flop_registry[name](*args, **kwargs, out_val=result) if name in flop_registry else None


def _may_hold_products(operation: Any, weights: list[Tensor]) -> bool:
    name = operation.overloadpacket.__name__
    if torch.Tag.pointwise in operation.tags or _NO_PRODUCT.search(name):
        return False
    reads_matrix = any(sum(size > 1 for size in weight.shape) > 1 for weight in weights)
    return reads_matrix or bool(_PRODUCT.search(name))


def _arithmetic(operation: Any, args: tuple[Any, ...], result: Any) -> int:
    name = operation.overloadpacket
    if name in _OF_THE_INPUT:
        return _OF_THE_INPUT[name] * args[0].numel()
    is_entrywise = torch.Tag.pointwise in operation.tags and isinstance(result, Tensor)
    return _OF_THE_RESULT.get(name, 1) * result.numel() if is_entrywise else 0
