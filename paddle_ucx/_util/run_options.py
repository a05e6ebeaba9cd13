"""What `paddle-ucx run` and the Python processes of its command tell each other."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

# A temporary folder, in which a process leaves the empty files `<mark>.<pid>`. The start-up hook and
# paddle_ucx.pth have these names too, since they must not import the package.
FOLDER_VARIABLE = "PADDLE_UCX_RUN"
HOOKED, TRAINING = "hooked", "training"

_OPTIONS_VARIABLE = "PADDLE_UCX_RUN_OPTIONS"


class RunOptions(NamedTuple):
    """The arguments for `attach`, and what tells one start of the command from the next."""

    start_id: str = ""
    background: bool = False
    allow: Sequence[str] = ()
    reseed: int | None = None
    remote: str | None = None

    def as_environment(self) -> dict[str, str]:
        return {_OPTIONS_VARIABLE: json.dumps(self._asdict())}

    @classmethod
    def from_environment(cls) -> "RunOptions":
        return cls(**json.loads(os.environ.get(_OPTIONS_VARIABLE, "{}")))
