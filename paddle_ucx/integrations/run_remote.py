"""Which folder of `paddle-ucx run --remote` has the copies of each output folder of the command."""

from pathlib import Path

from paddle_ucx import storage
from paddle_ucx.backend import ranks
from paddle_ucx.errors import CheckpointError, TrainerError
from paddle_ucx.integrations.output import subfolder_for
from paddle_ucx.integrations.run_records import FOLDER
from paddle_ucx.storage.records import RecordFormat

_OUTPUTS = RecordFormat(
    "paddle-ucx-outputs", 1, 10_000_000, CheckpointError, "Delete it, and start with the first output_dir"
)
_ROOT = "."


def read(remote: Path) -> dict[str, dict[str, str]]:
    """For each folder of the remote, the `output_dir` and the `start_id` that it has last served."""
    path = remote / FOLDER / "outputs.json"
    return _OUTPUTS.read(path) if storage.exists(path) else {}


def place(start_id: str, remote: Path, output_dir: Path) -> Path:
    """The first output_dir gets the remote itself, and each other one a subfolder. Rank 0 records it."""
    known = read(remote)
    name = _choose(known, start_id, remote, output_dir)
    entry = {"output_dir": str(output_dir), "start_id": start_id}
    if ranks.rank() == 0 and known.get(name) != entry:
        _OUTPUTS.write(remote / FOLDER / "outputs.json", known | {name: entry})
    return remote / name


def _choose(known: dict[str, dict[str, str]], start_id: str, remote: Path, output_dir: Path) -> str:
    paths = {name: Path(entry["output_dir"]) for name, entry in known.items()}
    if same := [name for name, path in paths.items() if path == output_dir]:
        return same[0]
    if _ROOT not in known:
        return _ROOT
    if known[_ROOT]["start_id"] == start_id:
        return subfolder_for(output_dir, paths[_ROOT]).as_posix()

    def shared_ending(name: str) -> int:
        pairs = zip(reversed(paths[name].parts), reversed(output_dir.parts), strict=False)
        return next((count for count, (ours, theirs) in enumerate(pairs) if ours != theirs), 0)

    # The folder above may be another at each start, as a scheduler's scratch folder is.
    endings = {name: shared_ending(name) for name in known if known[name]["start_id"] != start_id}
    moved = [name for name, length in endings.items() if length == max(endings.values()) > 0]
    if len(moved) == 1:
        return moved[0]
    if sibling := next((paths[name] for name in known if name not in endings), None):
        return subfolder_for(output_dir, sibling).as_posix()
    raise TrainerError(
        remote,
        f"it has the copies of {paths[_ROOT]}, and {output_dir} may or may not be the same run",
        f"To continue that run, use an output_dir named {paths[_ROOT].name!r}, in any folder. For "
        "another run, use another --remote",
    )
