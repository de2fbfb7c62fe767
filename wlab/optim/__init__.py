"""The optimizers of TensorFlow's `OptimizationParameters`, and the schedules of its `TrainConfig`, in plain torch.

The names in `__all__` are public, and need no run and no server. docs/optimizers.md has the rules.
"""

from typing import TYPE_CHECKING

from wlab.optim.schedules import CosineDecay, ExponentialDecay, ManualSteps

if TYPE_CHECKING:
    from wlab.optim.classes import (
        SGD,
        Adadelta,
        Adagrad,
        AdagradMomentum,
        Adam,
        Assign,
        BoundedAdagrad,
        CenteredRMSProp,
        FrequencyEstimator,
        Ftrl,
        Momentum,
        OnlineYogi,
        ProximalAdagrad,
        ProximalYogi,
        RMSProp,
        Scheduler,
        UserDefined,
    )

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "AdagradMomentum",
    "Adam",
    "Assign",
    "BoundedAdagrad",
    "CenteredRMSProp",
    "CosineDecay",
    "ExponentialDecay",
    "FrequencyEstimator",
    "Ftrl",
    "ManualSteps",
    "Momentum",
    "OnlineYogi",
    "ProximalAdagrad",
    "ProximalYogi",
    "RMSProp",
    "Scheduler",
    "UserDefined",
]


def __getattr__(name: str) -> object:
    if name in __all__:  # deferred, so that checking a recipe loads no torch
        from wlab.optim import classes

        return getattr(classes, name)
    raise AttributeError(f"module 'wlab.optim' has no attribute {name!r}")
