"""An editor that adds and removes the units of one hidden layer of a network.

It uses the objective's sample of rows, which is feature-major with a last unit of ones for the
bias. Its multiplications are charged as equivalent passes over the training rows.
"""

import math

import numpy as np

from lowlands.strategies.networks.layout import Layout
from lowlands.strategies.operators.context_protocol import OperatorContext

NEWTON_STEPS = 2  # per refit; the subsequent descent completes the fit
NEWTON_DAMPING = 0.5  # step fraction, since the outputs are refitted as if they were independent
MIN_RIDGE = 1e-10  # used if there is no weight decay
JITTER = 1e-13  # times a matrix's trace; keeps it invertible when units are identical
MIN_INCOMING_NORM = 0.5  # of a new unit; with less it is nearly linear, and so redundant
SPLIT_NOISE_SCALE = 0.3  # of the unit's RMS weight; closer copies merge again
NEW_OUTGOING_SCALE = 0.3  # of a typical weight; keeps decay from erasing a new unit before a refit


def sample_hidden_layer(rng: np.random.Generator, layout: Layout) -> int:
    """Sample the depth of a hidden layer, with probability proportional to its width."""
    cumulative_widths = np.cumsum(layout.hidden)
    unit = rng.integers(cumulative_widths[-1])
    return int(np.searchsorted(cumulative_widths, unit, side="right"))


