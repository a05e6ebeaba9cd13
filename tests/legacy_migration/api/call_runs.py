"""Runs the candidate calls on the installed Paddle: `python -m ...call_runs CANDIDATES RESULTS`.

Each is called with one argument more at a time, by position and by keyword. On the old version an optional
argument whose sample is refused takes its default instead, and the new version repeats that choice.
"""

import ast
import inspect
import json
import pkgutil
import sys
from functools import partial
from pathlib import Path

import paddle

from tests.legacy_migration.api import call_samples
from tests.legacy_migration.api.offline import stay_offline
from tests.legacy_migration.api.outcomes import isolated, outcome


def _value(sample):
    return sample() if callable(sample) else sample


def _layer(path):
    kind = pkgutil.resolve_name(path)
    parameters = inspect.signature(kind).parameters.values()
    needed = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    return kind(*(_value(call_samples.ANY_FUNCTION[name]) for name in needed))


class Candidate:
    """A function, with the old version's parameters and their defaults."""

    def __init__(self, path, parameters, renamed, defaults, refused=(), **_):
        self.path = path.removesuffix(".__init__")
        owner, _, self.name = self.path.rpartition(".")
        self.owner = owner.rpartition(".")[2]
        self.parameters = dict(parameters[self.path != path :])
        self.given = call_samples.FUNCTIONS.get(self.name, {})
        self.samples = call_samples.ANY_FUNCTION | self.given
        if self.owner in call_samples.INSTANCES:
            arguments = call_samples.INSTANCES[self.owner]
            self.samples["self"] = lambda: pkgutil.resolve_name(owner)(*map(_value, arguments))
        elif self.name == "forward":
            self.samples |= {"self": partial(_layer, owner)} | call_samples.forward_samples(self.owner)
        self.renamed, self.defaults, self.refused = renamed, defaults, list(refused)

    def call(self, names, by_position, spelling=None, at_default=None, **extra):
        values = {}
        for name in names:
            has_sample = name in self.samples and name not in self.refused and name != at_default
            values[name] = (
                _value(self.samples[name]) if has_sample else ast.literal_eval(self.parameters[name])
            )
        keywords = {(spelling or {}).get(name, name): values[name] for name in names[by_position:]}
        with call_samples.one_rank():
            function = pkgutil.resolve_name(self.path)
            result = function(*list(values.values())[:by_position], **keywords, **extra)
        if self.name in call_samples.UNINITIALIZED:
            result = result.shape
        tensors = [value for value in values.values() if isinstance(value, paddle.Tensor | list)]
        return {"effect": [call_samples.effect(self.name, result), tensors], "object": result}

    def run(self, is_old, outcome=outcome):
        names = list(self.parameters)
        needed = [name for name in names if self.parameters[name] is None or name in self.given]
        bound = int(self.owner[0].isupper())  # a method's own object is never a keyword
        spelling = None if is_old else self.renamed
        results = {"steps": {}, "refused": self.refused, "count": len(names)}
        required = sum(default is None for default in self.parameters.values())
        for count in range(max(required, 1), len(names) + 1):
            passed = names[:count] + [name for name in needed if name not in names[:count]]
            if is_old and count > required and "error" in outcome(partial(self.call, passed, count)):
                self.refused.append(names[count - 1])
            # A default such as name=None can do harm in another place, where the sample does none.
            calls = [partial(self.call, passed, spelling=spelling)]
            calls += [partial(calls[0], at_default=names[count - 1])] * (count > required)
            results["steps"][count] = [
                [outcome(partial(call, size)) for size in (count, bound)] for call in calls
            ]
        if self.renamed:
            passed = [name for name in names if name in needed or name in self.renamed]
            results["keywords"] = [
                outcome(partial(self.call, passed, bound, used)) for used in (None, spelling)
            ]
        if self.defaults:
            call = partial(self.call, [name for name in needed if name not in self.defaults], bound, spelling)
            written = {name: ast.literal_eval(value) for name, value in self.defaults.items()}
            results["defaults"] = outcome(call), outcome(partial(call, **written))
        return results


def _results(candidate, is_old):
    """After a crash, each call gets a process of its own."""

    def alone(probe):
        return isolated(partial(outcome, probe)) or {"error": "a crash"}

    return isolated(partial(candidate.run, is_old)) or candidate.run(is_old, alone)


if __name__ == "__main__":
    stay_offline()
    candidates, is_old = json.loads(Path(sys.argv[1]).read_text()), paddle.__version__.startswith("2.")
    results = {path: _results(Candidate(path, **candidate), is_old) for path, candidate in candidates.items()}
    Path(sys.argv[2]).write_text(json.dumps(results))
