"""Parsing of an experiment's TOML file."""

import importlib
import re
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from lowlands.experiments.experiment import Experiment
from lowlands.experiments.sweeps import expand_sweep, grid
from lowlands.problems.base import Problem
from lowlands.problems.network import NetworkProblem
from lowlands.settings import ExperimentSettings, TableSettings
from lowlands.strategies.base import Strategy
from lowlands.strategies.common.annotations import get_signature
from lowlands.strategies.common.errors import LowlandsError
from lowlands.strategies.registry import resolve_strategy

FILE_KEYS = ("data", "test")


@dataclass
class ExperimentConfig:
    """The sections of a TOML file as plain values, before any data or code is loaded."""

    base_directory: Path  # paths and modules are resolved relative to this
    problems: list[dict[str, Any]]
    strategies: list[dict[str, Any]]
    settings: dict[str, Any]
    # Glob patterns of additional files for `lowlands submit` to upload.
    ship_patterns: Sequence[str] = ()

    @classmethod
    def from_file(cls, path: Path) -> "ExperimentConfig":
        """Read `path`, and validate its structure and the experiment's settings."""
        try:
            settings = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise LowlandsError(f"cannot read {path}: {reason}") from None
        problems = _pop_sections(settings, "problem", path)
        strategies = _pop_sections(settings, "strategy", path)
        ship_patterns = _pop_ship_patterns(settings)
        if ExperimentSettings(**settings).out and "://" not in settings["out"]:
            settings["out"] = str(path.parent / Path(settings["out"]).expanduser())
        if not problems:
            raise LowlandsError(f"{path.name} needs a [[problem]]")
        return cls(path.parent, problems, strategies, settings, ship_patterns)

    def validate_sections(self) -> None:
        """Raise LowlandsError for any error that is detectable without running user code."""
        ExperimentSettings(**self.settings)
        for section in self.strategies:
            if not section.keys() & {"factory", "operators"}:
                self._build_strategies(dict(section))
        for section in self.problems:
            if "factory" not in section:
                self._build_problems(dict(section))

    def build_experiment(self, **overrides: Any) -> Experiment:
        """Load the data and code, and build the experiment with `overrides` as settings.

        `overrides` take precedence over the file's settings.
        """
        settings = ExperimentSettings(**self.settings | overrides)
        strategies = [self._build_strategies(dict(section)) for section in self.strategies]
        problems = [self._build_problems(dict(section)) for section in self.problems]
        return Experiment.from_arguments(problems, strategies, settings)

    def _build_problems(self, section: dict[str, Any]) -> list[Problem]:
        benchmark_settings = section.pop("benchmark", None)
        if benchmark_settings is None:
            return self._build_base_problems(section)
        if not isinstance(benchmark_settings, dict):
            raise LowlandsError(
                "benchmark must be a table such as { optimum = 0, evaluations = 10_000 }; got "
                f"{benchmark_settings!r}"
            )
        return [
            problem.as_benchmark(**dict(problem.benchmark) | benchmark_settings)
            for problem in self._build_base_problems(section)
        ]

    def _build_base_problems(self, section: dict[str, Any]) -> list[Problem]:
        sweep = section.pop("sweep", {})
        if "factory" in section:
            return self._call_factory(section, sweep, Problem)
        if not isinstance(section.get("data"), str):
            raise LowlandsError('a [[problem]] needs data = "FILE" or factory = "module:function"')
        for key in section.keys() & FILE_KEYS:
            section[key] = self.base_directory / Path(str(section[key])).expanduser()
        data = section.pop("data")
        variants = expand_sweep(section.get("name", data.stem), sweep)
        for variant in variants:
            TableSettings(**section | variant)
        first = NetworkProblem.from_table(data, **section | variants[0])
        return [first, *(first.replace(**variant) for variant in variants[1:])]

    def _build_strategies(self, section: dict[str, Any]) -> list[Strategy]:
        sweep = section.pop("sweep", {})
        if "factory" in section:
            return self._call_factory(section, sweep, Strategy)
        if isinstance(section.get("operators"), list):
            section["operators"] = [self._import_reference(name) for name in section["operators"]]
        strategy = resolve_strategy(section)
        return cast(list[Strategy], grid(strategy, **sweep)) if sweep else [strategy]

    def _call_factory(
        self, section: dict[str, Any], sweep: dict[str, Any], expected_type: type
    ) -> list[Any]:
        """Call the factory of `section` with its other keys, once per `sweep` combination."""
        reference = section.pop("factory")
        factory = self._import_reference(reference)
        accepts_name = _accepts_name_argument(factory)
        is_labelled = "name" in section
        variants = expand_sweep(section.get("name", reference.split(":")[-1]), sweep)
        instances: list[Any] = []
        for variant in variants:
            arguments = section | {key: variant[key] for key in sweep}
            if not accepts_name:
                arguments.pop("name", None)
            try:
                item = factory(**arguments)
            except LowlandsError:
                raise
            except Exception as error:
                raise LowlandsError(f"{reference} raised {error!r}") from None
            if not isinstance(item, expected_type):
                raise LowlandsError(
                    f"{reference} should return a {expected_type.__name__}; got "
                    f"{type(item).__name__}"
                )
            instances.append(item)
        has_labels = is_labelled or ("name" in sweep and not accepts_name)
        if has_labels or (sweep and not _has_distinct_names(instances)):
            names = [variant["name"] for variant in variants]
            return [_assign_name(item, name) for item, name in zip(instances, names, strict=True)]
        return instances

    def _import_reference(self, reference: Any) -> Any:
        module, _, name = str(reference).partition(":")
        if not module or not name:
            raise LowlandsError(
                f'a code reference must have the form "module:function"; got {reference!r}'
            )
        if (directory := str(self.base_directory.resolve())) not in sys.path:
            sys.path.insert(0, directory)
        try:
            return getattr(importlib.import_module(module), name)
        except Exception as error:
            raise LowlandsError(f"cannot load {reference}: {error!r}") from None


