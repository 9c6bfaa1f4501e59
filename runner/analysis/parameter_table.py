"""The table of a problem's best parameters, with their standard errors."""

import numpy as np
import pandas as pd

from lowlands.analysis.result_reader import Best, ResultReader


def build_parameter_table(reader: ResultReader, problem: str | None) -> pd.DataFrame:
    """Build the table of `Results.parameters`."""
    best = reader.get_best(problem)
    names = reader.get_problem_entry(problem)["settings"].get("names")
    table = pd.DataFrame({"value": best.weights}, names)
    if (errors := _get_standard_errors(reader, best)) is not None:
        table["standard_error"] = errors
    return table


def _get_standard_errors(reader: ResultReader, best: Best) -> np.ndarray | None:
    """Return the stored standard errors at `best`, or compute them if the code is loaded."""
    minima = reader.minima[reader.minima.problem == best.problem]
    for minimum_id in minima.minimum[minima.loss <= best.loss + minima.resolution]:
        minimum = reader.get_minimum(minimum_id)
        errors = minimum.standard_errors
        # Points within 0.01 standard errors of each other count as the same point here.
        if len(errors) and (np.abs(minimum.weights - best.weights) <= errors / 100).all():
            return errors
    problem = reader.loaded_problems.get(reader.get_problem_index(best.problem))
    if problem is None or not (compute_errors := getattr(problem, "standard_errors", None)):
        return None
    problem.check_loss_unchanged(best.weights, best.loss, best.error * best.calls**0.5)
    return compute_errors(best.weights)
