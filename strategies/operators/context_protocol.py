"""The part of a task's context that operators need."""

from typing import Protocol

import numpy as np

from lowlands.strategies.minima.distance import DistanceMetric
from lowlands.strategies.objectives.base import Objective


class OperatorContext(Protocol):
    """The protocol that operators require, which `Context` implements."""

    objective: Objective
    geometry: DistanceMetric
    rng: np.random.Generator

    def charge_evaluations(self, evaluations: float) -> None:
        """Charge `evaluations` to the budget, for computation on the training rows."""
