"""What counts as equal, on records that are made by hand."""

import json
from pathlib import Path

import numpy as np
import pytest

from legacy_migration.compare import report
from legacy_migration.compare.arrays import Tolerance, find_mismatch
from legacy_migration.compare.recorder.summaries import summarize
from legacy_migration.compare.records import End, RankRecord, Run, Step
from legacy_migration.compare.verdict import judge
from tests.legacy_migration.compare.comparing import settings_for

TOLERANCE = Tolerance(1e-5, 1e-7)
LONG = np.random.RandomState(0).randn(64, 1000).astype("float32")
TOKENS = np.arange(64_000).reshape(64, 1000)


def changed(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


def mismatch(old, new):
    return find_mismatch(*(json.loads(json.dumps(summarize(value))) for value in (old, new)), TOLERANCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (LONG, np.nextafter(LONG, np.float32(9))),
        (LONG, LONG.astype("float64") + 1e-7),
        (LONG, np.asfortranarray(LONG)),
        (TOKENS, TOKENS.astype("int32")),
        (changed(LONG, (9, 9), -np.inf), changed(LONG * np.float32(1 + 1e-6), (9, 9), -np.inf)),
        ([1.0, np.nan], [1.000001, np.nan]),
        ([2.5], 2.5),
        (np.zeros((0, 3)), np.zeros((0, 3))),
        (0.0, -0.0),
        (["text"], ["text"]),
    ],
)
def test_rounding_and_representation_are_no_difference(old, new):
    assert mismatch(old, new) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (LONG, changed(LONG, (40, 123), LONG[40, 123] + 0.01)),
        (LONG, changed(LONG, [40, 41], LONG[[41, 40]])),
        (LONG, changed(LONG, (40, 123), np.nan)),
        (changed(LONG, (9, 9), np.inf), changed(LONG, (9, 9), -np.inf)),
        (LONG, LONG.T),
        (TOKENS, changed(TOKENS, (63, 999), 0)),
        ([10**17], [10**17 + 1]),
        ([-1e9, 0.0, 0.0], [-1e9, 0.0, 1.0]),
        ([0.1, 1e6], [0.2, 1e6]),
        (1.0, 1.0001),
        (1.0, np.nan),
        (np.inf, 1.0),
        (1.0, np.inf),
        (np.full(20, 1j), changed(np.full(20, 1j), 19, 2j)),
        (["text"], ["other"]),
    ],
)
def test_any_other_change_is_one(old, new):
    assert mismatch(old, new)


def test_a_summary_is_small_and_holds_no_text():
    assert len(json.dumps(summarize(LONG))) < 2500
    assert "secret" not in json.dumps(summarize(["secret"]))


def rank(*losses, end="finished", batch=True, weights=(), **facts):
    record = RankRecord(Path("log"), step_count=len(losses), end=end and End(end))
    for number, loss in enumerate(losses, 1):
        results = {} if loss is None else {"loss": summarize(loss)}
        record.steps.append(Step(number, "train", {"x": summarize(number)} if batch else {}, results, ""))
    record.facts.update({"engine": {""}, **facts})
    record.weights = {
        state: {"key": "w", "name": "w", "kind": "parameter", "state": state} for state in weights
    }
    return record


def verdict_on(old, new, **settings):
    runs = [Run(side, "", ranks, "was killed") for side, ranks in (("old", old), ("new", new))]
    verdict = judge(*runs, settings_for("", **settings), TOLERANCE)
    json.dumps(report.as_json(verdict, runs), allow_nan=False)
    return verdict, "\n".join(report.as_text(verdict, runs))


@pytest.mark.parametrize(
    ("old", "new", "result", "words"),
    [
        ([rank(1.0, 2.0)], [rank(1.0, 2.0)], "equal", "the whole job"),
        ([rank(1.0, end="stopped")], [rank(1.0, end="stopped")], "equal", "The job goes on"),
        ([rank(None), rank(1.0)], [rank(None), rank(1.0)], "equal", "on 2 ranks"),
        ([rank(1.0, weights=["created"])], [rank(1.0, weights=["unmatched"])], "equal", "1 step"),
        ([rank(1.0, 2.0)], [rank(1.0)], "different", "at step 2"),
        ([rank(1.0)], [rank(1.0, 2.0, end="stopped")], "different", "old: has ended"),
        ([rank(1.0)], [rank()], "different", "at step 1"),
        ([rank(1.0)], [rank(np.nan)], "different", "new: nan"),
        ([rank(1.0, 2.0)], [rank(1.0, 2.0001)], "different", "raise --rtol"),
        (
            [rank(1.0, 2.0), rank(1.0, 2.0)],
            [rank(1.0, 3.0), rank(3.0, 2.0)],
            "different",
            "1 (train, rank 1)",
        ),
        ([rank(1.0, 2.0)], [rank(3.0, end=None)], "different", "was killed"),
        ([rank(1.0)], [rank(1.0, end=None)], "inconclusive", "The new run was killed"),
        ([rank(1.0, end="failed")], [rank(1.0, end="stopped")], "inconclusive", "The old run failed"),
        (
            [rank(1.0, 2.0, end="stopped")],
            [rank(1.0, end="stopped")],
            "inconclusive",
            "other numbers of steps",
        ),
        ([rank(np.inf)], [rank(np.inf)], "inconclusive", "NaN or infinity"),
        ([rank(None)], [rank(None)], "inconclusive", "No loss or output of step 1"),
        ([rank(1.0), rank(1.0)], [rank(1.0), rank(None)], "inconclusive", "No loss or output of step 1"),
        ([rank(1.0)], [rank(1.0, batch=False)], "inconclusive", "The batch of step 1"),
        ([rank(1.0, weights=["stored"])], [rank(1.0)], "inconclusive", "'w' could not be matched"),
        ([rank(1.0)], [rank(1.0, weights=["unmatched"])], "inconclusive", "'w' could not be matched"),
        ([rank(1.0, weights=["stored"])], [rank(2.0, weights=["created"])], "inconclusive", "values of 'w'"),
        ([rank(1.0, dropout={"0.1"})], [rank(1.0)], "inconclusive", "0.1 in the old run, and none"),
    ],
)
def test_runs_are_equal_only_if_all_was_seen_and_agrees(old, new, result, words):
    verdict, text = verdict_on(old, new)
    assert verdict.result == result
    assert words in text


def test_training_whose_losses_were_not_seen_is_inconclusive():
    record = rank(1.0, updates={""})
    record.steps[0] = record.steps[0]._replace(mode="eval")
    assert "never calls `backward`" in verdict_on([record], [record])[0].problems[0]


def test_kept_dropout_is_named_as_a_cause():
    verdict, _ = verdict_on([rank(1.0, dropout={"0.1"})], [rank(2.0, dropout={"0.1"})], keep_dropout=True)
    assert verdict.causes == ["Dropout draws other masks on the two versions. Leave out --keep-dropout."]
