"""The built-in network as a policy, which a user's loss calls as a function of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted
from numpy.typing import ArrayLike

from lowlands.strategies.common.errors import InvalidObjectiveError, LowlandsError
from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.networks.network import Network
from lowlands.strategies.objectives.black_box.call_rng import detect_rng_passing_mode
from lowlands.strategies.objectives.black_box.function_wrapper import UserFunction
from lowlands.strategies.objectives.black_box.objective import FunctionObjective
from lowlands.strategies.objectives.black_box.policy_numba_type import PolicyType
from lowlands.strategies.objectives.black_box.search_space import FunctionSearchSpace
from lowlands.strategies.objectives.search_space import Distribution, NetworkSearchSpace


class Policy:
    """A network with its weights, which a `PolicyProblem` passes to your loss.

    Call it with one observation (inputs,) to get the outputs (outputs,), or with a 2-D array of
    observations. Both also work inside a Numba-compiled function.

    Args:
        policy_type: The network's layers and activation. `PolicyProblem.policy` supplies it.
        weights: (size,) weights.

    Attributes:
        weights: The weights, for example to penalise their norm.

    Example:
        >>> action = int(policy(observation).argmax())
    """

    def __init__(self, policy_type: PolicyType, weights: np.ndarray) -> None:
        # Numba reads this attribute to dispatch without calling Python.
        self._numba_type_ = policy_type
        self.weights = weights
        self._layers: list[tuple[np.ndarray, np.ndarray]] = []

    def __call__(self, x: ArrayLike) -> np.ndarray:
        policy_type = self._numba_type_
        if not self._layers:
            layers = policy_type.layout.split_weights(self.weights)
            self._layers = [(layer[:, :-1].T.copy(), layer[:, -1].copy()) for layer in layers]
        try:
            values = np.asarray(x, float)
        except (TypeError, ValueError):
            raise InvalidObjectiveError(f"{policy_type.usage_message}; got {x!r:.60}") from None
        if values.ndim > 2 or values.shape[-1:] != policy_type.layout.widths[:1]:
            raise InvalidObjectiveError(
                f"{policy_type.usage_message}; got the shape {values.shape}"
            )
        for depth, (matrix, biases) in enumerate(self._layers):
            values = (policy_type.activation.value(np, values) if depth else values).dot(matrix)
            values += biases
        return np.tanh(values) if policy_type.squash else values


@dataclass
class PolicyLoss:
    """The user's loss as a function of the weights."""

    loss: Callable[..., Any]
    policy_type: PolicyType
    rng_passing_mode: str | None  # from `detect_rng_passing_mode`

    def __call__(self, weights: np.ndarray, rng: np.random.Generator) -> Any:
        policy = Policy(self.policy_type, weights)
        if self.rng_passing_mode == "position":
            return self.loss(policy, rng)
        return self.loss(policy, rng=rng) if self.rng_passing_mode else self.loss(policy)

    def compile_loss(self) -> None:
        """Compile a Numba loss in advance, since a compilation error would recur at every call."""
        loss: Any = self.loss
        if not is_jitted(loss) or loss.signatures:
            return
        generator_type = numba.typeof(np.random.default_rng(0))
        signature = (self.policy_type, generator_type)[: 2 if self.rng_passing_mode else 1]
        try:
            if loss.__code__.co_argcount == len(signature):
                loss.compile(signature)
        except numba.NumbaError as error:
            raise LowlandsError(f"Numba cannot compile {loss.__name__}: {error}") from None


class PolicySearchSpace(FunctionSearchSpace):
    """Unbounded weights, with the sampling of a network and the step scale of a function."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(np.outer([-np.inf, np.inf], np.ones(layout.size)), None)
        self._network_space = NetworkSearchSpace(layout)

    def sample_points(
        self, rng: np.random.Generator, point_count: int, spread: float, distribution: Distribution
    ) -> np.ndarray:
        return self._network_space.sample_points(rng, point_count, spread, distribution)


class PolicyObjective(FunctionObjective):
    """An unbounded function objective whose weights are those of a network."""

    network: Network

    def __init__(
        self,
        loss: Callable[..., Any],
        policy_type: PolicyType,
        *,
        evaluation_seconds: float,
        noisy: bool | None,
    ) -> None:
        self.policy_loss = PolicyLoss(loss, policy_type, detect_rng_passing_mode(loss))
        self.network = Network(policy_type.layout, policy_type.activation, None)
        function = UserFunction(self.policy_loss, "2-point", has_residuals=False, vectorized=False)
        super().__init__(
            function.bind_call_rng(),
            PolicySearchSpace(policy_type.layout),
            evaluation_seconds=evaluation_seconds,
            noisy=noisy,
        )

    def prepare_kernels(self) -> None:
        super().prepare_kernels()
        self.policy_loss.compile_loss()