class LayerEditor:
    """An editor of one hidden layer, with its activations `units` and its input values `inputs`."""

    def __init__(self, context: OperatorContext, weights: np.ndarray) -> None:
        network = context.objective.network
        rows = context.objective.rows
        assert network
        assert rows
        self._context = context
        self._multiplications_per_pass = context.objective.size * rows.row_count
        self._multiplication_count = 0
        self._ridge = max(network.decay * network.averaged_output_count, MIN_RIDGE)
        self.activation, self.loss = network.activation_and_loss
        self.layout = network.layout
        self.layers = self.layout.split_weights(weights)
        self.depth = sample_hidden_layer(context.rng, self.layout)
        self.is_last = self.depth == len(self.layout.hidden) - 1
        self.inputs, self.targets = rows.sample
        self._row_weights = rows.sample_weights
        self._row_count = self.inputs.shape[1]
        for layer in self.layers[: self.depth]:
            self.inputs = self._compute_activations(self._multiply_and_count(layer, self.inputs))
        self.units = self._compute_activations(self._multiply_and_count(self.incoming, self.inputs))

    @property
    def incoming(self) -> np.ndarray:
        """The incoming weights (units, inputs + 1) of the edited layer."""
        return self.layers[self.depth]

    def _multiply_and_count(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        self._multiplication_count += a.shape[0] * b.size
        return a @ b

    def _compute_activations(self, preactivations: np.ndarray) -> np.ndarray:
        units = np.ones((len(preactivations) + 1, self._row_count))
        units[:-1] = self.activation.value(np, preactivations)
        return units

    def _apply_row_weights(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (any, rows) times the row weights, as one factor of a sum over rows."""
        return values if self._row_weights is None else values * self._row_weights

    def _compute_moments(self, values: np.ndarray) -> np.ndarray:
        """Return the weighted means (any, units + 1) of `values` (any, rows) times each unit."""
        sums = self._multiply_and_count(self._apply_row_weights(values), self.units.T)
        return sums / self._row_count

    def _compute_inverse_gram(self) -> np.ndarray:
        gram = self._compute_moments(self.units)
        gram.flat[:: len(gram) + 1] += self._ridge + JITTER * gram.trace()
        return np.linalg.inv(gram)

    def _compute_predictions(self, last_units: np.ndarray) -> np.ndarray:
        """Return the predictions (rows, outputs), in the layout that the loss formulas take."""
        return self.loss.link.apply(np, self._multiply_and_count(self.layers[-1], last_units).T)

    def compute_deltas(self) -> np.ndarray:
        """Return the loss's derivatives with respect to the next layer's pre-activations.

        The result is (next layer's units, rows), and is correct up to a constant factor.
        """
        units = self.units
        derivatives = []
        for layer in self.layers[self.depth + 1 : -1]:
            preactivations = self._multiply_and_count(layer, units)
            units = self._compute_activations(preactivations)
            derivatives.append(self.activation.derivative(np, preactivations, units[:-1]))
        deltas = self.loss.derivative(np, self._compute_predictions(units), self.targets.T).T
        reversed_layers = self.layers[: self.depth + 1 : -1]
        for layer, derivative in zip(reversed_layers, derivatives[::-1], strict=True):
            deltas = self._multiply_and_count(layer[:, :-1].T, deltas) * derivative
        return self._apply_row_weights(deltas)

    def add_units(self, incoming: np.ndarray, outgoing: np.ndarray) -> None:
        """Add k units with weights `incoming` (k, inputs + 1) and `outgoing` (next units, k)."""
        values = self._compute_activations(self._multiply_and_count(incoming, self.inputs))
        self.layers[self.depth] = np.vstack([incoming, self.incoming])
        self.layers[self.depth + 1] = np.hstack([outgoing, self.layers[self.depth + 1]])
        self.units = np.vstack([values[:-1], self.units])

    def split_unit(self, unit: int) -> None:
        """Split `unit` into two symmetrically perturbed copies that share its outgoing weights."""
        incoming = self.incoming[unit]
        rms_weight = math.sqrt(incoming @ incoming / len(incoming))
        offset = SPLIT_NOISE_SCALE * rms_weight * self._context.rng.standard_normal(len(incoming))
        new_incoming = incoming + offset
        incoming -= offset
        preactivations = self._multiply_and_count(incoming[None], self.inputs)
        self.units[unit] = self.activation.value(np, preactivations)
        outgoing = self.layers[self.depth + 1][:, unit, None]
        outgoing /= 2
        self.add_units(new_incoming[None], outgoing)

    def remove_units(self, unit_count: int, rank_exponent: float = math.inf) -> None:
        """Remove `unit_count` units by backward elimination, compensating with the other units.

        Each step removes the unit of rank floor(units * u ** rank_exponent), where u is uniform and
        rank 0 has the lowest saliency.
        """
        inverse = self._compute_inverse_gram()
        outgoing = self.layers[self.depth + 1]
        remaining_units = list(range(len(self.units) - 1))
        for _ in range(unit_count):
            squared_norms = (outgoing[:, remaining_units] ** 2).sum(0)
            saliencies = squared_norms / inverse[remaining_units, remaining_units]
            rank = int(len(remaining_units) * self._context.rng.random() ** rank_exponent)
            unit = remaining_units.pop(saliencies.argsort()[rank])
            coefficients = inverse[unit] / inverse[unit, unit]
            outgoing = outgoing - outgoing[:, unit, None] * coefficients
            inverse = inverse - inverse[:, unit, None] * coefficients
        self.layers[self.depth] = self.incoming[remaining_units]
        self.layers[self.depth + 1] = outgoing[:, [*remaining_units, -1]]
        self.units = self.units[[*remaining_units, -1]]

    def sample_candidates(
        self, deltas: np.ndarray, templates: np.ndarray, candidate_count: int
    ) -> np.ndarray:
        """Sample new units, each centred on a poorly fitted row, with a norm like a template's.

        `templates` are the incoming weights of existing units. One third of the candidates point
        towards another row, one third approximately along their template, and the rest in random
        directions.
        """
        rng = self._context.rng
        inputs = self.inputs[:-1]
        cumulative_errors = np.cumsum(np.abs(deltas).sum(0))
        error_levels = rng.random(candidate_count) * cumulative_errors[-1]
        rows = np.searchsorted(cumulative_errors, error_levels).clip(max=self._row_count - 1)
        centers = inputs[:, rows].T
        template_weights = templates[rng.integers(len(templates), size=candidate_count), :-1]
        template_norms = np.sqrt(np.vecdot(template_weights, template_weights))[:, None]
        directions = rng.standard_normal(centers.shape) / np.sqrt(len(inputs))
        third = candidate_count // 3
        other_rows = rng.integers(self._row_count, size=third)
        directions[:third] = centers[:third] - inputs[:, other_rows].T
        template_directions = template_weights / (template_norms + 1e-12)
        directions[third : 2 * third] += 2 * template_directions[third : 2 * third]
        directions /= np.sqrt(np.vecdot(directions, directions))[:, None] + 1e-12
        norm_factors = np.exp(0.5 * rng.standard_normal((candidate_count, 1)))
        directions *= np.maximum(template_norms, MIN_INCOMING_NORM) * norm_factors
        return np.column_stack([directions, -np.vecdot(directions, centers)])

    def add_best_candidate(self, candidates: np.ndarray, deltas: np.ndarray) -> None:
        """Add the candidate whose part orthogonal to the current units best matches `deltas`."""
        values = self.activation.value(np, self._multiply_and_count(candidates, self.inputs))
        weighted = self._apply_row_weights(values)
        overlap = self._multiply_and_count(weighted, self.units.T) / self._row_count
        projection = overlap @ self._compute_inverse_gram()
        mean_squares = np.vecdot(weighted, values) / self._row_count
        residual_variances = mean_squares - np.vecdot(projection, overlap)
        unit_correlations = self._multiply_and_count(self.units, deltas.T)
        correlations = self._multiply_and_count(values, deltas.T) - projection @ unit_correlations
        scores = np.vecdot(correlations, correlations) / (np.abs(residual_variances) + self._ridge)
        best = np.argmax(scores)
        typical_weight = np.abs(self.layers[self.depth + 1]).mean()
        max_correlation = np.abs(correlations[best]).max() + 1e-300
        outgoing = -NEW_OUTGOING_SCALE * typical_weight * correlations[best] / max_correlation
        self.add_units(candidates[best, None], outgoing[:, None])

    def refit_output_layer(self) -> None:
        """Refit the output layer, if the edited layer is the last hidden layer.

        The fit is exact for a sum of squares. Other losses use damped Newton steps, one output at a
        time.
        """
        if not self.is_last:
            return
        if self.loss.is_sum_of_squares:
            self.layers[-1] = self._compute_moments(self.targets) @ self._compute_inverse_gram()
            return
        identity = np.eye(len(self.units))
        output_layer = self.layers[-1]
        for _ in range(NEWTON_STEPS):
            predictions = self._compute_predictions(self.units)
            deltas = self.loss.derivative(np, predictions, self.targets.T).T
            gradients = self._compute_moments(deltas)
            for k, curvature in enumerate(self.loss.curvature(np, predictions, self.targets.T).T):
                hessian = self._compute_moments(self.units * curvature)
                hessian += (2 * self._ridge + JITTER * hessian.trace()) * identity
                step = np.linalg.solve(hessian, gradients[k] + 2 * self._ridge * output_layer[k])
                output_layer[k] -= NEWTON_DAMPING * step

    def finalize_weights(self) -> np.ndarray:
        """Charge the multiplications to the budget, and return the flat weights."""
        pass_count = self._multiplication_count / self._multiplications_per_pass
        self._context.charge_evaluations(pass_count)
        return self.layout.join_layers(self.layers)
