"""The compiled steps of a chain: Langevin dynamics in float32, with a mass per weight.

The energy is the negative log-likelihood plus sum(prior w^2) / 2. In equilibrium a weight's mean
squared gradient equals its curvature, so it serves as the mass, and one step size suits every
dataset. There is no Metropolis test. A thermostat removes the excess kinetic energy from
discretisation and minibatch noise, from each weight in proportion to the likelihood's fraction of
its mass. Cooling prior-dominated weights too would shrink them and their sampled priors until the
network collapses to zero.
"""

import math
from typing import NamedTuple

import numpy as np

from lowlands.strategies.kernels.jit import jit_entry_point, jit_internal
from lowlands.strategies.kernels.losses import sum_losses
from lowlands.strategies.kernels.simd import (
    WIDE,
    Pointer,
    broadcast_scalar,
    compute_abs,
    compute_sqrt,
    count_lanes,
    fma,
    load_vector,
    offset_pointer,
    reduce_sum,
    select_if_less,
    store_vector,
)
from lowlands.strategies.kernels.tiles import TILE_ROWS
from lowlands.strategies.local.state import get_row
from lowlands.strategies.objectives.mlp.forward_backward import (
    DELTAS,
    KernelNetwork,
    backward,
    forward,
    get_tile,
)

# Row indices of a chain's vectors, which are padded to a multiple of the SIMD width.
WEIGHTS = 0
VELOCITY = 1  # has unit variance at the target temperature
SQUARED_GRADIENT = 2  # moving average, for the likelihood term
PRIOR_PRECISION = 3  # 1 on the padding
MEAN_WEIGHTS = 4  # over the latest block
GRADIENT = 5
INVERSE_SQRT_MASS = 6
VECTOR_COUNT = 7

# Relative, per step; limits the correction of a chain that is nearly at rest.
MAX_VELOCITY_INCREASE = 0.1


class Likelihood(NamedTuple):
    """The energy of each output: multiplier * loss(scale * pre-activation, scale * target)."""

    scales: np.ndarray  # (outputs,)
    multipliers: np.ndarray  # (outputs,)
    redescent_threshold: float  # beyond this scaled error, a row's influence decays
    # (outputs,): accumulates the weighted squared derivatives of the loss.
    squared_derivatives: np.ndarray
    targets: np.ndarray  # scratch for a tile (outputs + 1, TILE_ROWS)


class StepBlock(NamedTuple):
    """The Langevin steps between two Gibbs updates of the prior and noise precisions."""

    step_count: int
    first_batch: int  # minibatches are used cyclically
    batch_count: int  # per pass over the rows
    step_size: float  # in conditional standard deviations of a weight
    mass_update_rate: float  # of SQUARED_GRADIENT, per step
    damping: float  # fraction of the excess speed that the thermostat removes per step


@jit_internal
def _compute_output_deltas(
    net: KernelNetwork, likelihood: Likelihood, y: Pointer, offset: int, row_count: int
) -> None:
    """Compute the energy's derivatives for a tile's outputs, which start at `offset`."""
    output_count = net.widths[-1]
    z = offset_pointer(net.scratch, offset)
    delta = offset_pointer(get_row(net.scratch, DELTAS), offset)
    targets = offset_pointer(likelihood.targets, 0)
    weight_offset = output_count * TILE_ROWS  # the row weights follow the targets
    for r in range(0, row_count, count_lanes(z)):
        store_vector(targets, weight_offset + r, load_vector(y, weight_offset + r))
        for o in range(output_count):
            i = o * TILE_ROWS + r
            store_vector(z, i, load_vector(z, i) * likelihood.scales[o])
            store_vector(targets, i, load_vector(y, i) * likelihood.scales[o])
    sum_losses(net.loss, (delta, z, targets, output_count, row_count))
    threshold = likelihood.redescent_threshold
    for o in range(output_count):
        squares = broadcast_scalar(z, 0.0)
        for r in range(0, row_count, count_lanes(z)):
            i = o * TILE_ROWS + r
            error = compute_abs(load_vector(z, i) - load_vector(targets, i))
            attenuation = select_if_less(threshold, error, threshold / error, 1.0)
            derivative = load_vector(delta, i) * attenuation * attenuation
            weight = load_vector(y, weight_offset + r)
            divisor = select_if_less(0.0, weight, weight, 1.0)
            squares = fma(derivative, derivative / divisor, squares)
            store_vector(delta, i, derivative * (likelihood.scales[o] * likelihood.multipliers[o]))
        likelihood.squared_derivatives[o] += reduce_sum(squares)


