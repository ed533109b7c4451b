"""The manual: its code runs, its links lead somewhere, and its messages and plots are current."""

import ast
import re
import subprocess
import sys

import pytest
from support.harness import ROOT
from support.models import small

from moe_comm.cli.launcher.pool import RankPool

PAGES = sorted(ROOT.glob("docs/*.md"))
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def code_of(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.fixture(scope="module")
def cpu_ranks():
    with RankPool(2, {"CUDA_VISIBLE_DEVICES": ""}) as pool:
        yield pool


def run_code(code):
    exec(code, {})


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_code_runs(page, cpu_ranks, tmp_path):
    """`test_programs` runs the README's. A small model stands in for one that is downloaded."""
    if MODEL in (code := code_of(page)):
        small("granitemoe").save_pretrained(tmp_path)
    assert cpu_ranks.run(run_code, code.replace(MODEL, str(tmp_path))) == [None] * 2


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        text = (page.parent / path if path else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = (re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings)
        assert anchor in ["", *anchors]


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("src/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\n".join(node.value for node in nodes if isinstance(node.value, str))
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quoted = re.findall(r"`(.*?)`", "".join(cells))
    assert len(quoted) > 30 and [text for text in quoted if text not in strings] == []


def test_plots_show_the_stored_results(tmp_path):
    pytest.importorskip("matplotlib")
    command = [sys.executable, ROOT / "benchmarks/plot.py", "--out", tmp_path]
    subprocess.run(command, check=True, timeout=120)
    for name in "throughput.svg", "sweep.svg", "balance.svg":
        drawn, stored = (
            re.findall(r">([^<>]+)</text>", (folder / name).read_text())
            for folder in (tmp_path, ROOT / "docs/plots")
        )
        assert drawn and {text for text in drawn if re.search("[a-z]", text)} <= {*stored}
