"""No filesystem call outside `paddle_ucx.storage`. Ruff bans those of `os`, and this test those of `Path`."""

import ast

from tests.processes import ROOT

METHODS = {
    *(
        "chmod",
        "exists",
        "glob",
        "hardlink_to",
        "is_dir",
        "is_file",
        "is_symlink",
        "iterdir",
        "lstat",
        "mkdir",
    ),
    *(
        "open",
        "read_bytes",
        "read_text",
        "readlink",
        "rename",
        "resolve",
        "rglob",
        "rmdir",
        "samefile",
        "stat",
    ),
    *("symlink_to", "touch", "unlink", "write_bytes", "write_text"),
}
# What they read or write is no checkpoint.
EXCEPTIONS = {
    "paddle_ucx/_util/child_processes.py": "the names of a child's threads",
    "paddle_ucx/_util/host_memory.py": "the host's and the container's free memory",
    "paddle_ucx/checkpoint/io/threads.py": "the container's CPU quota",
    "paddle_ucx/cli/check_process.py": "doctor's temporary files",
    "paddle_ucx/cli/run.py": "the script that the user names",
    "paddle_ucx/integrations/startup/sitecustomize.py": "a process's mark",
    "paddle_ucx/cli/supervisor.py": "/proc, and the marks of the command's processes",
    "paddle_ucx/cli/random_operators.py": "doctor's temporary files",
}


def direct_calls(source):
    """Their line numbers. A method of a constant or of an imported module is not Path's."""
    tree = ast.parse(source)
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    modules = {alias.asname or alias.name for node in imports for alias in node.names} - {"Path"}
    lines = []
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=owner))) if (
                owner in modules or owner.isupper()
            ):
                pass
            case ast.Call(func=ast.Attribute(attr=method)) if method in METHODS:
                lines.append(node.lineno)
            case ast.Call(func=ast.Name(id="open")):
                lines.append(node.lineno)
            case ast.Call(func=ast.Attribute(attr="replace"), args=[_], keywords=[]):  # str's takes two
                lines.append(node.lineno)
    return sorted(lines)


def test_only_storage_calls_the_filesystem():
    files = [*ROOT.glob("paddle_ucx/**/*.py"), *ROOT.glob("legacy_migration/runtime/**/*.py")]
    outside = (file for file in files if not file.is_relative_to(ROOT / "paddle_ucx/storage"))
    calls = {file.relative_to(ROOT).as_posix(): direct_calls(file.read_text()) for file in outside}
    assert {name: lines for name, lines in calls.items() if lines and name not in EXCEPTIONS} == {}
    assert [name for name in EXCEPTIONS if not calls.get(name)] == []


def test_direct_calls_are_told_from_those_of_storage():
    source = "import storage\nstorage.exists(a)\n(a / b).exists()\nopen(a)\na.replace(b)\na.replace(b, c)"
    assert direct_calls(source) == [3, 4, 5]
