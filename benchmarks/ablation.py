"""Ablation study of the default search, on target losses from the `race` benchmark.

It counts evaluations, so machine load cannot affect the result.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import lowlands as ll
from benchmarks.cases import CASES
from benchmarks.common import iter_available_cases, print_table

DEFAULT_VARIANT = "hopping, the default"
NO_KFAC_VARIANT = "no Kronecker factors"
NO_HESSIAN_REFRESH_VARIANT = "no Hessian refresh"
VARIANTS = {
    DEFAULT_VARIANT: ll.Hopping(),
    "only reseed moves": ll.Hopping(perturbation="reseed"),
    "only shrink moves": ll.Hopping(perturbation="shrink"),
    "only split moves": ll.Hopping(perturbation="split"),
    "only shake moves": ll.Hopping(perturbation="shake"),
    "only Gaussian moves": ll.Hopping(perturbation="gaussian"),
    "no migration": ll.Hopping(topology="none"),
    "no truncated descents": ll.Hopping(iterations=10_000),
    NO_KFAC_VARIANT: ll.Hopping(),
    NO_HESSIAN_REFRESH_VARIANT: ll.Hopping(),
    "always L-BFGS": ll.Hopping(local="lbfgs"),
    "islands": ll.Islands(),
    "restarts": ll.Restarts(),
}
# Target losses from one run of the `race` benchmark.
TARGET_LOSSES = {
    "concrete": 0.063756,
    "spirals": 0.34885,
    "parity": 0.03426,
    "sonar": 0.039837,
    "circuit": 2.3595e-6,
}
LONG_RUN_BUDGETS = {"deep-spirals": 1_500_000, "concrete": 800_000}  # evaluations; 5 to 10 s each
CHAIN_COUNT_VARIANTS = {"the default": ll.Hopping(), "chains=4": ll.Hopping(chains=4)}
BUDGET_MULTIPLIER = 3  # a variant's budget, as a multiple of the default's evaluations


def measure_median_evaluations(
    key: str, variant: str, target_loss: float, budget: int, seed_count: int
) -> float:
    """Return the median evaluations to reach `target_loss`, or inf if most seeds miss it."""
    problem = CASES[key].build_problem()
    if variant == NO_KFAC_VARIANT:
        problem.objective.traits = replace(problem.objective.traits, factor_widths=())
    if variant == NO_HESSIAN_REFRESH_VARIANT:
        problem.objective.traits = replace(problem.objective.traits, supports_hessian_refresh=False)
    strategy = VARIANTS[variant].replace(polish=False)
    runs = ll.run(
        problem,
        strategy,
        target_loss=target_loss,
        evaluations=budget,
        repeats=seed_count,
        workers=0,
    ).runs
    return float(np.median(runs.evaluations.where(runs.best_loss <= target_loss, math.inf)))


def _compare_chain_counts(seed_count: int) -> Iterator[list[Any]]:
    """Compare long runs that add chains with long runs of four fixed chains."""
    for key, case in iter_available_cases():
        if key not in LONG_RUN_BUDGETS:
            continue
        problem, budget = case.build_problem(), LONG_RUN_BUDGETS[key]
        for name, strategy in CHAIN_COUNT_VARIANTS.items():
            results = ll.run(problem, strategy, evaluations=budget, repeats=seed_count, workers=0)
            losses = results.runs.best_loss.quantile([0.5, 0.25, 0.75])
            chain_count = results.generations.island.nunique()
            yield [case.name, name, chain_count, *map("{:.5g}".format, losses)]


def main(quick: bool) -> None:
    keys = [key for key, _ in iter_available_cases() if key in TARGET_LOSSES]
    seed_count = 3 if quick else 11
    default_evaluations = {
        key: measure_median_evaluations(key, DEFAULT_VARIANT, TARGET_LOSSES[key], 10**7, seed_count)
        for key in keys
    }

    def measure_ratio(key: str, name: str) -> float | str:
        budget = int(BUDGET_MULTIPLIER * default_evaluations[key])
        evaluations = measure_median_evaluations(key, name, TARGET_LOSSES[key], budget, seed_count)
        if evaluations == math.inf:
            return f"over {BUDGET_MULTIPLIER}"
        return float(f"{evaluations / default_evaluations[key]:.2g}")

    rows = (
        [name, *(measure_ratio(key, name) for key in keys)]
        for name in VARIANTS
        if name != DEFAULT_VARIANT
    )
    header = ["strategy", *(CASES[key].name for key in keys)]
    print_table("Evaluations to the target, relative to the default", header, rows)
    header = ["problem", "strategy", "final chains", "median loss", "quartile 1", "quartile 3"]
    print_table("Long runs, by chain count", header, _compare_chain_counts(3 if quick else 7))
