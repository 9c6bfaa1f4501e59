"""Parse and validate a function's bounds and initial guess."""

from typing import Any

import numpy as np

from lowlands.settings import MAX_PARAMETERS
from lowlands.strategies.common.errors import LowlandsError

_PAIRS_MESSAGE = "bounds should be a (low, high) pair for each parameter"
_SCIPY_LAYOUT_HINT = (
    "for (lows, highs), as SciPy's least_squares takes them, pass Bounds(lows, highs)"
)


def parse_search_space(bounds: Any, x0: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the bounds (2, size), infinite where absent, and the initial guess or None."""
    if bounds is None and x0 is None:
        raise LowlandsError("give bounds, an initial guess x0, or both")
    guess = None if x0 is None else _validate_initial_guess(x0)
    pairs = _to_bound_pairs(bounds)
    if guess is not None and len(pairs) == 1:
        pairs = np.repeat(pairs, len(guess), axis=0)
    if guess is not None and len(pairs) != len(guess):
        raise LowlandsError(f"{_PAIRS_MESSAGE}; got {len(pairs)} for {len(guess)}")
    if len(pairs) > MAX_PARAMETERS:
        raise LowlandsError(
            f"the function has {len(pairs):,} parameters; the limit is {MAX_PARAMETERS:,}"
        )
    is_transpose_valid = not hasattr(bounds, "lb") and pairs.shape == (2, 2)
    is_transpose_valid = is_transpose_valid and _find_bounds_error(pairs.T, guess) is None
    if error_message := _find_bounds_error(pairs, guess):
        raise LowlandsError(
            f"{error_message}; {_SCIPY_LAYOUT_HINT}" if is_transpose_valid else error_message
        )
    if is_transpose_valid and (pairs != pairs.T).any() and _is_lows_highs_layout(bounds, pairs):
        first, second = (tuple(pair) for pair in pairs.tolist())
        raise LowlandsError(
            "these bounds are ambiguous. For a (low, high) pair for each parameter, write a list "
            f"of tuples, [{first}, {second}]; {_SCIPY_LAYOUT_HINT}"
        )
    return np.ascontiguousarray(pairs.T), guess


def _is_lows_highs_layout(bounds: Any, pairs: np.ndarray) -> bool:
    """Return whether `bounds` for two parameters resemble SciPy's (lows, highs) layout."""
    are_tuples = all(isinstance(pair, tuple) for pair in bounds)
    if isinstance(bounds, list) and are_tuples:
        return False
    has_fixed_parameter = bool((pairs[:, 0] == pairs[:, 1]).any())
    return has_fixed_parameter or (isinstance(bounds, tuple) and not are_tuples)


def _validate_initial_guess(x0: Any) -> np.ndarray:
    try:
        if np.iscomplexobj(x0) or np.ma.is_masked(x0):
            raise TypeError
        guess = np.atleast_1d(np.array(x0, float))
    except (TypeError, ValueError):
        raise LowlandsError("x0 should be a real number for each parameter, with no mask") from None
    if guess.ndim != 1 or not guess.size or not np.isfinite(guess).all():
        raise LowlandsError(f"x0 should be a list of finite numbers; got {guess.tolist()}"[:200])
    return guess


def _to_bound_pairs(bounds: Any) -> np.ndarray:
    """Convert `bounds` to a (size, 2) array of (low, high) pairs."""
    try:
        if hasattr(bounds, "lb"):
            bounds = np.column_stack(np.broadcast_arrays(bounds.lb, bounds.ub))
        raw_bounds = np.array([(None, None)] if bounds is None else bounds, object)
        if raw_bounds.ndim > 2 or raw_bounds.shape[-1:] != (2,):
            raise ValueError
        pairs = np.where(np.equal(raw_bounds, np.array(None)), [-np.inf, np.inf], raw_bounds)
        return np.atleast_2d(pairs.astype(float))
    except (TypeError, ValueError):
        raise LowlandsError(f"{_PAIRS_MESSAGE}; {_SCIPY_LAYOUT_HINT}") from None


def _find_bounds_error(pairs: np.ndarray, guess: np.ndarray | None) -> str | None:
    for index, (low, high) in enumerate(pairs):
        if not low <= high or low == np.inf or high == -np.inf:
            return f"bounds[{index}] should be (low, high); got ({low:g}, {high:g})"
        if guess is not None and not low <= guess[index] <= high:
            return f"x0[{index}] is {guess[index]:g}, outside its bounds ({low:g}, {high:g})"
    if (pairs[:, 0] == pairs[:, 1]).all():
        return "the bounds fix every parameter, so there is nothing to search"
    return None
