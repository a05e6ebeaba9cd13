"""Finds the calls whose meaning may have changed, and judges them by their runs on both versions."""

import ast
import difflib
import math

OBJECT = "<object>"  # a default that is no literal


def _named(parameters, kinds=("POSITIONAL_OR_KEYWORD", "POSITIONAL_ONLY", "KEYWORD_ONLY")):
    return {name: default for name, kind, default in parameters if kind in kinds}


def _positional(parameters):
    return list(_named(parameters, ("POSITIONAL_OR_KEYWORD", "POSITIONAL_ONLY")))


def _is_changed(old, new):
    """A default that is an object, such as a dtype, has another class now and cannot be compared."""
    if old in (None, OBJECT):
        return False
    return new in (None, OBJECT) or (
        ast.literal_eval(old) != ast.literal_eval(new) and {old, new} != {"()", "[]"}
    )


def candidate(old, new):
    """What the signatures say has changed. None if nothing has, and they can be trusted."""
    if not (before := old["parameters"]) or not set(_positional(before)) - {"self"} or old["is_opaque"]:
        return None
    after = new["parameters"] or []
    takes_anything = not new["parameters"] or any(kind == "VAR_POSITIONAL" for _, kind, _ in after)
    is_hidden = takes_anything and len(_named(after)) <= 1 and before != after
    found = {"parameters": [(name, _named(before)[name]) for name in _positional(before)]}
    found |= {"renamed": {}, "defaults": {}, "dropped": [], "required": [], "moved": None}
    found |= {"added": [], "new_order": [], "is_strict": False}
    if is_hidden:
        return found
    old_names, new_names, defaults = _positional(before), _positional(after), _named(after)
    for index, name in enumerate(old_names):
        successor = new_names[index] if index < len(new_names) else None
        if name not in defaults and successor and successor not in _named(before):
            found["renamed"][name] = successor
        elif name != successor and found["moved"] is None:
            found["moved"] = index
    found["dropped"] = sorted(_named(before).keys() - defaults.keys() - found["renamed"].keys())
    found["defaults"] = {
        name: default
        for name, default in _named(before).items()
        if _is_changed(default, defaults.get(name, default))
    }
    known = {*_named(before), *found["renamed"].values()}
    found["required"] = [name for name, default in defaults.items() if default is None and name not in known]
    found["added"] = sorted(defaults.keys() - known)
    found["new_order"] = new_names
    # Without a decorator or **kwargs, Python itself refuses a keyword that the signature lacks.
    found["is_strict"] = not new["is_opaque"] and all(kind != "VAR_KEYWORD" for _, kind, _ in after)
    is_changed = any(found[key] for key in ("renamed", "defaults", "dropped", "required"))
    return found if is_changed or found["moved"] is not None or new["is_opaque"] else None


def same(first, second):
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-6) or (
            first != first and second != second
        )
    return first == second


def _same_effect(old, new):
    return "value" in old and "value" in new and same(old["value"]["effect"], new["value"]["effect"])


def _difference(as_written, corrected):
    """How a call as 2.6 took it compares, on the new version, with the call that names its arguments."""
    if "error" in corrected:
        return "not run"
    return "raises" if "error" in as_written else "same" if same(as_written, corrected) else "differs"


def _is_respelled(old, new):
    return difflib.SequenceMatcher(None, old, new).ratio() >= 0.85 and not any(map(str.isdigit, old))


def _steps(old, new):
    """For each call that ran on the old version: its last argument's place, and its outcomes on both."""
    for count, variants in old["steps"].items():
        for (before, _), after in zip(variants, new["steps"][count], strict=True):
            if "value" in before:
                yield int(count) - old["count"] - 1, before, after


def verdict(found, old, new):
    """The table's entry. Each change has what its runs gave: "differs", "raises", "same" or "not run"."""
    names = [name for name, _ in found["parameters"]]
    steps = [(len(names) + place, *rest) for place, *rest in _steps(old, new)]
    results = [(index, _difference(*after)) for index, _, after in steps]
    wrong = [(index, result) for index, result in results if result in ("differs", "raises")]
    otherwise = "same" if (len(names) - 1, "same") in results else "not run"
    entry = {key: found[key] for key in ("dropped", "required") if found[key]}
    # A parameter in another's place is its new name if it gives the same result, or corrects its spelling.
    is_same = bool(found["renamed"]) and _same_effect(old["keywords"][0], new["keywords"][1])
    renamed = {name: to for name, to in found["renamed"].items() if is_same or _is_respelled(name, to)}
    replaced = found["renamed"].keys() - renamed.keys()
    if replaced:
        entry["dropped"] = sorted({*found["dropped"], *replaced})
    if renamed:
        result = _difference(*new["keywords"]) if is_same else "not run"
        entry["renamed"] = {"keywords": renamed, "run": "raises" if found["is_strict"] else result}
    # One sample that does no harm in another place proves little, so the signature's word counts too.
    indexes = [index for index, _ in wrong] + [found["moved"]] * (found["moved"] is not None)
    if indexes := indexes + [names.index(name) for name in replaced if otherwise == "not run"]:
        worst = min((result for _, result in wrong), default=otherwise)  # "differs" is the silent one
        entry["moved"] = {"first": min(indexes), "run": worst}
    if found["defaults"]:
        # Only if writing the old defaults gives the old result.
        is_cured = _same_effect(old["defaults"][0], new["defaults"][1])
        result = _difference(*new["defaults"]) if is_cured else "not run"
        entry["defaults"] = {"values": found["defaults"], "run": result}
    others = [(index, before, *after) for index, before, after in steps if not _same_effect(before, after[1])]
    if others and entry.get("defaults", {}).get("run") != "differs":
        index, before, by_position, by_keyword = others[0]
        if "error" in by_keyword and _same_effect(before, by_position):  # only the keyword is refused
            entry["dropped"] = sorted({*found["dropped"], names[index if index > steps[0][0] else 0]})
        elif names[index] not in found["dropped"]:  # with every argument in its place, the result is another
            entry["result"] = {"first": index, "run": "raises" if "error" in by_keyword else "differs"}
            entry.pop("defaults", None)
    if not entry:
        return {"run": otherwise}
    return entry | {"parameters": names, "new_parameters": found["new_order"], "added": found["added"]}
