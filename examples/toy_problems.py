"""Problem factories for the TOML files in this directory."""

import itertools

import numpy as np
from sklearn.datasets import load_wine

import lowlands as ll


def make_spiral_data() -> tuple[np.ndarray, np.ndarray]:
    """Return Lang and Witbrock's two spirals: 194 points, three turns."""
    index = np.arange(97)
    angle, radius = index * np.pi / 16, (104 - index) / 16
    arm = np.column_stack([radius * np.sin(angle), radius * np.cos(angle)])
    return np.vstack([arm, -arm]), np.repeat([1.0, -1.0], 97)


def make_parity_data(bits: int = 8) -> tuple[np.ndarray, np.ndarray]:
    x = np.array(list(itertools.product([-1.0, 1.0], repeat=bits)))
    return x, x.prod(1)


def spirals(hidden: int = 20) -> ll.NetworkProblem:
    x, y = make_spiral_data()
    return ll.NetworkProblem(x, y, hidden, weight_decay=1e-6, holdout=0, name="two spirals")


def parity(bits: int = 8, hidden: int = 5) -> ll.NetworkProblem:
    x, y = make_parity_data(bits)
    return ll.NetworkProblem(x, y, hidden, weight_decay=1e-4, holdout=0, name="parity")


def wine(hidden: int = 3) -> ll.NetworkProblem:
    """Predict alcohol content from other measurements (Forina et al.; in scikit-learn)."""
    table = load_wine(as_frame=True).data
    return ll.NetworkProblem.from_table(
        table, "alcohol", hidden=hidden, weight_decay=1e-4, name="wine"
    )
