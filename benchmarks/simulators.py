"""Standard noise-free simulators, each a formula on bounded inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Simulator(NamedTuple):
    """A formula that takes one array per input, and the range of each input."""

    formula: Callable[..., np.ndarray]
    ranges: tuple[tuple[float, float], ...]

    def sample_data(self, sample_count: int = 600, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Sample inputs uniformly within `ranges`, and return them with their outputs."""
        shape = sample_count, len(self.ranges)
        lower, upper = np.transpose(self.ranges)
        x = np.random.default_rng(seed).uniform(lower, upper, shape)
        return x, self.formula(*x.T)


def _compute_cycle_time(*inputs: np.ndarray) -> np.ndarray:
    """Compute the cycle time of a piston (Kenett and Zacks, 1998)."""
    mass, area, volume, spring, pressure, ambient, gas = inputs
    force = pressure * area + 19.62 * mass - spring * volume / area
    work = pressure * volume * ambient / gas
    swept = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * work) - force)
    return 2 * np.pi * np.sqrt(mass / (spring + area**2 * work / swept**2))


def _compute_voltage(*inputs: np.ndarray) -> np.ndarray:
    """Compute the midpoint voltage of a push-pull circuit (Ben-Ari and Steinberg, 2007)."""
    base_1, base_2, feedback, collector_1, collector_2, gain = inputs
    load = gain * (collector_2 + 9)
    base = 12 * base_2 / (base_1 + base_2) + 0.74
    numerator = base * load + 11.35 * feedback + 0.74 * feedback * load / collector_1
    return numerator / (load + feedback)


def _compute_flow(*inputs: np.ndarray) -> np.ndarray:
    """Compute the water flow through a borehole (Harper and Gupta, 1983)."""
    radius, influence_radius, upper, upper_head, lower, lower_head, length, conductivity = inputs
    log_ratio = np.log(influence_radius / radius)
    resistance = 1 + 2 * length * upper / (log_ratio * radius**2 * conductivity) + upper / lower
    return 2 * np.pi * upper * (upper_head - lower_head) / (log_ratio * resistance)


def _compute_wing_weight(*inputs: np.ndarray) -> np.ndarray:
    """Compute the wing weight of a light aircraft (Forrester, Sobester and Keane, 2008)."""
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint = inputs
    cosine = np.cos(np.radians(sweep))
    shape = (aspect / cosine**2) ** 0.6 * taper**0.04 * (100 * thickness / cosine) ** -0.3
    size = area**0.758 * fuel**0.0035 * pressure**0.006 * (load * gross) ** 0.49
    return 0.036 * shape * size + area * paint


def _compute_reach(*inputs: np.ndarray) -> np.ndarray:
    """Compute the reach of a four-segment robot arm (An and Owen, 2001)."""
    angles = np.cumsum(inputs[:4], axis=0)
    return np.abs((np.array(inputs[4:]) * np.exp(1j * angles)).sum(0))


def _compute_friedman(*inputs: np.ndarray) -> np.ndarray:
    """Compute Friedman's first function (1991)."""
    a, b, c, d, e = inputs
    return 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e


def _compute_ishigami(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Compute Ishigami and Homma's function (1990)."""
    return np.sin(a) + 7 * np.sin(b) ** 2 + 0.1 * c**4 * np.sin(a)


def _compute_dette(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Compute Dette and Pepelyshev's curved function (2010)."""
    squared_terms = 4 * (a - 2 + 8 * b - 8 * b**2) ** 2 + (3 - 4 * b) ** 2
    return squared_terms + 16 * np.sqrt(c + 1) * (2 * c - 1) ** 2


_PISTON_RANGES = (
    (30, 60),
    (0.005, 0.02),
    (0.002, 0.01),
    (1000, 5000),
    (9e4, 11e4),
    (290, 296),
    (340, 360),
)
_CIRCUIT_RANGES = (50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)
_AQUIFER_RANGES = (63_070, 115_600), (990, 1110), (63.1, 116), (700, 820)
_BOREHOLE_RANGES = (0.05, 0.15), (100, 50_000), *_AQUIFER_RANGES, (1120, 1680), (9855, 12_045)
_WING_RANGES = (150, 200), (220, 300), (6, 10), (-10, 10), (16, 45), (0.5, 1), (0.08, 0.18)
_WING_LOAD_RANGES = (2.5, 6), (1700, 2500), (0.025, 0.08)

SIMULATORS = {
    "borehole": Simulator(_compute_flow, _BOREHOLE_RANGES),
    "piston": Simulator(_compute_cycle_time, _PISTON_RANGES),
    "robot arm": Simulator(_compute_reach, ((0, 2 * np.pi),) * 4 + ((0, 1),) * 4),
    "Ishigami": Simulator(_compute_ishigami, ((-np.pi, np.pi),) * 3),
    "wing weight": Simulator(_compute_wing_weight, _WING_RANGES + _WING_LOAD_RANGES),
    "circuit": Simulator(_compute_voltage, _CIRCUIT_RANGES),
    "Friedman": Simulator(_compute_friedman, ((0, 1),) * 5),
    "Dette": Simulator(_compute_dette, ((0, 1),) * 3),
}
TUNED_SIMULATORS = ("borehole", "piston", "robot arm", "Ishigami")
