"""Benchmark networks, defined without Lowlands so that every baseline gets the same loss."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logsumexp
from sklearn import datasets

from benchmarks.simulators import SIMULATORS
from examples.toy_problems import make_parity_data, make_spiral_data

DATASET_DIRECTORY = (
    Path(os.environ.get("LOWLANDS_DATA", Path(__file__).parents[2] / "shared/data")) / "tables"
)

Dataset = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class BenchmarkCase:
    """A tanh network on standardised data, with the time budget of each baseline."""

    title: str
    load: Callable[[], Dataset]
    hidden: tuple[int, ...]
    decay: float
    classify: bool = False
    seconds: float = 6.0
    tuned_on: bool = True

    @cached_property
    def data(self) -> Dataset:
        """The inputs (rows, features) and targets (rows, outputs), one-hot for classification."""
        x, y = self.load()
        if self.classify:
            return _standardize_columns(x), (y[:, None] == np.unique(y)).astype(float)
        return _standardize_columns(x), _standardize_columns(y.reshape(len(y), -1))

    @property
    def widths(self) -> tuple[int, ...]:
        x, y = self.data
        return (x.shape[1], *self.hidden, y.shape[1])

    @property
    def size(self) -> int:
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in itertools.pairwise(self.widths))

    @property
    def name(self) -> str:
        return f"{self.title} {'-'.join(map(str, self.widths))}"

    def compute_outputs(self, w: Any, x: Any, xp: Any = np) -> Any:
        """Evaluate the network with weights `w` on inputs `x`; `xp` is NumPy or JAX."""
        offset = 0
        for fan_in, fan_out in itertools.pairwise(self.widths):
            x = xp.tanh(x) if offset else x
            bias_offset = offset + fan_in * fan_out
            matrix = w[offset:bias_offset].reshape(fan_out, fan_in)
            offset = bias_offset + fan_out
            x = x @ matrix.T + w[bias_offset:offset]
        return x

    def compute_loss(self, w: Any, xp: Any = np, log_sum_exp: Any = logsumexp) -> Any:
        x, y = self.data
        z = self.compute_outputs(w, x, xp)
        data_loss = log_sum_exp(z, axis=1) - (z * y).sum(1) if self.classify else (z - y) ** 2
        return data_loss.mean() + self.decay * (w @ w)

    def build_problem(self, **settings: Any) -> Any:
        """Build a Lowlands problem with the same loss as `compute_loss`."""
        import lowlands as ll

        x, y = self.data
        return ll.NetworkProblem(
            x,
            y.argmax(1) if self.classify else y,
            hidden=self.hidden,
            loss="cross_entropy" if self.classify else "mse",
            weight_decay=self.decay,
            standardize=False,
            holdout=0,
            **settings,
        )


def _standardize_columns(array: np.ndarray) -> np.ndarray:
    array = np.asarray(array, float)
    return (array - array.mean(0)) / np.where(array.std(0) > 0, array.std(0), 1)


def _make_loader(file_name: str, target_count: int = 1, **options: Any) -> Callable[[], Dataset]:
    def load() -> Dataset:
        if file_name.endswith(".xlsx"):
            frame = pd.read_excel(DATASET_DIRECTORY / file_name, engine="calamine")
        else:
            frame = pd.read_csv(DATASET_DIRECTORY / file_name, **options)
        frame = frame.dropna(axis=1, how="all").dropna()
        x, y = frame.iloc[:, :-target_count], frame.iloc[:, -target_count:]
        return x.to_numpy(), y.to_numpy().squeeze()

    return load


def load_digits() -> Dataset:
    return datasets.load_digits(return_X_y=True)


load_piston = SIMULATORS["piston"].sample_data
load_circuit = SIMULATORS["circuit"].sample_data
load_concrete = _make_loader("concrete.csv")
load_wine = _make_loader("winequality-red.csv", sep=";")
load_yacht = _make_loader("yacht_hydrodynamics.data", sep=r"\s+", header=None)
load_airfoil = _make_loader("airfoil_self_noise.dat", sep=r"\s+", header=None)
load_energy = _make_loader("ENB2012_data.xlsx", target_count=2)
load_sonar = _make_loader("sonar.csv", header=None)


def load_cars() -> Dataset:
    frame = pd.read_csv(DATASET_DIRECTORY / "auto-mpg.csv", na_values="?")
    frame = frame.drop(columns="name").dropna()
    return frame.iloc[:, 1:].to_numpy(), frame.mpg.to_numpy()


load_cancer = partial(datasets.load_breast_cancer, return_X_y=True)
load_diabetes = partial(datasets.load_diabetes, return_X_y=True)
load_noisy_friedman = partial(datasets.make_friedman1, 2000, noise=1, random_state=0)
load_mammography = _make_loader("mammography.csv", header=None)
make_held_out_case = partial(BenchmarkCase, tuned_on=False)

CASES = {
    "concrete": BenchmarkCase("concrete", load_concrete, (8,), 1e-5),
    "spirals": BenchmarkCase("two spirals", make_spiral_data, (20,), 1e-6),
    "parity": BenchmarkCase("8-bit parity", make_parity_data, (5,), 1e-4),
    "wine": BenchmarkCase("red wine", load_wine, (12, 8), 1e-4),
    "digits": BenchmarkCase("digits", load_digits, (24,), 1e-4, classify=True, seconds=15),
    "yacht": BenchmarkCase("yacht", load_yacht, (4,), 1e-5),
    "energy": BenchmarkCase("energy", load_energy, (14,), 1e-5),
    "deep-spirals": BenchmarkCase("two spirals", make_spiral_data, (10, 10), 1e-5, classify=True),
    "sonar": BenchmarkCase("sonar", load_sonar, (6,), 1e-3, classify=True),
    "deep-digits": BenchmarkCase("digits", load_digits, (56, 16), 1e-4, classify=True, seconds=20),
    "piston": BenchmarkCase("piston", load_piston, (12,), 1e-8),
    "circuit": BenchmarkCase("circuit", load_circuit, (8,), 1e-8),
    "cars": make_held_out_case("auto-mpg", load_cars, (7,), 1e-4),
    "cancer": make_held_out_case("breast cancer", load_cancer, (5,), 1e-4, classify=True),
    "diabetes": make_held_out_case("diabetes", load_diabetes, (6, 4), 1e-4),
    "friedman": make_held_out_case("Friedman with noise", load_noisy_friedman, (10,), 1e-5),
    "mammography": make_held_out_case("mammography", load_mammography, (6,), 1e-5, classify=True),
    "borehole": make_held_out_case("borehole", SIMULATORS["borehole"].sample_data, (10,), 1e-8),
    "ishigami": make_held_out_case("Ishigami", SIMULATORS["Ishigami"].sample_data, (8, 6), 1e-8),
}
