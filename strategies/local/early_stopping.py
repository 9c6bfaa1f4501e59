"""Early stopping of descents, by extrapolating the rate at which the loss decreases."""

from lowlands.strategies.kernels.jit import jit_internal
from lowlands.strategies.local.state import Scalars

MIN_CHECK_INTERVAL = 10  # iterations
CHECK_INTERVAL_FRACTION = 0.25  # of the iterations so far; a shorter interval gives a noisy rate
# The latest rate is extrapolated over this multiple of the iterations so far. With Kronecker
# factors a descent crosses no long plateaus, so a shorter horizon suffices.
HORIZON = 10.0
HORIZON_WITH_FACTORS = 1.5
NEAR_CONVERGENCE_TOLERANCE = 1e-3  # relative; with a smaller projected decrease, the limit is known
EQUAL_LOSS_TOLERANCE = 2e-6  # relative; above the float32 rounding error


@jit_internal
def should_stop_early(state: Scalars) -> bool:
    """Return whether the loss will stay above `loss_threshold`, or converge to `known_loss`."""
    interval = state.iteration - state.last_check_iteration
    if interval < max(MIN_CHECK_INTERVAL, CHECK_INTERVAL_FRACTION * state.last_check_iteration):
        return False
    loss = min(state.loss, state.best_loss)
    horizon = HORIZON_WITH_FACTORS if state.has_factors else HORIZON
    projected_decrease = horizon * (state.last_check_loss - loss) * state.iteration / interval
    state.last_check_iteration = state.iteration
    state.last_check_loss = loss
    excess_loss = loss - state.known_loss
    tolerance = EQUAL_LOSS_TOLERANCE * abs(loss)
    approaches_known_loss = -tolerance <= excess_loss <= projected_decrease + tolerance
    if loss - state.loss_threshold > projected_decrease:
        return True
    return approaches_known_loss and projected_decrease <= NEAR_CONVERGENCE_TOLERANCE * abs(loss)
