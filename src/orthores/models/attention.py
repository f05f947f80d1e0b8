"""Attention, by whichever way is the fastest on the device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

# Written out, attention keeps a tokens x tokens matrix for each head.
MOST_TOKENS_WRITTEN_OUT = 1024


def attend(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, dropout: float = 0.0
) -> Tensor:
    """Each tensor is `[batch, heads, tokens, features]`. Keys and values may have fewer heads."""
    in_16_bits = v.dtype.itemsize == 2
    # The backward pass of torch's CPU kernel is several times slower in bf16 than in float32.
    written_out = (
        v.is_cpu and in_16_bits and v.requires_grad and v.shape[2] <= MOST_TOKENS_WRITTEN_OUT
    )
    group = q.shape[1] // k.shape[1]
    # On a GPU, only the kernels for 16 bits share keys without that matrix (pytorch 181528).
    if group > 1 and (written_out or not (v.is_cpu or in_16_bits)):
        k, v, group = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), 1
    if written_out:
        return _as_two_products(q.type_as(v), k.type_as(v), v, causal, dropout)
    return functional.scaled_dot_product_attention(
        q, k, v, dropout_p=dropout, is_causal=causal, enable_gqa=group > 1
    )


def _as_two_products(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float) -> Tensor:
    batch, heads, tokens, features = q.shape
    mask = q.new_full((tokens, tokens), -math.inf).triu(1) if causal else q.new_zeros(())
    q, k, v = (part.flatten(0, 1) for part in (q, k, v))
    logits = torch.baddbmm(mask, q, k.mT, beta=int(causal), alpha=features**-0.5)
    weights = functional.dropout(logits.softmax(-1), dropout)
    return (weights @ v).unflatten(0, (batch, heads))
