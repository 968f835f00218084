"""Every example in the manual runs, and the demo does its job."""

import re
from pathlib import Path

import pytest

from bayes_jax._cli import demo

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)))
}


@pytest.mark.docs
@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page):
    exec(compile(EXAMPLES[page], page, "exec"), {})


def test_the_demo_shows_costs_falling(capsys):
    demo.run(batch_rows=2000)
    output = capsys.readouterr().out
    costs = [float(cost) for cost in re.findall(r"\d +(\d\.\d{3})$", output, re.MULTILINE)]
    assert len(costs) == 3
    assert costs[0] > costs[1] > costs[2]
    exact, lower, chernoff, bhattacharyya = map(float, re.findall(r"([\d.]+)%", output))
    assert 0 < lower < exact < chernoff <= bhattacharyya
    assert "million rows a second" in output
