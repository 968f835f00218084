"""The benchmarks' verdicts, which nothing else would check. Nothing here is timed."""

import numpy as np
import pytest
from sklearn import metrics

from benchmarks import accelerator, accelerator_steps, baseline, chart, harness
from benchmarks.suites import accuracy
from tests import conformance


def test_a_race_outlives_a_failed_peer_and_notes_a_wrong_one(monkeypatch):
    entries = []
    monkeypatch.setattr(harness, "settings", harness.Settings(rounds=1, small=True, record=entries.append))

    def too_large():
        raise MemoryError("out of memory")

    peers = {"large": lambda: too_large, "wrong": lambda: lambda: [0], "right": lambda: lambda: [1]}
    assert list(harness.race("race", {"ours": lambda _: lambda: [1]}, peers)) == ["ours", "wrong", "right"]
    assert [entry.note for entry in entries] == [
        "",
        "failed: MemoryError: out of memory",
        harness.DISAGREES,
        "",
    ]
    with pytest.raises(MemoryError):
        harness.race("race", {"ours": lambda _: too_large})


def test_the_comparison_marks_what_is_over_a_tenth_worse():
    entries = []
    for race, seconds, memory in (("same", 1.09, 109), ("slow", 1.11, 100), ("large", 0.5, 111)):
        entries.append(harness.Entry(race, "call", "ours", seconds, temporary_bytes=memory))
        entries.append(harness.Entry(race, "call", "baseline", 1.0, temporary_bytes=100))
    lines = baseline.comparison(entries).splitlines()
    assert [line.split("|")[-2].strip() for line in lines[2:5]] == ["", "SLOWER", "LARGER"]
    assert lines[-1] == "2 of 3 are over 10% worse."


@pytest.mark.parametrize(
    ("errors", "status", "exit_status", "text"),
    [
        ({"a": "", "b": ""}, "done", 0, "2 of 2"),
        ({"a": "", "b": "differs"}, "done", 1, "| b | differs |"),
        ({"a": ""}, "crashed", 1, "Left out (crashed): b."),
        ({"a": ""}, "out of time", 2, "Left out (out of time): b."),
    ],
)
def test_only_a_whole_conformance_table_passes(errors, status, exit_status, text):
    records = [{"cases": ["a", "b"]}, *({"case": name, "error": error} for name, error in errors.items())]
    section, found = accelerator.conformance_section(records, status)
    assert found == exit_status
    assert text in section


def test_the_report_is_whole_at_any_moment():
    entries = [
        vars(harness.Entry("2,000 rows", *given)) for given in (("k", "ours", 0.5), ("p", "peer", 2.0))
    ]
    steps = {
        "each kernel": ([{"cases": ["a", "b"]}, {"case": "a", "error": ""}], "done"),
        "headline shapes": (entries, "running"),
    }
    text, exit_status = accelerator.report(steps, small=False)
    assert exit_status == 2
    assert "Left out (not yet run): b." in text
    assert "|  | p | 2,000.000 | 1e+03 | 4.00 |" in text
    steps["all other cases"] = [{"case": "b", "error": ""}], "done"
    assert accelerator.report(steps, small=False)[1] == 0
    assert accelerator.report(steps | {"fits": ([], "crashed")}, small=False)[1] == 1


def test_the_first_cases_of_the_accelerator_check_are_in_the_table():
    table = accelerator_steps.conformance_cases() | conformance.GPU_CASES
    assert set(accelerator_steps.ONE_OF_EACH_KERNEL) <= set(table)


def test_the_chart_has_the_saved_times_and_refuses_a_wrong_peer():
    race = "full: 2,000 rows x 4 features x 3 classes"
    entries = [
        vars(harness.Entry(race, name, role, seconds))
        for name, role, seconds in [
            ("bayes_jax", "ours", 0.5),
            ("bayes_jax", "baseline", 0.1),
            ("slow", "peer", 8.0),
            ("fast", "peer", 2.0),
        ]
    ]
    (ax,) = chart.draw({"machine": "two cores", "entries": entries}).axes
    assert [bar.get_width() for bar in ax.patches] == [4000, 250, 1000]
    assert ax.get_title("left") == "4 features, 3 classes\n4 × the fastest peer"
    entries[-1]["note"] = harness.DISAGREES
    with pytest.raises(ValueError, match="fast has no fair time"):
        chart.draw({"entries": entries})


def test_the_measures_of_accuracy():
    probabilities, y = np.array([[0.99, 0.01], [0.7, 0.3], [0.8, 0.2], [0.1, 0.9]]), np.array([0, 1, 0, 0])
    task = accuracy.Task("task", None, [[0, 5], [1, 0]], reject_cost=0.75)
    # The rows get action 0, action 1, a reject and action 1.
    assert accuracy.measures(probabilities, y, task) == pytest.approx(
        (0.5, metrics.log_loss(y, probabilities), 1.75 / 4)
    )
