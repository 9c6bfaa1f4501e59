"""The network of a `PolicyProblem`, restorable from stored settings without user code."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from lowlands.data.encoding.column_encoders import ColumnEncoder, NumericEncoder
from lowlands.data.encoding.table_encoder import TableEncoder
from lowlands.models.model import Model
from lowlands.settings import MAX_PARAMETERS, NetworkSettings
from lowlands.strategies.common.settings import PositiveInt, Settings, declare_setting
from lowlands.strategies.networks import activations, losses
from lowlands.strategies.networks.ensemble import Ensemble, EnsembleComponent
from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.networks.network import Network

POLICY_KIND = "policy"  # the problem's `kind` in a manifest

ColumnNames = Annotated[tuple[str, ...], Field(min_length=1)]


class PolicyArchitecture(Settings):
    """The layers of a policy network."""

    inputs: PositiveInt | ColumnNames = Field(
        description="The number of values in an observation, or their names."
    )
    outputs: PositiveInt | ColumnNames = Field(
        description="The number of the policy's outputs, or their names."
    )
    hidden: PositiveInt | tuple[PositiveInt, ...] = declare_setting(
        (4,), "Units in each hidden layer; () makes the policy linear."
    )
    activation: str = NetworkSettings.model_fields["activation"]  # type: ignore[assignment]
    squash: bool = declare_setting(
        False, "Pass the outputs through tanh, so that they lie within -1 and 1."
    )

    @model_validator(mode="after")
    def _validate_architecture(self) -> Self:
        if self.layout.size > MAX_PARAMETERS:
            raise ValueError(
                f"the policy has {self.layout.size:,} weights; the limit is {MAX_PARAMETERS:,}"
            )
        names = [*_get_column_names(self.inputs, "x"), *_get_column_names(self.outputs, "y")]
        if len(set(names)) < len(names):
            duplicate = next(name for name in names if names.count(name) > 1)
            raise ValueError(
                f'the names of inputs and outputs must be unique, got "{duplicate}" more than once'
            )
        return self

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "PolicyArchitecture":
        """Create the architecture from a problem's `settings`, ignoring unrelated keys."""
        names = PolicyArchitecture.model_fields
        return PolicyArchitecture(**{name: settings[name] for name in names})

    @property
    def layout(self) -> Layout:
        """The offsets of the layers in the weight vector."""
        hidden = (self.hidden,) if isinstance(self.hidden, int) else self.hidden
        return Layout((_count_columns(self.inputs), *hidden, _count_columns(self.outputs)))

    @property
    def network(self) -> Network:
        """The network. Its loss only selects the output link function."""
        loss = losses.SQUASHED if self.squash else losses.get_default_loss("regression")
        return Network(self.layout, activations.get_activation(self.activation), loss)

    def build_model(self, weights: np.ndarray) -> Model:
        """Build a model from `weights` (k, size) that takes unscaled observations."""
        inputs = _get_column_names(self.inputs, "x")
        outputs = _get_column_names(self.outputs, "y")
        is_named = not isinstance(self.inputs, int)
        encoder = TableEncoder(
            _create_column_encoders(inputs),
            _create_column_encoders(outputs),
            names=inputs,
            has_column_names=is_named,
        )
        component = EnsembleComponent.from_network(self.network, weights, POLICY_KIND)
        return Model(encoder, Ensemble([component]))


def _count_columns(count_or_names: int | tuple[str, ...]) -> int:
    return count_or_names if isinstance(count_or_names, int) else len(count_or_names)


def _get_column_names(count_or_names: int | tuple[str, ...], prefix: str) -> list[str]:
    if isinstance(count_or_names, int):
        return [f"{prefix}{index}" for index in range(count_or_names)]
    return list(count_or_names)


def _create_column_encoders(names: list[str]) -> list[ColumnEncoder]:
    return [NumericEncoder(name, low=-1.0, high=1.0, has_range=False) for name in names]
