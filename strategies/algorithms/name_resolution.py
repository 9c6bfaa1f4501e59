"""Resolution of a strategy's name, or its settings in a file, to a strategy instance."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lowlands.strategies.base import Strategy
from lowlands.strategies.common.errors import LowlandsError, suggest_choice

StrategyFactories = Mapping[str, Callable[..., Strategy]]


def build_strategy_factories(classes: Iterable[type[Strategy]]) -> StrategyFactories:
    """Map each kind to its class, and "kind:textbook" to its preset if it has one."""
    classes_by_kind = {strategy_class.kind: strategy_class for strategy_class in classes}
    presets = {
        f"{name}:textbook": getattr(strategy_class, "textbook", None)
        for name, strategy_class in classes_by_kind.items()
    }
    return classes_by_kind | {name: preset for name, preset in presets.items() if preset}


def create_strategy(spec: Any, factories: StrategyFactories) -> Strategy:
    """Resolve `spec`: a strategy, a name like "annealing:textbook", or a dict with `kind`."""
    if isinstance(spec, Strategy):
        return spec
    if not isinstance(spec, str | Mapping):
        hint = "; call it to create an instance" if isinstance(spec, type) else ""
        raise LowlandsError(f"{spec!r} is not a strategy{hint}")
    settings = {"kind": spec} if isinstance(spec, str) else dict(spec)
    kind = str(settings.pop("kind", "")).strip().lower()
    if kind not in factories:
        suggestion = suggest_choice(kind, factories)
        raise LowlandsError(f'there is no kind of strategy "{kind}"; {suggestion}')
    return factories[kind](**settings)
