"""Generate the tables of settings.md from the descriptions of the settings."""

import json
from pathlib import Path

from lowlands import settings
from lowlands.strategies.base import Strategy
from lowlands.strategies.common.settings import Settings
from lowlands.strategies.registry import BUILT_IN_STRATEGIES

PAGE_PATH = Path(__file__).with_name("settings.md")
GENERATED_MARKER = "from the descriptions in the code. -->\n"


def _render_section(
    title: str, settings_class: type[Settings], base: type[Settings] = Settings
) -> str:
    lines = [f"\n## {title}\n", "| setting | default | meaning |", "|---|---|---|"]
    for name, field in settings_class.model_fields.items():
        if name not in base.model_fields:
            default = "" if field.default in (None, ()) else f"`{json.dumps(field.default)}` "
            lines.append(f"| `{name}` | {default}| {field.description} |")
    return "\n".join(lines) + "\n"


def render_page() -> str:
    """Return the expected content of settings.md."""
    sections = [
        _render_section("Experiment", settings.ExperimentSettings),
        _render_section("Benchmark", settings.BenchmarkSettings),
        _render_section("Network", settings.NetworkSettings),
        _render_section("Fit", settings.FitSettings),
        _render_section("Compress", settings.CompressSettings),
        _render_section("Connect", settings.ConnectSettings, settings.ExecutionSettings),
        _render_section("Columns", settings.ColumnSettings),
        _render_section("File", settings.FileSettings),
        _render_section("Every strategy", Strategy),
        "\n[Methods](methods.md) explains the terms. Defaults are the tuned ones, not the "
        "textbook presets'.\n",
        *(
            _render_section(settings_class.__name__, settings_class, Strategy)
            for settings_class in BUILT_IN_STRATEGIES.values()
        ),
    ]
    return (
        PAGE_PATH.read_text().partition(GENERATED_MARKER)[0] + GENERATED_MARKER + "".join(sections)
    )


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
