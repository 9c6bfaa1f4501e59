"""Lowlands trains neural networks by global search.

`fit` builds the best predictive model for a table, and `NetworkRegressor` and `NetworkClassifier`
do so as scikit-learn estimators.

To compare searches, create a problem (`NetworkProblem`, `FunctionProblem`, `LeastSquaresProblem`,
`PolicyProblem`, `TorchProblem`, `JaxProblem`), pass it to `run` with one or more strategies
(`Restarts`, `Islands`, `Annealing`, `Hopping`, `Sampling`, `CMA`, `DifferentialEvolution`,
`Portfolio`, `AskTell`), and read the `Results`.
"""

import lazy_loader

__version__ = "0.3.0"

# The names are in __init__.pyi. Each is imported on first use, so that workers and `--help` load
# only what they need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
