"""`from_pretrained` of a model whose cut is not that of the pipeline that saved the folder."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from paddle_ucx._util import patching
from paddle_ucx.checkpoint.formats import stage_pickles
from paddle_ucx.checkpoint.formats.part_names import STAGE_PICKLE

_MODULES = "paddlenlp.transformers.model_utils", "paddleformers.transformers.model_utils"


@contextmanager
def reading_all_stages() -> Iterator[None]:
    """For the folders that a library has saved alone, which have no index."""
    with ExitStack() as patches:
        for module in filter(None, map(sys.modules.get, _MODULES)):
            patches.enter_context(patching.wrapped(module.PretrainedModel, _resolve_model_file_path=_resolve))
        yield


def _resolve(resolve: Callable[..., Any], name_or_path: object, *arguments: Any, **named: Any) -> Any:
    """Returns the chosen file, all files, what each holds, and whether there are several."""
    file, _, _, is_sharded = resolved = resolve(name_or_path, *arguments, **named)
    match = STAGE_PICKLE.fullmatch(Path(file or "").name)
    if not match or is_sharded or Path(file) == Path(str(name_or_path)):
        return resolved
    files = stage_pickles.by_tensor_parallel_rank(Path(file).parent)[match["tp"]]
    keys = stage_pickles.keys_in(files)
    contents = {"all_checkpoint_keys": sorted(set().union(*keys.values())), "file_map": keys}
    return file, list(map(str, files)), contents, True
