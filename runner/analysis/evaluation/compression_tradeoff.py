"""The trade-off between network size and error that `compress` has found."""

import pandas as pd

from lowlands.analysis.result_reader import ResultReader
from lowlands.problems.distillation import DistillationProblem
from lowlands.strategies.networks.ensemble import Ensemble


def _compute_holdout_errors(problem: DistillationProblem, ensemble: Ensemble) -> dict[str, float]:
    """Return each target's holdout RMSE or the log loss, or {} without a holdout."""
    metrics = problem.compute_ensemble_metrics(ensemble) if problem.has_training_data else {}
    return {name: value for name, value in metrics.items() if name != "holdout_accuracy"}


def build_size_table(reader: ResultReader) -> pd.DataFrame:
    """Build the table of `CompressionResults.sizes`."""
    problem = reader.get_network_problem()
    assert isinstance(problem, DistillationProblem)
    ensemble_pair = reader.get_ensembles()
    selected_size = ensemble_pair[0].components[0].weights.size if ensemble_pair else None
    rows = []
    for student in reader.read_run_ensembles()[0].pareto_front if ensemble_pair else []:
        component = student.component
        row = {
            "weights": student.size,
            "shape": "-".join(map(str, component.widths)),
            "activation": component.activation if len(component.widths) > 2 else "none",
            "logarithms": component.features.has_log_transform,
            "expected_ratio": 1 + student.relative_error_increase,
            "chosen": bool(student.size == selected_size),
        }
        rows.append(row | _compute_holdout_errors(problem, Ensemble([component])))
    columns = ["weights", "shape", "activation", "logarithms", "expected_ratio", "chosen"]
    table = pd.DataFrame(rows, columns=None if rows else columns)
    if problem.teacher:
        original = problem.teacher.models.holdout_ensemble
        weight_count = sum(component.weights.size for component in original.components)
        errors = _compute_holdout_errors(problem, original)
        table.attrs["original"] = {"weights": weight_count} | errors
    return table
