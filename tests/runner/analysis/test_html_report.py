import base64
import re
import shutil
from pathlib import Path

import pytest

import lowlands as ll
from helpers.problems import make_friedman_frame, make_friedman_problem
from lowlands.analysis.plots.style import PALETTE

INJECTION_NAMES = ["<script>alert(1)</script>", "=1+1", r"_50% $\bad{$ & more", "[bold]x"]
FIGURES = [
    "convergence",
    "time_to_target",
    "waterfall",
    "minima",
    "islands",
    "annealing",
    "predictions",
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    strategy_classes = [ll.Restarts, ll.Islands, ll.Annealing, ll.Hopping]
    strategies = [
        cls(name=name) for cls, name in zip(strategy_classes, INJECTION_NAMES, strict=True)
    ]
    problem = make_friedman_problem(name="</title><img src=x>")
    return ll.run(
        problem,
        strategies,
        evaluations=30_000,
        repeats=3,
        workers=0,
        out=tmp_path_factory.mktemp("r"),
    )


@pytest.mark.parametrize("name", FIGURES)
@pytest.mark.slow
def test_each_figure_has_data_and_saves_without_a_browser(results, name, tmp_path):
    figure = getattr(results.plot, name)()
    assert figure.axes[0].has_data()
    for suffix, magic in (("svg", b"<?xml"), ("pdf", b"%PDF"), ("png", b"\x89PNG")):
        figure.savefig(tmp_path / f"f.{suffix}")
        assert (tmp_path / f"f.{suffix}").read_bytes().startswith(magic)


@pytest.mark.slow
def test_a_strategy_has_one_colour_throughout(results):
    page = Path(results.report()).read_text()
    images = [base64.b64decode(code).decode() for code in re.findall(r'base64,([^"]+)', page)]
    used = [
        [k for k, colour in enumerate(PALETTE[:4]) if colour.lower() in image] for image in images
    ]
    assert used[:8] == [[0, 1, 2, 3]] * 4 + [[], [1], [3], [2]]


@pytest.mark.parametrize("width", [375, 1366])
@pytest.mark.slow
def test_page_works_offline_without_errors_and_escapes_names(results, width):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    url, events = Path(results.report()).as_uri(), []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_page(viewport={"width": width, "height": 800})
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda payload: events.append(str(payload)))
        page.on("request", lambda request: events.append(request.url))
        page.goto(url)
        assert events == [url]
        assert all(name in page.inner_text("table") for name in INJECTION_NAMES)
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 9
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.slow
def test_names_are_escaped_in_csv_latex_terminal_and_notebook_output(results, run_cli):
    assert ",'=1+1," in run_cli("compare", results.folder, "--format", "csv")[1]
    latex = run_cli("compare", results.folder, "--format", "latex")[1]
    assert r"\_50\% \$\textbackslash{}bad\{\$ \& more &" in latex
    assert "[bold]x" in run_cli("compare", results.folder)[1]
    assert "&lt;script&gt;" in results._repr_html_()
    assert "<script>" not in results._repr_html_()


def test_a_classifier_gets_a_confusion_matrix():
    frame = make_friedman_frame().assign(y=lambda f: (f.y > 12).map({True: "high", False: "$low"}))
    results = ll.run(
        ll.NetworkProblem.from_table(frame, "y", weight_decay=0.01), evaluations=500, workers=0
    )
    counts = [int(text.get_text()) for text in results.plot.predictions().axes[0].texts]
    assert counts[0] + counts[3] == round(results.runs.holdout_accuracy[0] * sum(counts))


def test_unfinished_experiment_has_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr("lowlands.driver.scheduler.Scheduler.run_until_done", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ll.run(make_friedman_problem(), workers=0, out=tmp_path)
    assert "unfinished" in Path(ll.load(tmp_path).report()).read_text()
