"""The residual rules, and the base classes for your own."""

from orthores.residual.policy import Policy, Progress, SiteInfo
from orthores.residual.rules.attention_residuals import AttentionResiduals
from orthores.residual.rules.basic import Linear, Orthogonal
from orthores.residual.rules.depth_scale import DepthScale
from orthores.residual.rules.embedding_mix import EmbeddingMix
from orthores.residual.rules.fade import Fade
from orthores.residual.rules.gated_residual import GatedResidual
from orthores.residual.rules.gram_schmidt import GramSchmidt
from orthores.residual.rules.hyper_connections import HyperConnections
from orthores.residual.rules.keel import Keel
from orthores.residual.rules.layer_scale import LayerScale
from orthores.residual.rules.learned import ReZero, StreamScale, Unified
from orthores.residual.rules.norm_scale import NormScale
from orthores.residual.rules.per_layer import PerLayer
from orthores.residual.rules.peri_norm import PeriNorm
from orthores.residual.rules.perturbed import Negative, Noisy
from orthores.residual.rules.post_norm import PostNorm
from orthores.residual.rules.scheduled import Stochastic, Switch
from orthores.residual.rules.siamese_norm import SiameseNorm
from orthores.residual.update import Branch, Layer, State, Update, Wiring

__all__ = [
    "AttentionResiduals",
    "Branch",
    "DepthScale",
    "EmbeddingMix",
    "Fade",
    "GatedResidual",
    "GramSchmidt",
    "HyperConnections",
    "Keel",
    "Layer",
    "LayerScale",
    "Linear",
    "Negative",
    "Noisy",
    "NormScale",
    "Orthogonal",
    "PerLayer",
    "PeriNorm",
    "Policy",
    "PostNorm",
    "Progress",
    "ReZero",
    "SiameseNorm",
    "SiteInfo",
    "State",
    "Stochastic",
    "StreamScale",
    "Switch",
    "Unified",
    "Update",
    "Wiring",
]
