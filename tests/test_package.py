"""The package as a whole: its layers and its extras."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import jax.numpy as jnp
import pytest
from beartype.roar import BeartypeCallHintViolation

from bayes_jax._core.logspace import log_normal_mass

ROOT = Path(__file__).parent.parent
LAYERS = [
    "_core",
    "_inputs",
    "_kernels",
    "_covariance",
    "_noise",
    "_models",
    "_sources",
    "_collections",
    "_rules",
    "_tables",
    "_fitting",
    "_families",
    "_scoring",
    "_divergence",
    "_bounds",
    "_geometry",
    "_evaluation",
    "_criteria",
    "_design",
    "_validation",
    "_reasons",
    "_files",
    "_plots",
    "_estimator",
    "_cli",
]


def imports_of(file):
    return [
        f"{getattr(node, 'module', '')}.{name.name}".strip(".")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom | ast.Import)
        for name in node.names
    ]


@pytest.mark.quick
def test_imports_go_one_way():
    imports = {
        (file.name, rank, [*name.split("."), "public"][1])
        for rank, layer in enumerate(LAYERS)
        for file in (ROOT / "bayes_jax" / layer).rglob("*.py")
        for name in imports_of(file)
        if name.startswith("bayes_jax") and name != "bayes_jax.__version__"
    }
    assert len(imports) > 200
    # The demo is a user's program, and takes the public names.
    assert {entry for entry in imports if entry[2] not in LAYERS[: entry[1] + 1]} == {
        ("demo.py", len(LAYERS) - 1, "public")
    }
    assert {folder.parent.name for folder in ROOT.glob("bayes_jax/*/__init__.py")} == set(LAYERS)


def test_shape_annotations_are_checked():
    with pytest.raises(BeartypeCallHintViolation, match="high"):
        log_normal_mass(jnp.zeros(1), jnp.ones(3))


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DISTRIBUTIONS = {"sklearn": "scikit-learn", "astroML": "astroml", "iree": "iree-base-compiler"}


def requirements(*extras):
    """The project's own, and those of these extras."""
    found = list(PROJECT["dependencies"])
    for requirement in (listed for extra in extras for listed in PROJECT["optional-dependencies"][extra]):
        nested = re.fullmatch(r"bayes-jax\[(.*)]", requirement)
        found += requirements(*nested[1].split(",")) if nested else [requirement]
    return found


def test_every_dependency_has_a_lower_bound():
    assert [
        requirement
        for requirement in requirements(*PROJECT["optional-dependencies"])
        if ">=" not in requirement
    ] == []


@pytest.mark.parametrize(
    ("paths", "extras"),
    [
        ([f"bayes_jax/{layer}" for layer in LAYERS[:-3] if layer not in ("_tables", "_collections")], []),
        (["bayes_jax/_collections"], ["xarray", "dask"]),
        (["bayes_jax/_tables"], ["tables"]),
        (["bayes_jax/_plots", "bayes_jax/plot.py"], ["plot"]),
        (["bayes_jax/_estimator", "bayes_jax/sklearn.py"], ["sklearn"]),
        (["bayes_jax/_cli"], ["cli"]),
        (["tests", "conftest.py", "examples"], ["test"]),
        (["docs"], ["docs"]),
        (["benchmarks"], ["bench"]),
    ],
    ids=["core", "collections", "tables", "plot", "sklearn", "cli", "test", "docs", "bench"],
)
@pytest.mark.quick
def test_whatever_is_imported_is_declared(paths, extras):
    files = [
        file for path in paths for file in ([ROOT / path] if ".py" in path else (ROOT / path).rglob("*.py"))
    ]
    imported = {name.split(".")[0] for file in files for name in imports_of(file)}
    others = imported - sys.stdlib_module_names - {"bayes_jax", "tests", "benchmarks", "examples"}
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements(*extras)}
    assert others
    assert {DISTRIBUTIONS.get(name, name) for name in others} <= declared


WITHOUT_EXTRAS = """
import importlib, sys
sys.modules.update(matplotlib=None, sklearn=None, pyarrow=None)
for name in ("plot", "sklearn"):
    try:
        importlib.import_module(f"bayes_jax.{name}")
    except ImportError as error:
        print(error, file=sys.stderr)
from bayes_jax._cli.main import main
main(["report", "model.npz"])
"""


def test_a_missing_extra_is_named():
    result = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r"pip install 'bayes-jax\[(\w+)]'", result.stderr) == ["plot", "sklearn", "cli"]