def _accepts_name_argument(factory: Any) -> bool:
    try:
        return "name" in get_signature(factory).parameters
    except (TypeError, ValueError):  # not callable; the call itself reports the error
        return False


def _has_distinct_names(instances: list[Any]) -> bool:
    """Return whether the factory gave `instances` distinct names, or named its only one."""
    names = {item.name for item in instances}
    if len(instances) == 1:
        return bool(getattr(getattr(instances[0], "settings", instances[0]), "name", None))
    return len(names) == len(instances) and None not in names


def _assign_name(item: Problem | Strategy, name: str) -> Problem | Strategy:
    if isinstance(item, Strategy):
        return item.replace(name=name)
    item.name = name
    return item


def _pop_sections(settings: dict[str, Any], name: str, path: Path) -> list[dict[str, Any]]:
    raw_value = settings.pop(name, [])
    sections = raw_value if isinstance(raw_value, list) else [raw_value]
    if not all(isinstance(s, dict) and isinstance(s.get("sweep", {}), dict) for s in sections):
        raise LowlandsError(
            f"in {path.name}, write [[{name}]] sections, and sweep = {{ a = [1, 2] }}"
        )
    return sections


def _pop_ship_patterns(settings: dict[str, Any]) -> list[str]:
    patterns = settings.pop("ship", [])
    if isinstance(patterns, list) and all(isinstance(item, str) and item for item in patterns):
        return patterns
    raise LowlandsError(f'ship should be a list such as ["data/*.npy"]; got {patterns!r}')


def parse_strategy_flag(text: str) -> dict[str, Any]:
    """Parse a flag such as "islands islands=8 topology=full" into a strategy section.

    Each value is parsed as TOML, or kept as a string if that fails.
    """
    kind, *pairs = re.split(r"\s+(?=\w+=)", text.strip())
    section: dict[str, Any] = {"kind": kind}
    for name, _, value in (pair.partition("=") for pair in pairs):
        try:
            section[name] = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError:
            section[name] = value
    return section
