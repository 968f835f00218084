"""What a release offered is still there, and gives the same answers. Additions are allowed."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest

from tests.released import record

RELEASES = sorted(path.parent for path in Path(record.__file__).parent.glob("*/answers.json"))
"""The first is kept only for its model files."""


def read(release, name):
    return json.loads((release / f"{name}.json").read_text())


def same_array(old, new):
    before, now = np.array(old["array"]), np.array(new["array"])
    if (old["dtype"], before.shape) != (new["dtype"], now.shape):
        return False
    if old["dtype"].startswith("float"):
        return np.allclose(now, before, rtol=2e-5, atol=1e-5, equal_nan=True)
    return old["array"] == new["array"]


def changes(old, new, path=""):
    """Lists what `new` has lost or changed. A dictionary may gain entries."""
    if isinstance(old, dict) and isinstance(new, dict):
        if "array" not in old or "array" not in new:
            lost = [f"{path}/{name} is gone" for name in old if name not in new]
            return lost + [
                change
                for name in old
                if name in new
                for change in changes(old[name], new[name], f"{path}/{name}")
            ]
        same = same_array(old, new)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [
            change
            for index in range(len(old))
            for change in changes(old[index], new[index], f"{path}/{index}")
        ]
    else:
        same = type(old) is type(new) and old == new
    return [] if same else [f"{path} was {old}, and is {new}"]


def interface_changes(old, new):
    """An added argument breaks old calls too, unless it has a default."""
    return changes(old, new) + [
        f"/{call}/{name} is new and required"
        for call, arguments in new.items()
        if isinstance(arguments, dict) and isinstance(old.get(call), dict)
        for name, details in arguments.items()
        if name not in old[call] and "required" in details and "variadic" not in details
    ]


WIDENED = {
    "0.2.0": {
        f"/bayes_jax.{name}/shrinkage"
        for name in ("fit_gaussian", "fit_independent", "gaussian_from_moments")
    }
    | {"/bayes-jax fit/positional 0", "/bayes-jax score/positional 1", "/bayes-jax report/positional 1"}
}
"""These take all that they did. A table may be several files, and the changelog has the new default."""


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
def test_names_arguments_and_flags_stay(release):
    found = interface_changes(read(release, "interface"), record.interface())
    assert {change.partition(" was ")[0] for change in found} == WIDENED.get(release.name, set())


@pytest.mark.parametrize(
    ("release", "question"),
    [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in read(release, "answers")
    ],
)
def test_files_fields_and_answers_stay(release, question):
    answer = record.describe(record.QUESTIONS[question](release))
    assert not changes(read(release, "answers")[question], answer)


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (lambda x, y=1, w=0, *, v=0, z=2, **more: None, False),
        (lambda x, y=1: None, True),
        (lambda x, y=1, *, z=3: None, True),
        (lambda x, w=0, y=1, *, z=2: None, True),
        (lambda x, *, y=1, z=2: None, True),
        (lambda rows, y=1, *, z=2: None, True),
        (lambda x, y=1, *, z=2, w: None, True),
    ],
)
def test_a_changed_signature_is_caught(function, breaks):
    old, new = (
        {"f": record.describe_signature(version)} for version in (lambda x, y=1, *, z=2: None, function)
    )
    assert bool(interface_changes(old, new)) == breaks


def test_a_changed_flag_is_caught():
    def command(flags=("-k", "--kind"), **options):
        parser = argparse.ArgumentParser()
        parser.add_argument(*flags, **{"choices": "ab", "default": "a"} | options)
        return {"command": record.describe_command(parser)}

    assert not interface_changes(command(), command(["-k", "--kind", "--type"], choices="abc"))
    for changed in (command(["--kind"]), command(choices="a"), command(default="b"), command(nargs=2), {}):
        assert interface_changes(command(), changed)


def test_a_changed_answer_is_caught():
    answer = {"risk": np.float32([0.5, np.nan]), "action": np.int32([1, -3]), "labels": ("a", "b")}
    old = record.describe(answer)
    assert not changes(old, record.describe(answer | {"more": 1, "risk": np.float32([0.500001, np.nan])}))
    assert changes(old, record.describe({"risk": answer["risk"]})) == ["/action is gone", "/labels is gone"]
    for change in (
        {"risk": np.float32([0.5001, np.nan])},
        {"risk": np.float32([0.5, 0])},
        {"risk": np.float64([0.5, np.nan])},
        {"risk": np.float32([[0.5, np.nan]])},
        {"action": np.int32([0, -3])},
        {"labels": ("a", "b", "c")},
    ):
        assert len(changes(old, record.describe(answer | change))) == 1
