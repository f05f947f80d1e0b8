"""LightningModules, schedules and callbacks."""

from orthores.scores import Score
from orthores.training.classification import (
    ImageClassifier,
    ResNetClassifier,
    TimmClassifier,
    ViTClassifier,
)
from orthores.training.clock import PolicyClock
from orthores.training.groups import ParameterGroup
from orthores.training.language import LanguageModel
from orthores.training.monitor import TrainingMonitor
from orthores.training.muon import Muon
from orthores.training.schedules import MultiStep, Schedule, WarmupCosine, WarmupStableDecay
from orthores.training.stream import StreamMonitor
from orthores.training.task import Task

__all__ = [
    "ImageClassifier",
    "LanguageModel",
    "MultiStep",
    "Muon",
    "ParameterGroup",
    "PolicyClock",
    "ResNetClassifier",
    "Schedule",
    "Score",
    "StreamMonitor",
    "Task",
    "TimmClassifier",
    "TrainingMonitor",
    "ViTClassifier",
    "WarmupCosine",
    "WarmupStableDecay",
]
