"""The random generator passed to a user's function, with a state set by the task and the call.

A call therefore gets the same random numbers on any worker, whether or not its task was
checkpointed earlier.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence

from lowlands.strategies.common.annotations import get_signature

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
SPAWN_KEY = 7  # separates these streams from the strategy's stream for the same seed


class CallRng:
    """A generator whose state is reset for each call, which is much faster than creating one.

    Philox is counter-based: each task has its own key, and each call its own counter range.
    """

    def __init__(self) -> None:
        seed_sequence: Any = _CallSeedSequence(self)
        self._bit_generator = np.random.Philox(seed_sequence)
        self._state: Any = self._bit_generator.state
        self.rng = np.random.Generator(self._bit_generator)
        self.evaluation_offset = 0  # the task's evaluation count before the next call
        self.start_task(())

    def __reduce__(self) -> tuple[Any, ...]:
        return CallRng, ()

    def start_task(self, seed: Sequence[int]) -> None:
        """Set the key from a task's `seed`, and reset the counter."""
        sequence = np.random.SeedSequence(list(seed), spawn_key=[SPAWN_KEY])
        key = sequence.generate_state(2, np.uint64).tolist()
        self._state["state"] = {"counter": [0, 0, 0, 0], "key": key}
        self.evaluation_offset = 0

    def prepare_generator(self, cost: int, repeat_previous: bool) -> np.random.Generator:
        """Return the generator for a call that costs `cost` evaluations.

        If `repeat_previous` is true, it gives the same numbers as in the previous call.
        """
        if not repeat_previous:
            self._state["state"]["counter"][2] = self.evaluation_offset
        self._bit_generator.state = self._state
        self.evaluation_offset += cost
        return self.rng

    @property
    def was_used(self) -> bool:
        """Whether the last call used the generator."""
        return bool(self._bit_generator.state["state"]["counter"][0])


class _CallSeedSequence(ISpawnableSeedSequence):
    """A seed sequence that makes `rng.spawn` depend on the call, and not on earlier spawns."""

    def __init__(self, call_rng: CallRng) -> None:
        self._call_rng = call_rng

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.zeros(n_words, dtype)

    def spawn(self, n_children: int) -> list[Any]:
        return np.random.SeedSequence(self._call_rng.rng.integers(2**32, size=4)).spawn(n_children)


@dataclass
class SeededFunction:
    """A function of the point alone, which passes a generator to the user's function."""

    function: Callable[..., Any]
    call_rng: CallRng
    rng_passing_mode: str | None  # from `detect_rng_passing_mode`
    cost: int  # evaluations charged per point
    vectorized: bool = False
    is_jac: bool = False  # if true, it gets the same random numbers as the function at that point

    def __call__(self, point: Any) -> Any:
        cost = self.cost * len(point) if self.vectorized else self.cost
        rng = self.call_rng.prepare_generator(cost, self.is_jac)
        if self.rng_passing_mode == "position":
            return self.function(point, rng)
        return self.function(point, rng=rng) if self.rng_passing_mode else self.function(point)


def detect_rng_passing_mode(function: Any) -> str | None:
    """Return how `function` takes a generator after its point: "position", "name" or None."""
    try:
        _, *other_parameters = get_signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    required = [p for p in other_parameters if p.kind in _POSITIONAL and p.default is p.empty]
    if len(required) == 1:
        return "position"
    for parameter in other_parameters:
        default = parameter.default
        accepts_generator = default is parameter.empty or isinstance(
            default, np.random.Generator | None
        )
        if parameter.name == "rng" and accepts_generator:
            return "position" if parameter.kind == parameter.POSITIONAL_ONLY else "name"
    return None
