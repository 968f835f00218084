"""Every example in the manual runs and prints what the page shows, and the demo does its job."""

import re
from pathlib import Path
from unittest import mock

import pytest

from bayes_jax._cli import demo
from bayes_jax._families import FAMILIES

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (
        blocks := re.findall(
            r"```python\n(.*?)```(?:\n\n```output\n(.*?)```)?", page.read_text("utf-8"), re.DOTALL
        )
    )
}
NUMBER = r"-?\d+(?:\.\d+)?"


def assert_shown(printed, shown):
    """Another processor may round a number's last digit the other way."""
    assert re.sub(NUMBER, "#", printed).split() == re.sub(NUMBER, "#", shown).split(), printed
    for found, expected in zip(re.findall(NUMBER, printed), re.findall(NUMBER, shown), strict=True):
        assert abs(float(found) - float(expected)) < 1.5 / 10 ** len(expected.partition(".")[2]), printed


@pytest.mark.docs
@pytest.mark.parametrize("page", EXAMPLES)
@mock.patch.dict(FAMILIES)
def test_examples_run(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in EXAMPLES[page]:
        exec(compile(code, page, "exec"), names)
        printed = capsys.readouterr().out
        if shown:
            assert_shown(printed, shown)


@pytest.mark.docs
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_are_stored_small_with_their_outputs(path, tmp_path):
    import nbclient  # Only this test should pay for these slow imports.
    import nbformat

    notebook = nbformat.read(path, 4)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert path.stat().st_size < 400_000
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()


@pytest.mark.docs
def test_the_demo_shows_costs_falling_and_names_its_kernel(capsys):
    demo.run(batch_rows=2000)
    output = capsys.readouterr().out
    costs = [float(cost) for cost in re.findall(r"\d +(\d\.\d{3})$", output, re.MULTILINE)]
    assert len(costs) == 3
    assert costs[0] > costs[1] > costs[2]
    lower, upper = map(float, re.findall(r"([\d.]+)%", output))
    assert 0 < lower < upper < 10
    assert re.search(
        r"with the kernel (native \(\w+\)|xla):\nwhole rows .* a second.*\nwith gaps .* a second", output
    )
