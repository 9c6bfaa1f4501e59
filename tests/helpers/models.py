"""Datasets with known distributions, and least-squares ensembles like those that `fit` makes."""

import numpy as np
import pandas as pd

import lowlands as ll
from lowlands.api import start_experiment
from lowlands.experiments.experiment import Experiment
from lowlands.problems.ensemble_fit import FitProblem
from lowlands.progress.listener import ProgressListener
from lowlands.settings import ExperimentSettings, FitSettings
from lowlands.strategies.networks.activations import get_activation
from lowlands.strategies.networks.ensemble import (
    Ensemble,
    EnsembleComponent,
    RunEnsembles,
    VarianceModel,
)
from lowlands.strategies.networks.features import (
    FeatureTransform,
    LogTransform,
    PiecewiseLinearEncoding,
)
from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.workload import Workload

TARGET_KINDS = {
    "number": {"target": "y"},
    "several": {"target": ["y", "count"]},
    "log": {"target": "y", "log_target": True},
    "poisson": {"target": "count", "loss": "poisson"},
    "two": {"target": "fails"},
    "three": {"target": "grade"},
}
INPUT_COLUMNS = ["load", "steel", "heat", "idle"]


def make_parts_table(row_count=400, seed=0):
    """Build a dataset whose inputs, by importance, are `load`, `steel` and `heat`.

    `heat` has missing values, and `idle` has no effect on the targets.
    """
    rng = np.random.default_rng(seed)
    load = rng.uniform(1, 9, row_count)
    steel = rng.choice(["mild", "hard", "cast"], row_count)
    heat = rng.normal(300, 20, row_count)
    y = 20 + 12 * np.log(load) + 6 * (steel == "hard") + 0.06 * (heat - 300)
    y += rng.normal(size=row_count)
    heat[rng.random(row_count) < 0.05] = np.nan
    frame = pd.DataFrame(
        {"load": load, "steel": steel, "heat": heat, "idle": rng.random(row_count)}
    )
    score = y + rng.normal(0, 4, row_count)
    frame["y"] = y
    frame["count"] = rng.poisson(load / 3)
    frame["fails"] = np.where(score > 47, "broken", "sound")
    frame["grade"] = np.array(["low", "middle", "high"])[np.digitize(score, [35, 45])]
    return frame


def make_parts_problem(kind, frame=None, **settings):
    frame = make_parts_table() if frame is None else frame
    settings = TARGET_KINDS[kind] | settings
    unused_targets = {"y", "count", "fails", "grade"} - set(np.atleast_1d(settings["target"]))
    table = frame.drop(columns=list(unused_targets))
    return ll.NetworkProblem.from_table(table, hidden=2, weight_decay=0.01, **settings)


def _make_component(problem, hidden, activation, features, network_count, mixture_weight):
    """Build random hidden layers, and fit the output layer by ridge on a bootstrap sample."""
    rng = np.random.default_rng(len(hidden))
    data = problem.data
    loss = problem.linear_network.loss.name
    x = features.transform_inputs(data.x)
    y = features.transform_targets(data.y)
    y = {"poisson": np.log(y.clip(0) + 0.5) - 0.3, "cross_entropy": 5 * y}.get(loss, y)
    layout = Layout((x.shape[1], *hidden, y.shape[1]))
    weights = []
    for _ in range(network_count):
        layers = layout.split_weights(rng.normal(size=layout.size) * layout.initial_stds)
        activations = x
        for layer in layers[:-1]:
            activations = get_activation(activation).value(
                np, activations @ layer[:, :-1].T + layer[:, -1]
            )
        row_indices = rng.integers(len(x), size=len(x))
        design = np.column_stack([activations, np.ones(len(x))])[row_indices]
        gram = design.T @ design + 0.1 * np.eye(design.shape[1])
        layers[-1] = np.linalg.solve(gram, design.T @ y[row_indices]).T
        weights.append(layout.join_layers(layers))
    stacked_weights = np.array(weights, np.float32)
    return EnsembleComponent(
        f"{activation} recipe",
        layout.widths,
        activation,
        loss,
        stacked_weights,
        features,
        mixture_weight,
    )


def make_ensemble(problem, network_count=4):
    """Build three components, with log, piecewise-linear and Fourier features.

    The first input of `problem` must be positive.
    """
    data = problem.data
    first_index = np.array([0])
    column = data.encoder.inputs[0]
    log_transform = LogTransform.fit(data.x, first_index, np.array([-column.mean / column.scale]))
    target_log_transform = None
    if problem.linear_network.loss.name == "mse":
        target_log_transform = LogTransform.fit(data.y, first_index, data.y[:, :1].min(0) - 5)
    last_index = data.x.shape[1] - 1
    knots = {k: np.quantile(data.x[:, k], [0.1, 0.5, 0.9], method="lower") for k in (0, last_index)}
    encoding = PiecewiseLinearEncoding.from_knots(knots, data.x)
    components = [
        _make_component(
            problem,
            (32, 32),
            "silu",
            FeatureTransform(log_transform, None, target_log_transform),
            network_count,
            0.5,
        ),
        _make_component(
            problem, (), "relu", FeatureTransform(log_transform, encoding), network_count, 0.3
        ),
        _make_component(problem, (64,), "sine", FeatureTransform(), network_count, 0.2),
    ]
    if data.encoder.classes:
        return Ensemble(components, inverse_temperature=1.3, has_uncertainty=True)
    errors = Ensemble(components).predict_moments(data.x).mean - data.y
    bounds = np.array([data.x.min(0), data.x.mean(0), data.x.max(0)])
    variance_models = [
        VarianceModel(
            np.zeros(1), np.log([variance]), np.zeros((2, last_index + 1)), bounds, 0.5, 8.0, 0.9
        )
        for variance in (errors**2).mean(0)
    ]
    return Ensemble(components, variance_models, has_uncertainty=True)


def make_model(kind, network_count=4):
    problem = make_parts_problem(kind)
    return ll.Model(problem.data.encoder, make_ensemble(problem, network_count), problem.data.x)


def run_fit_stub(problem, ensembles, **settings):
    """Run a fit on the data of `problem` whose workload has no tasks and yields `ensembles`."""

    class StubWorkload(Workload):
        def start(self, objective):
            return {}

        def plan(self, state, effort):
            return None

        def work(self, task, context):
            raise NotImplementedError

        def absorb(self, state, task, outcome, log):
            raise NotImplementedError

        def build_ensembles(self, state):
            return ensembles

    experiment = Experiment(
        [FitProblem.from_problem(problem, FitSettings())],
        [StubWorkload()],
        ExperimentSettings(evaluations=30, workers=0, **settings),
    )
    return start_experiment(experiment, ProgressListener())


def make_fit_results(problem, final=None, **settings):
    """Return `FitResults` that evaluate `make_ensemble(problem)`, refitted as `final` if given."""
    evaluated = make_ensemble(problem)
    ensembles = RunEnsembles(final, evaluated) if final else RunEnsembles(evaluated)
    return run_fit_stub(problem, ensembles, **settings)
