"""Compares two snapshots, by walking from `paddle` through both at once.

Each step keeps the old object and the new one that a path leads to. So all paths to one class meet in one
entry, and a path that now leads to another class, as `paddle.static.Program` does, gets its own.
"""

import heapq
from collections import defaultdict


def _preference(path):
    """Public and short paths name an entry."""
    return "._" in path or "()" in path, path.count("."), len(path), path


class Comparison:
    """The pairs of modules, classes and functions that have a path on both versions."""

    def __init__(self, old, new):
        self.old, self.new = old, new
        self.paths = {}  # by pair of ids
        self.edges = defaultdict(dict)  # pair: {(kind, name): pair}
        waiting = [(_preference("paddle"), ("paddle", "paddle"))]
        while waiting:
            (*_, path), pair = heapq.heappop(waiting)
            if pair in self.paths:
                continue
            is_module = pair[0] == pair[1] and "modules" in old["namespaces"].get(pair[0], ())
            self.paths[pair] = path = pair[0].rstrip("'") if is_module else path
            for kind, name, target in self._steps(*pair):
                self.edges[pair][kind, name] = target
                heapq.heappush(waiting, (_preference(f"{path}.{name}"), target))
        taken = set()
        for pair, path in self.paths.items():  # a function may have the path of its module
            while pair[0] in old["namespaces"] and path in taken:
                path = self.paths[pair] = path + "'"
            taken.add(path if pair[0] in old["namespaces"] else "")

    def _steps(self, old_id, new_id):
        if old_id not in self.old["namespaces"]:
            return
        old, new = self.old["namespaces"][old_id], self.new["namespaces"][new_id]
        for kind in "members", "modules":
            for name, before in old.get(kind, {}).items():
                after = new.get(kind, {}).get(name)
                if before in self.old["namespaces"] and after in self.new["namespaces"]:
                    yield kind, name, (before, after)
                elif before in self.old["functions"] and after in self.new["functions"]:
                    is_method = "static" in old and name not in old["static"]
                    yield "methods" if is_method else "functions", name, (before, after)
                    if before in self.old["results"] and after in self.new["results"]:
                        yield (
                            "members",
                            f"{name}()",
                            (self.old["results"][before], self.new["results"][after]),
                        )

    def functions(self):
        """Each function's path, with its old and its new description."""
        edges = (edge for edges in self.edges.values() for edge in edges.items())
        plain = {target for (kind, _), target in edges if kind == "functions"}
        for pair, path in self.paths.items():
            if pair[0] in self.old["functions"]:
                old, new = self.old["functions"][pair[0]], self.new["functions"][pair[1]]
                if pair not in plain and old["parameters"] and new["parameters"]:
                    # What a method calls its own object is of no concern to its callers.
                    first, *others = new["parameters"]
                    new = new | {"parameters": [[old["parameters"][0][0], *first[1:]], *others]}
                yield path, old, new

    def function_at(self, path):
        """The path under which `functions` gives this function, or this class's __init__."""
        pair = "paddle", "paddle"
        for part in path.split(".")[1:]:
            steps = (self.edges[pair].get((kind, part)) for kind in ("methods", "functions", "members"))
            pair = next(filter(None, steps))
        return self.paths[self.edges[pair].get(("methods", "__init__"), pair)]

    def table(self, functions):
        """The modules and classes that lead to a removed name or to one of these functions."""
        survivors = {}
        for (before, _), path in sorted(self.paths.items(), key=lambda item: _preference(item[1])):
            survivors.setdefault(before, path.rstrip("'"))
        entries = {
            pair: self._removals(*pair, survivors) for pair in self.paths if pair[0] in self.old["namespaces"]
        }
        kept = {pair for pair, entry in entries.items() if entry}
        kept |= {pair for pair, path in self.paths.items() if path in functions and pair not in entries}
        while more := {
            pair for pair in entries.keys() - kept if kept.intersection(self.edges[pair].values())
        }:
            kept |= more
        for pair in kept & entries.keys():
            if "modules" not in self.old["namespaces"][pair[0]]:
                entries[pair]["is_class"] = True
            for (kind, name), target in self.edges[pair].items():
                is_member_too = kind == "modules" and self.edges[pair].get(("members", name)) == target
                if target in kept and not is_member_too:
                    entries[pair].setdefault(kind, {})[name] = self.paths[target]
        return {self.paths[pair]: entries[pair] for pair in kept & entries.keys()}

    def _removals(self, old_id, new_id, survivors):
        old, new = self.old["namespaces"][old_id], self.new["namespaces"][new_id]
        present = {*new["members"], *new.get("modules", ()), *new.get("in_source", ())}
        gone = {name: target for name, target in old["members"].items() if name not in present}
        lost_modules = old.get("modules", {}).keys() - new.get("modules", {}).keys()
        # What Paddle 3's own code still calls is only left out of this build.
        used = f"{new_id.rpartition('.')[2].replace('libpaddle', 'core')}.{{}}"
        entry = {
            "removed": sorted(name for name in gone.keys() | (lost_modules - present) if name[:2] != "__"),
            "removed_modules": sorted(lost_modules & present),
            "other_builds": sorted(name for name in gone if used.format(name) in self.new["native_uses"]),
            "successors": {
                name: survivors[target]
                for name, target in gone.items()
                if target in survivors and "modules" in old and "()" not in survivors[target]
            },
        }
        return {key: value for key, value in entry.items() if value}


def base_table(new):
    """What exists in `paddle.base`, for moving `paddle.fluid` to it. None is where the table ends."""
    table, waiting, loaded = {}, ["paddle.base"], set(new["loaded"])

    def followed(target):
        is_followed = target in new["namespaces"] and target.startswith("paddle.base")
        waiting.extend([target] * is_followed)
        return target if is_followed else None

    while waiting:
        if (name := waiting.pop()) not in table:
            namespace = new["namespaces"][name]
            modules = namespace.get("modules", {})
            table[name] = entry = {"members": {}}
            for member, target in namespace["members"].items():
                if modules.get(member, "") != target or target in loaded:  # others need an import first
                    entry["members"][member] = followed(target)
            if "modules" in namespace:
                entry["modules"] = {member: followed(target) for member, target in modules.items()}
    return table


def removed_flags(old, new):
    """Those that C++ registered, and those that only Python read from the environment."""
    return sorted(
        (set(old["flags"]) - set(new["flags"]))
        | (set(old["flags_in_source"]) - {*new["flags_in_source"], *new["flags"]})
    )
