"""The residual rules, and the base class for your own."""

from orthores.residual.basic import Linear, Orthogonal
from orthores.residual.learned import ReZero, StreamScale, Unified
from orthores.residual.per_layer import PerLayer
from orthores.residual.perturbed import Negative, Noisy
from orthores.residual.policy import Policy, Progress, SiteInfo
from orthores.residual.scheduled import Stochastic, Switch

__all__ = [
    "Linear",
    "Negative",
    "Noisy",
    "Orthogonal",
    "PerLayer",
    "Policy",
    "Progress",
    "ReZero",
    "SiteInfo",
    "Stochastic",
    "StreamScale",
    "Switch",
    "Unified",
]
