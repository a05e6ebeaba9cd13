"""The parts of a checkpoint, and the names of their files in each format. Nothing here opens a file."""

import re
from typing import Literal

PARTS = ("model", "optimizer", "master_weights", "peft_model")
# The tensors of other objects. They lie in a subfolder, since PaddleFormers opens every file beside a model.
STATE_PART = "ucx_state"
# The subfolders of a trainer's flex_checkpoint.
FLEX_FOLDERS = {"model": "model_state", "optimizer": "optimizer_state", "master_weights": "master_weight"}
FLEX_DATA = re.compile(r"\d{1,9}_(?P<id>\d{1,20})\.(distcp|safetensors)")
FLEX_METADATA = re.compile(r"(?P<id>\d{1,20})\.metadata")

Format = Literal["safetensors", "flex", "pickle"]

_PART = re.compile(rf"({'|'.join(PARTS)})[.-]")
RANK = re.compile(r"(tp|pp|shard|moe_sharding|moe)(\d+)")
_UNMERGED = re.compile(rf"\w+\.(?:{RANK.pattern}_?)+\.safetensors")
_NUMBERED = re.compile(r"\w+-\d+-of-\d+\.safetensors")
_PICKLE_STEMS = {
    "model": "model_state",
    "optimizer": "optimizer",
    "master_weights": "master_weights",
    "peft_model": "peft_model|(?:lora|prefix|vera|lokr)_model_state",
}
PICKLE = re.compile(r".*\.(pdparams|pdopt)(?P<index>\.(.+\.)?index\.(.+\.)?json)?")
PICKLE_PART = re.compile(
    "(?:" + "|".join(f"(?P<{part}>{stem})" for part, stem in _PICKLE_STEMS.items()) + ")[.-]"
)
STANDARD_PICKLE = re.compile(
    rf"\w+(\.({RANK.pattern}_?)+)?(?P<number>-\d+-of-\d+)?\.(pdparams|pdopt)(?P<index>\.index\.json)?"
)
STAGE_PICKLE = re.compile(r"model_state\.((?P<tp>tp\d+)_)?pp\d+\.pdparams")


def part_of(name: str) -> str | None:
    match = _PART.match(name)
    return match[1] if match else None


def trainers_format(names: list[str]) -> Format | None:
    """That of a checkpoint's training state. Weights in another are someone's export."""
    flex = {name.partition("/")[0] for name in names if "/" in name}
    is_trainers = any(name.startswith("trainer_state.") for name in names)
    if FLEX_FOLDERS["optimizer"] in flex or (is_trainers and FLEX_FOLDERS["model"] in flex):
        return "flex"
    if "optimizer" in parts_among(names):
        return "safetensors"
    if any(pickled_part(name) == "optimizer" for name in names):
        return "pickle"
    return "safetensors" if is_trainers and index_name("model") in names else None


def has_safetensors(part: str, names: list[str]) -> bool:
    return any(part_of(name) == part and name.endswith(".safetensors") for name in names)


def pickled_part(name: str) -> str | None:
    """For the names that a library's loader opens."""
    match = PICKLE_PART.match(name)
    return match.lastgroup if match and STANDARD_PICKLE.fullmatch(name) else None


def flex_files(names: list[str], subfolder: str = "") -> list[str]:
    prefix = subfolder and f"{subfolder}/"
    inner = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    flex = [name for name in inner if FLEX_DATA.fullmatch(name) or FLEX_METADATA.fullmatch(name)]
    # Without metadata, a file such as 2024_01.safetensors is anybody's.
    return flex if subfolder or not all(name.endswith(".safetensors") for name in flex) else []


def flex_id(name: str) -> str:
    return name.partition(".")[0].rpartition("_")[2]


def index_name(part: str) -> str:
    return f"{part}.safetensors.index.json"


def is_index(name: str) -> bool:
    """Under any name. The libraries put a variant, such as fp16, before or after `.safetensors.index`."""
    return bool(re.fullmatch(r"[^.].*\.safetensors\.(.+\.)?index\.(.+\.)?json", name))


def rank_file_name(part: str, rank: int) -> str:
    """For shards, and for tensors that differ between ranks. No index lists such a file."""
    return f"{part}{'/' if part == STATE_PART else '.'}rank{rank:05}.safetensors"


def is_rank_file(name: str, part: str) -> bool:
    return bool(re.fullmatch(rf"{part}\.rank\d+\.safetensors", name))


def is_unindexed_file(name: str, part: str) -> bool:
    return name == f"{part}.safetensors" or (name.startswith(f"{part}.") and bool(_UNMERGED.fullmatch(name)))


def _is_numbered_file(name: str, part: str) -> bool:
    return name.startswith(f"{part}-") and bool(_NUMBERED.fullmatch(name))


def is_part_file(name: str) -> bool:
    """Whether the name is one that a checkpoint's index or tensor file has."""
    part, name = part_of(name), re.sub(r"_shard_\d+$", "", name)
    return part is not None and part in parts_among([name])


def parts_among(names: list[str]) -> list[str]:
    """Those in safetensors. `stored_parts` knows every format."""
    return [
        part
        for part in PARTS
        if index_name(part) in names
        or any(
            test(name, part)
            for name in names
            for test in (is_unindexed_file, _is_numbered_file, is_rank_file)
        )
    ]