@jit_internal
def _compute_energy_gradient(
    net: KernelNetwork, likelihood: Likelihood, vectors: np.ndarray, first_row: int, end_row: int
) -> None:
    """Write the likelihood's gradient on rows `first_row:end_row` to the row GRADIENT."""
    w = offset_pointer(net.weights, 0)
    weights = get_row(vectors, WEIGHTS)
    gradient = get_row(vectors, GRADIENT)
    for i in range(net.size):
        w[i] = weights[i]
        gradient[i] = 0.0
    for start in range(first_row, end_row, TILE_ROWS):
        x, y, row_count = get_tile(net, start, end_row)
        offset = forward(net, w, x, row_count)
        _compute_output_deltas(net, likelihood, y, offset, row_count)
        backward(net, w, x, row_count, offset, (gradient, w), np.bool_(False))


@jit_internal
def _update_velocity(vectors: np.ndarray, block: StepBlock) -> float:
    """Update the masses and velocity; return the thermostat's relative speed change."""
    kinetic_energy = broadcast_scalar(get_row(vectors, WEIGHTS), 0.0)
    target_energy = kinetic_energy
    for i in range(0, vectors.shape[1], WIDE):
        gradient = load_vector(get_row(vectors, GRADIENT), i) * block.batch_count
        squared_gradient = load_vector(get_row(vectors, SQUARED_GRADIENT), i)
        deviation = gradient * gradient - squared_gradient
        squared_gradient = fma(deviation, block.mass_update_rate, squared_gradient)
        prior_precision = load_vector(get_row(vectors, PRIOR_PRECISION), i)
        inverse_sqrt_mass = 1.0 / compute_sqrt(squared_gradient + prior_precision)
        force = fma(prior_precision, load_vector(get_row(vectors, WEIGHTS), i), gradient)
        velocity = load_vector(get_row(vectors, VELOCITY), i)
        velocity = velocity - force * inverse_sqrt_mass * block.step_size
        likelihood_fraction = squared_gradient * inverse_sqrt_mass * inverse_sqrt_mass
        kinetic_energy = fma(likelihood_fraction, velocity * velocity, kinetic_energy)
        target_energy = target_energy + likelihood_fraction
        store_vector(get_row(vectors, SQUARED_GRADIENT), i, squared_gradient)
        store_vector(get_row(vectors, INVERSE_SQRT_MASS), i, inverse_sqrt_mass)
        store_vector(get_row(vectors, VELOCITY), i, velocity)
    if reduce_sum(kinetic_energy) == 0:
        return 0.0
    speed_ratio = math.sqrt(reduce_sum(target_energy) / reduce_sum(kinetic_energy))
    return min(block.damping * (speed_ratio - 1), MAX_VELOCITY_INCREASE)


@jit_internal
def _update_weights(vectors: np.ndarray, block: StepBlock, velocity_correction: float) -> None:
    """Apply the thermostat's `velocity_correction`, and move the weights."""
    for i in range(0, vectors.shape[1], WIDE):
        inverse_sqrt_mass = load_vector(get_row(vectors, INVERSE_SQRT_MASS), i)
        squared_gradient = load_vector(get_row(vectors, SQUARED_GRADIENT), i)
        likelihood_fraction = squared_gradient * inverse_sqrt_mass * inverse_sqrt_mass
        velocity = load_vector(get_row(vectors, VELOCITY), i)
        velocity = velocity * fma(likelihood_fraction, velocity_correction, 1.0)
        weights = load_vector(get_row(vectors, WEIGHTS), i)
        weights = fma(velocity * inverse_sqrt_mass, block.step_size, weights)
        store_vector(get_row(vectors, VELOCITY), i, velocity)
        store_vector(get_row(vectors, WEIGHTS), i, weights)
        mean_weights = load_vector(get_row(vectors, MEAN_WEIGHTS), i)
        mean_weights = fma(weights, 1 / block.step_count, mean_weights)
        store_vector(get_row(vectors, MEAN_WEIGHTS), i, mean_weights)


@jit_entry_point
def run_langevin_block(
    net: KernelNetwork, likelihood: Likelihood, vectors: np.ndarray, block: StepBlock
) -> None:
    """Run `block` on `vectors` (VECTOR_COUNT, padded size), for a float32 network."""
    tile_count = (net.row_count + TILE_ROWS - 1) // TILE_ROWS
    for i in range(vectors.shape[1]):
        vectors[MEAN_WEIGHTS, i] = 0.0
    for step in range(block.step_count):
        batch = (block.first_batch + step) % block.batch_count
        first_row = batch * tile_count // block.batch_count * TILE_ROWS
        end_row = min((batch + 1) * tile_count // block.batch_count * TILE_ROWS, net.row_count)
        _compute_energy_gradient(net, likelihood, vectors, first_row, end_row)
        _update_weights(vectors, block, _update_velocity(vectors, block))
