"""The transfer set for distillation: a teacher's predictions at points near the data."""

from dataclasses import dataclass

import numpy as np

from lowlands.strategies.networks.features import FeatureTransform
from lowlands.strategies.networks.losses import MIN_PROBABILITY, Loss
from lowlands.strategies.networks.network import Network
from lowlands.strategies.objectives.mlp.objective import NetworkObjective


@dataclass
class TransferSet:
    """Points in random order, of which the last `validation_count` are only for validation."""

    x: np.ndarray  # (points, inputs)
    y: np.ndarray  # (points, outputs), from a teacher not trained on the holdout rows
    final_y: np.ndarray | None  # from the teacher refitted with the holdout rows, if any
    validation_count: int
    loss: Loss
    teacher_errors: np.ndarray  # (targets,), or (1,) for classification: mean loss on new rows
    predicted_error: float  # the lowest cross-validated error; sets the students' weight decay
    log_features: FeatureTransform | None  # the log transforms that suit the data set, if any

    def estimate_error_increase(self, outputs: np.ndarray) -> float:
        """Estimate the relative error increase if `outputs` replace the teacher's predictions.

        `outputs` are for the validation points. The true targets are distributed around the
        teacher's predictions, so a student's distance from those adds to the teacher's own loss.
        The error is the log loss for classification, and the square root of the mean loss for
        regression.
        """
        y = self.y[-self.validation_count :]
        if self.loss.task == "classification":
            ratios = np.maximum(y, MIN_PROBABILITY) / np.maximum(outputs, MIN_PROBABILITY)
            increase = (y * np.log(ratios)).sum(1).mean() / self.teacher_errors[0]
        else:
            distances = self.loss.row_losses(np, outputs[..., None], y[..., None]).mean(0)
            increase = np.sqrt(1 + distances / self.teacher_errors).mean() - 1
        return float(np.nan_to_num(increase, nan=np.inf))


class DistillationObjective(NetworkObjective):
    """A network's loss against the teacher's predictions on the validation points."""

    def __init__(self, network: Network, transfer_set: TransferSet) -> None:
        rows = slice(-transfer_set.validation_count, None)
        super().__init__(network, transfer_set.x[rows], transfer_set.y[rows])
        self.transfer_set = transfer_set
