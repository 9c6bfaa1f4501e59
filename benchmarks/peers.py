"""Baseline optimisers. Each gets a compiled float64 JAX loss; compilation is not timed."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import equinox
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pygad
import pygmo
import ssbroyden_optimistix
from evosax.algorithms import CMA_ES, Sep_CMA_ES
from scipy import optimize

from benchmarks.cases import BenchmarkCase
from benchmarks.traces import Trace, rank_traces

jax.config.update("jax_enable_x64", True)

FINALIST_COUNT = 3
BOUND = 10.0  # half-width of the bounds, for baselines that need them
HOP_STD_RANGE = (0.1, 1.0)  # sampled log-uniformly, as no single step size suits all problems
TOLERANCES = {"rtol": 1e-7, "atol": 1e-7}
SOLVERS: dict[str, Any] = {
    "BFGS": optimistix.BFGS(**TOLERANCES),
    "LM": optimistix.LevenbergMarquardt(
        **TOLERANCES, linear_solver=lineax.Normal(lineax.Cholesky())
    ),
    "SSBroyden": ssbroyden_optimistix.SSBroyden(**TOLERANCES),
    "SSBFGS": ssbroyden_optimistix.SSBFGS(**TOLERANCES),
}


class TimeBudgetExceeded(Exception):
    pass


class TraceRecorder:
    """A recorder of a baseline's improvement times, which raises when `seconds` have elapsed."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.reset()

    def reset(self) -> None:
        self.trace: Trace = []
        self.start_time = time.perf_counter()

    def record_loss(self, loss: Any) -> float:
        loss = float(loss)
        elapsed = time.perf_counter() - self.start_time
        if elapsed > self.seconds:
            raise TimeBudgetExceeded
        if loss < (self.trace[-1][1] if self.trace else np.inf):
            self.trace.append((elapsed, loss))
        return loss


def make_jax_loss(case: BenchmarkCase) -> Callable[[Any], Any]:
    return partial(case.compute_loss, xp=jnp, log_sum_exp=jax.nn.logsumexp)


@cache
def compile_losses(case: BenchmarkCase) -> tuple[Any, Any, Any]:
    """Compile the loss, the loss with its gradient, and the loss of a population."""
    loss = make_jax_loss(case)
    return jax.jit(loss), jax.jit(jax.value_and_grad(loss)), jax.jit(jax.vmap(loss))


class StartSampler:
    """A sampler of normal weights with variance 1 / fan-in.

    Some problems favour larger or smaller weights, so `varies_scale` also samples each start's
    scale.
    """

    def __init__(self, case: BenchmarkCase, seed: int, varies_scale: bool = False) -> None:
        self.case, self.rng, self.varies_scale = case, np.random.default_rng(seed), varies_scale

    def sample_start(self) -> np.ndarray:
        rng, layers = self.rng, itertools.pairwise(self.case.widths)
        scale = 2 ** rng.uniform(-1, 2) if self.varies_scale else 1.0
        blocks = [rng.normal(0, scale * a**-0.5, (a + 1) * b) for a, b in layers]
        return np.concatenate(blocks)

    def sample_seed(self) -> int:
        return int(self.rng.integers(2**31))


