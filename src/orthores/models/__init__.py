"""The paper's ViT and ResNetV2 as plain `nn.Module`s."""

from orthores.models.authors import load_authors_weights
from orthores.models.factory import create_model
from orthores.models.resnet import ResNetV2
from orthores.models.vit import ViT

__all__ = ["ResNetV2", "ViT", "create_model", "load_authors_weights"]
