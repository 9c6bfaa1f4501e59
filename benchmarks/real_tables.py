"""Real datasets of the prediction benchmark, read without Lowlands, and their splits."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.model_selection import KFold, StratifiedKFold

from benchmarks.cases import DATASET_DIRECTORY

FOLD_COUNT = 5


class Split(NamedTuple):
    """A training set and a test set."""

    x: pd.DataFrame
    y: np.ndarray
    x_test: pd.DataFrame
    y_test: np.ndarray


class RealDataset(NamedTuple):
    """A dataset whose last column is the target."""

    load: Callable[[], pd.DataFrame]
    classify: bool = False
    tuned_on: bool = False
    is_large: bool = False  # a large dataset gets one split and two minutes

    def iter_splits(self, split_count: int = FOLD_COUNT) -> Iterator[Split]:
        """Yield the first `split_count` of five cross-validation splits. Classes count from 0."""
        frame = self.load()
        x = frame.iloc[:, :-1].rename(columns=lambda name: f"x {name}")
        y = frame.iloc[:, -1].to_numpy()
        y = np.unique(y, return_inverse=True)[1] if self.classify else y.astype(float)
        fold_class = StratifiedKFold if self.classify else KFold
        folds = list(fold_class(FOLD_COUNT, shuffle=True, random_state=0).split(x, y))
        for train, test in folds[: 1 if self.is_large else split_count]:
            yield Split(x.iloc[train], y[train], x.iloc[test], y[test])


def _make_file_loader(
    file_name: str, target: Any = None, drop: Any = (), **options: Any
) -> Callable:
    def load() -> pd.DataFrame:
        read = pd.read_excel if file_name.endswith(".xlsx") else pd.read_csv
        frame = read(DATASET_DIRECTORY / file_name, **options)
        frame = frame.dropna(axis=1, how="all").drop(columns=list(drop))
        target_column = frame.columns[-1] if target is None else target
        columns = [*frame.columns.drop(target_column), target_column]
        return frame[columns].dropna(subset=[target_column])

    return load


def _make_sklearn_loader(load: Callable[..., Any]) -> Callable[[], pd.DataFrame]:
    return lambda: load(as_frame=True).frame


def _load_adult() -> pd.DataFrame:
    names = "adult-train.csv", "adult-test.csv"
    options = {"header": None, "skipinitialspace": True, "na_values": "?"}
    frames = [pd.read_csv(DATASET_DIRECTORY / name, **options) for name in names]
    frame = pd.concat(frames, ignore_index=True)
    frame[14] = frame[14].str.rstrip(".")
    return frame


_ENERGY_FILE = "ENB2012_data.xlsx"
REAL_DATASETS = {
    "concrete": RealDataset(_make_file_loader("concrete.csv"), tuned_on=True),
    "energy (heating)": RealDataset(
        _make_file_loader(_ENERGY_FILE, "Y1", ["Y2"], engine="calamine"), tuned_on=True
    ),
    "red wine": RealDataset(_make_file_loader("winequality-red.csv", sep=";"), tuned_on=True),
    "diabetes": RealDataset(_make_sklearn_loader(datasets.load_diabetes), tuned_on=True),
    "sonar": RealDataset(_make_file_loader("sonar.csv", header=None), classify=True, tuned_on=True),
    "German credit": RealDataset(
        _make_file_loader("german.csv", header=None), classify=True, tuned_on=True
    ),
    "iris": RealDataset(_make_sklearn_loader(datasets.load_iris), classify=True, tuned_on=True),
    "pollution": RealDataset(
        _make_file_loader("pollution.csv", "pm2.5", ["No"]), tuned_on=True, is_large=True
    ),
    "yacht": RealDataset(_make_file_loader("yacht_hydrodynamics.data", sep=r"\s+", header=None)),
    "energy (cooling)": RealDataset(
        _make_file_loader(_ENERGY_FILE, "Y2", ["Y1"], engine="calamine")
    ),
    "auto-mpg": RealDataset(_make_file_loader("auto-mpg.csv", "mpg", ["name"], na_values="?")),
    "penguins (mass)": RealDataset(_make_file_loader("penguins.csv", "body_mass_g")),
    "breast cancer": RealDataset(_make_sklearn_loader(datasets.load_breast_cancer), classify=True),
    "digits": RealDataset(_make_sklearn_loader(datasets.load_digits), classify=True),
    "mammography": RealDataset(_make_file_loader("mammography.csv", header=None), classify=True),
    "adult": RealDataset(_load_adult, classify=True, is_large=True),
}