def _make_recorded_losses(case: BenchmarkCase, recorder: TraceRecorder) -> tuple[Any, Any]:
    loss, loss_and_gradient, _ = compile_losses(case)
    jax.block_until_ready([loss(np.zeros(case.size)), loss_and_gradient(np.zeros(case.size))])
    recorder.reset()

    def record_loss_and_gradient(w: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss_and_gradient(w)
        return recorder.record_loss(value), np.asarray(gradient)

    return (lambda w: recorder.record_loss(loss(w))), record_loss_and_gradient


# SciPy's default tolerances stop far above a minimum when the loss is much less than 1.
LBFGS_OPTIONS: dict[str, Any] = {
    "method": "L-BFGS-B",
    "jac": True,
    "options": {"ftol": 1e-11, "gtol": 1e-7, "maxcor": 20},
}


def run_scipy_restarts(
    case: BenchmarkCase, sampler: StartSampler, recorder: TraceRecorder, **options: Any
) -> None:
    _, loss_and_gradient = _make_recorded_losses(case, recorder)
    while True:
        optimize.minimize(loss_and_gradient, sampler.sample_start(), **options)


def run_basinhopping(case: BenchmarkCase, sampler: StartSampler, recorder: TraceRecorder) -> None:
    _, loss_and_gradient = _make_recorded_losses(case, recorder)
    start = sampler.sample_start()
    optimize.basinhopping(
        loss_and_gradient, start, 10**9, T=1e-3, minimizer_kwargs=LBFGS_OPTIONS, rng=sampler.rng
    )


def run_dual_annealing(case: BenchmarkCase, sampler: StartSampler, recorder: TraceRecorder) -> None:
    loss, loss_and_gradient = _make_recorded_losses(case, recorder)
    local_options = {**LBFGS_OPTIONS, "jac": lambda w: loss_and_gradient(w)[1]}
    bounds = [(-BOUND, BOUND)] * case.size
    optimize.dual_annealing(
        loss,
        bounds,
        maxiter=10**9,
        minimizer_kwargs=local_options,
        rng=sampler.rng,
        x0=sampler.sample_start(),
    )


@cache
def _compile_optimistix_steps(case: BenchmarkCase, name: str) -> tuple[Any, Any]:
    """Compile a solver's initialisation, and a loop of steps that exits on convergence."""
    x, y = case.data
    loss = make_jax_loss(case)
    solver = SOLVERS[name]
    is_least_squares = name == "LM"

    def compute_objective(w: Any, _: None) -> tuple[Any, None]:
        if not is_least_squares:
            return loss(w), None
        errors = (case.compute_outputs(w, x, jnp) - y).ravel() / np.sqrt(y.size)
        return jnp.concatenate([errors, np.sqrt(case.decay) * w]), None

    shape = jax.eval_shape(compute_objective, np.zeros(case.size), None)[0]
    steps_per_call = max(1, (2_000 if is_least_squares else 20_000) // case.size)

    def init_state(w: Any) -> Any:
        return solver.init(compute_objective, w, None, {}, shape, None, frozenset())

    def advance_state(w: Any, state: Any) -> Any:
        dynamic, static = equinox.partition(state, equinox.is_array)

        def step(carry: Any) -> Any:
            step_count, w, dynamic, _ = carry
            w, state, _ = solver.step(
                compute_objective, w, None, {}, equinox.combine(dynamic, static), frozenset()
            )
            done, _ = solver.terminate(compute_objective, w, None, {}, state, frozenset())
            return step_count + 1, w, equinox.filter(state, equinox.is_array), done

        _, w, dynamic, done = jax.lax.while_loop(
            lambda carry: (carry[0] < steps_per_call) & ~carry[3], step, (0, w, dynamic, False)
        )
        return w, equinox.combine(dynamic, static), loss(w), done, steps_per_call

    return equinox.filter_jit(init_state), equinox.filter_jit(advance_state)


def _make_optimistix_descent(
    case: BenchmarkCase, name: str, recorder: TraceRecorder
) -> Callable[[np.ndarray], Any]:
    """Return a warmed-up function that maps a start to its end point and loss."""
    init_state, advance_state = _compile_optimistix_steps(case, name)
    max_steps = 500 if name == "LM" else 20_000
    w = jnp.asarray(StartSampler(case, 0).sample_start())
    jax.block_until_ready(advance_state(*advance_state(w, init_state(w))[:2])[2])
    recorder.reset()

    def run_descent(start_point: np.ndarray) -> tuple[np.ndarray, float]:
        w = jnp.asarray(start_point)
        state = init_state(w)
        step_count = 0
        done = False
        while not done and step_count < max_steps:
            w, state, loss, done, steps_per_call = advance_state(w, state)
            step_count += steps_per_call
            loss = recorder.record_loss(loss)
        return np.asarray(w), loss

    return run_descent


def run_optimistix_restarts(
    case: BenchmarkCase, sampler: StartSampler, recorder: TraceRecorder, name: str
) -> None:
    run_descent = _make_optimistix_descent(case, name, recorder)
    while True:
        run_descent(sampler.sample_start())


def run_optimistix_hops(
    case: BenchmarkCase, sampler: StartSampler, recorder: TraceRecorder, name: str
) -> None:
    """Run basin hopping with Gaussian perturbations of the best end point."""
    run_descent = _make_optimistix_descent(case, name, recorder)
    best, best_loss = run_descent(sampler.sample_start())
    while True:
        std = np.exp(sampler.rng.uniform(*np.log(HOP_STD_RANGE)))
        end_point, loss = run_descent(sampler.rng.normal(best, std))
        if loss < best_loss:
            best, best_loss = end_point, loss


def run_cma_es(case: BenchmarkCase, sampler: StartSampler, recorder: TraceRecorder) -> None:
    strategy_class = CMA_ES if case.size <= 500 else Sep_CMA_ES
    strategy = strategy_class(2 * (4 + int(3 * np.log(case.size))), jnp.zeros(case.size))
    settings = strategy.default_params.replace(std_init=0.3)

    def run_generation(state: Any, key: Any) -> tuple[Any, Any]:
        population, state = strategy.ask(key, state, settings)
        losses = compile_losses(case)[2](population)
        return strategy.tell(key, population, losses, state, settings)[0], losses.min()

    run_generations = jax.jit(
        lambda state, key: jax.lax.scan(run_generation, state, jax.random.split(key, 10))
    )
    key = jax.random.key(sampler.sample_seed())
    state = strategy.init(key, jnp.asarray(sampler.sample_start()), settings)
    warm_state, _ = run_generations(state, key)
    jax.block_until_ready(run_generations(warm_state, jax.random.fold_in(key, 0)))
    recorder.reset()
    for iteration in itertools.count():
        state, losses = run_generations(state, jax.random.fold_in(key, iteration))
        recorder.record_loss(np.asarray(losses).min())


def run_pygmo_sade(case: BenchmarkCase, sampler: StartSampler, recorder: TraceRecorder) -> None:
    loss, _ = _make_recorded_losses(case, recorder)

    class Problem:
        def fitness(self, w: np.ndarray) -> list[float]:
            return [loss(w)]

        def get_bounds(self) -> tuple[list[float], list[float]]:
            return [-BOUND] * case.size, [BOUND] * case.size

    population = pygmo.population(Problem())
    for _ in range(40):
        population.push_back(sampler.sample_start())
    search = pygmo.sade(gen=10**6, ftol=0, xtol=0, seed=sampler.sample_seed())
    pygmo.algorithm(search).evolve(population)


def run_pygad_ga(case: BenchmarkCase, sampler: StartSampler, recorder: TraceRecorder) -> None:
    population = np.array([sampler.sample_start() for _ in range(50)])
    losses = compile_losses(case)[2]
    jax.block_until_ready(losses(population))

    def compute_fitness(_ga: Any, batch: np.ndarray, _indices: Any) -> np.ndarray:
        # Padding keeps the shape constant, so that JAX never recompiles.
        values = np.asarray(losses(np.resize(batch, population.shape)))[: len(batch)]
        recorder.record_loss(values.min())
        return -values

    search = pygad.GA(
        num_generations=10**6,
        num_parents_mating=20,
        fitness_func=compute_fitness,
        fitness_batch_size=50,
        initial_population=population,
        parent_selection_type="tournament",
        keep_elitism=2,
        mutation_percent_genes=5,
        random_mutation_min_val=-0.3,
        random_mutation_max_val=0.3,
        random_seed=sampler.sample_seed(),
        suppress_warnings=True,
        logger=logging.Logger("pygad", logging.CRITICAL),
    )
    recorder.reset()
    search.run()


BASELINES: dict[str, Callable[[BenchmarkCase, StartSampler, TraceRecorder], None]] = {
    "Optimistix BFGS": partial(run_optimistix_restarts, name="BFGS"),
    "Optimistix LM": partial(run_optimistix_restarts, name="LM"),
    "SSBroyden": partial(run_optimistix_restarts, name="SSBroyden"),
    "SSBroyden hops": partial(run_optimistix_hops, name="SSBroyden"),
    "SSBFGS hops": partial(run_optimistix_hops, name="SSBFGS"),
    "SciPy BFGS": partial(run_scipy_restarts, method="BFGS", jac=True, options={"gtol": 1e-6}),
    "SciPy L-BFGS-B": partial(run_scipy_restarts, **LBFGS_OPTIONS),
    "SciPy basinhopping": run_basinhopping,
    "SciPy dual_annealing": run_dual_annealing,
    "evosax CMA-ES": run_cma_es,
    "pygmo sade": run_pygmo_sade,
    "PyGAD": run_pygad_ga,
}


def run_baseline(baseline: str, sampler: StartSampler, seconds: float) -> Trace:
    """Run `baseline` once for `seconds`, and return its trace."""
    recorder = TraceRecorder(seconds)
    with contextlib.suppress(TimeBudgetExceeded):
        BASELINES[baseline](sampler.case, sampler, recorder)
    return recorder.trace


def run_finalists(case: BenchmarkCase, seconds: float, seed_count: int) -> dict[str, list[Trace]]:
    """Return the traces of the best baselines on `case`.

    A preliminary round of half of `seconds` selects them and their start distributions.
    """
    baselines = [name for name in BASELINES if not (case.classify and name == "Optimistix LM")]
    preliminary_traces: dict[tuple[str, bool], Trace] = {}

    def run_preliminary(baseline: str, varies_scale: bool) -> None:
        sampler = StartSampler(case, seed_count, varies_scale)
        preliminary_traces[baseline, varies_scale] = run_baseline(baseline, sampler, seconds / 2)

    for baseline in baselines:
        run_preliminary(baseline, False)
    for baseline, _ in rank_traces(preliminary_traces)[: FINALIST_COUNT + 1]:
        run_preliminary(baseline, True)
    scale_choices: dict[str, bool] = {}
    for baseline, varies_scale in rank_traces(preliminary_traces):
        scale_choices.setdefault(baseline, varies_scale)
    return {
        f"{baseline}, varied starts" if varies_scale else baseline: [
            run_baseline(baseline, StartSampler(case, seed, varies_scale), seconds)
            for seed in range(seed_count)
        ]
        for baseline, varies_scale in list(scale_choices.items())[:FINALIST_COUNT]
    }
