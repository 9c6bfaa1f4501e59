"""Problems, strategies and data shared by several test files."""

import itertools
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lowlands as ll
from lowlands.strategies.networks.activations import ACTIVATIONS
from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.networks.losses import LOSSES
from lowlands.strategies.networks.network import Network

ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = Path(os.environ.get("LOWLANDS_DATA", ROOT.parent / "shared/data"))


def get_dataset_path(name):
    if not (DATA_DIRECTORY / name).exists():
        pytest.skip(f"{name} is not in LOWLANDS_DATA")
    return DATA_DIRECTORY / name


def make_problem_without_holdout(x, y, hidden, decay, **settings):
    return ll.NetworkProblem(x, y, hidden, weight_decay=decay, holdout=0, **settings)


def make_xor_problem(decay=1e-4):
    x = np.array(list(itertools.product([-1.0, 1.0], repeat=2)))
    return make_problem_without_holdout(x, x.prod(1), (4,), decay)


def make_friedman_frame(row_count=120, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random((row_count, 5))
    y = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + 10 * x[:, 3]
    return pd.DataFrame(x, columns=list("abcde")).assign(y=y + rng.normal(size=row_count))


def make_friedman_problem(hidden=(3,), decay=1e-3, row_count=120, **settings):
    frame = make_friedman_frame(row_count)
    return ll.NetworkProblem.from_table(frame, "y", hidden=hidden, weight_decay=decay, **settings)


def make_concrete_problem(decay=1e-5):
    path = get_dataset_path("tables/concrete.csv")
    return ll.NetworkProblem.from_table(path, "strength", weight_decay=decay, holdout=0)


def make_core_strategies():
    return [ll.Restarts(), ll.Islands(), ll.Annealing(), ll.Hopping()]


def create_pycma(start, bounds, seed):
    cma = pytest.importorskip("cma")
    options = {"bounds": list(bounds), "seed": seed, "verbose": -9}
    return cma.CMAEvolutionStrategy(start, 0.5, options)


def extract_code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def make_network(widths, activation="tanh", loss="mse", decay=0.0):
    return Network(Layout(tuple(widths)), ACTIVATIONS[activation], LOSSES[loss], decay)
