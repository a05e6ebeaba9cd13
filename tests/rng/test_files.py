"""Our RNG files, and those of PaddleNLP and PaddleFormers."""

import json
import os
import pickle
import random
import resource
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

import paddle_ucx as ucx
from paddle_ucx.rng import directory, upstream_files
from tests.rng.drawing import draws
from tests.samples import UPSTREAM

VERSION_1 = UPSTREAM.parent / "rng" / "v1"


def test_format_version_1_still_gives_its_recorded_draws():
    ucx.rng.load(VERSION_1)
    assert [draws(), draws()] == json.loads((VERSION_1 / "next_draws.json").read_text())


def test_the_sample_with_the_optional_fields_still_loads_and_names_its_operator(caplog):
    sample = VERSION_1.with_name("optional")
    ucx.rng.load(sample)
    assert draws() == json.loads((sample / "next_draws.json").read_text())
    assert "cannot be exact: the job has used class_center_sample," in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_reformatted_loads(tmp_path, encoding):
    path, expected = ucx.rng.save(tmp_path / "新" / "folder"), draws()
    path.write_text(
        json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), encoding, newline="\r\n"
    )
    ucx.rng.load(str(path.parent))
    assert draws() == expected


@settings(max_examples=60)
@given(st.data())
def test_a_flipped_bit_or_a_cut_is_refused(tmp_path, data):
    content = bytearray((VERSION_1 / "ucx_rng_0.json").read_bytes())
    position = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[position:]
    else:
        content[position] ^= 1 << data.draw(st.integers(0, 4))
    (tmp_path / "ucx_rng_0.json").write_bytes(content)
    with pytest.raises(ucx.RngError, match=r"ucx_rng_0\.json: it (is damaged|has format version)"):
        ucx.rng.load(tmp_path)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "ucx_rng_0.json").write_text('{"format": "paddle-ucx-rng", "version": 2}')
    with pytest.raises(ucx.RngError, match="Upgrade paddle-ucx"):
        ucx.rng.load(tmp_path)


@pytest.mark.parametrize("name", ["ucx_rng_0.json", "rng_state.pth"])
def test_an_oversized_file_is_not_read(tmp_path, name):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 50 << 30)
    with pytest.raises(ucx.RngError, match="at most"):
        ucx.rng.load(tmp_path)


def test_a_failed_save_leaves_the_earlier_file_intact(tmp_path):
    path = ucx.rng.save(tmp_path)
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    draws()
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(ucx.RngError, match="writing failed"):
            ucx.rng.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], earlier)


def test_a_folder_without_state_says_so(tmp_path):
    with pytest.raises(ucx.RngError, match="missing: the folder has no RNG files"):
        ucx.rng.load(tmp_path)


@pytest.mark.parametrize("call", [ucx.rng.save, ucx.rng.load])
@pytest.mark.parametrize(("path", "cause"), [(None, "is not a path"), ("hdfs://host/run", "URL")])
def test_what_is_not_a_folders_path_is_refused(call, path, cause):
    with pytest.raises(ucx.RngError, match=cause):
        call(path)


@pytest.fixture
def as_rank(monkeypatch):
    """What launch tells a rank."""

    def become(rank, world_size):
        monkeypatch.setenv("PADDLE_TRAINER_ID", str(rank))
        monkeypatch.setenv("PADDLE_TRAINERS_NUM", str(world_size))
        monkeypatch.setenv("PADDLE_CURRENT_ENDPOINT", f"127.0.0.1:{6170 + rank}")
        endpoints = ",".join(f"127.0.0.1:{6170 + other}" for other in range(world_size))
        monkeypatch.setenv("PADDLE_TRAINER_ENDPOINTS", endpoints)
        monkeypatch.setattr(paddle.distributed.parallel, "_global_parallel_env", None)  # its cache of those

    return become


def draws_by_pickle(path, rank):
    """The file is one of our samples, so Python's own unpickler may serve as the reference."""
    saved = pickle.loads(Path(path).read_bytes())
    saved = saved[rank] if isinstance(saved, list) else saved
    with ucx.rng.fork():
        random.setstate(saved["python"])
        np.random.set_state(saved["numpy"])
        paddle.set_rng_state([saved["cpu"]])
        get_rng_state_tracker().set_states_tracker(saved.get("hybrid_parallel_rng_state_tracker", {}))
        return draws()


def add_tensor_parallel_streams():
    for seed, name in enumerate(["model_parallel_rng", "global_seed", "local_seed"], 1):
        get_rng_state_tracker().add(name, seed)


@pytest.mark.parametrize(
    ("file", "rank", "world_size"),
    [
        ("nlp-base/rng_state.pth", 0, 1),
        ("nlp2-dp/rng_state_2.pth", 1, 2),
        ("nlp2-tp/rng_state_2.pth", 0, 2),
        ("nlp2-tp/rng_state_2.pth", 1, 2),
        ("pf-base/rng_state_0.pth", 0, 1),
        ("pf2-dp/rng_state_1.pth", 1, 2),
    ],
)
def test_trainers_files_give_their_ranks_draws(as_rank, file, rank, world_size):
    as_rank(rank, world_size)
    if "tp" in file:
        add_tensor_parallel_streams()
    expected = draws_by_pickle(UPSTREAM / file, rank)
    ucx.rng.load((UPSTREAM / file).parent)
    assert draws() == expected


def test_the_two_meanings_of_rng_state_2(as_rank, tmp_path):
    third_of_three = pickle.loads((UPSTREAM / "pf2-dp" / "rng_state_1.pth").read_bytes()) | {"world_size": 3}
    (tmp_path / "rng_state_2.pth").write_bytes(pickle.dumps(third_of_three, 4))
    as_rank(2, 3)
    expected = draws_by_pickle(tmp_path / "rng_state_2.pth", 2)
    ucx.rng.load(tmp_path)
    assert draws() == expected
    with pytest.raises(ucx.RngError, match="world size changed from 2 to 3"):
        ucx.rng.load(UPSTREAM / "nlp2-dp")
    as_rank(0, 2)
    with pytest.raises(ucx.RngError, match="world size changed from 3 to 2"):
        ucx.rng.load(tmp_path)


def test_a_trainers_file_shows_a_change_of_tensor_parallelism(as_rank):
    as_rank(0, 2)
    with pytest.raises(ucx.RngError, match="topology changed: it was saved with tensor"):
        ucx.rng.load(UPSTREAM / "nlp2-tp")
    add_tensor_parallel_streams()
    with pytest.raises(ucx.RngError, match="topology changed: it was saved without tensor"):
        ucx.rng.load(UPSTREAM / "nlp2-dp")


@pytest.mark.parametrize(
    ("seeds", "one_file", "fits"),
    [
        ("aabb", True, True),
        ("aabb", False, True),
        ("abab", True, False),
        ("abab", False, False),
        ("aaaa", True, False),
    ],
)
def test_a_trainers_seeds_show_who_was_in_a_tensor_parallel_group(tmp_path, seeds, one_file, fits):
    states = [
        {
            "world_size": 4,
            "hybrid_parallel_rng_state_tracker": {"global_seed": [paddle.seed(ord(seed)).get_state()]},
        }
        for seed in seeds
    ]
    for number, content in [(4, states)] if one_file else enumerate(states):
        (tmp_path / f"rng_state_{number}.pth").write_bytes(pickle.dumps(content, 4))
    file = upstream_files.read(tmp_path / f"rng_state_{4 if one_file else 1}.pth")
    with (
        nullcontext()
        if fits
        else pytest.raises(ucx.RngError, match=r"ranks \[0, 1\] were not a tensor-parallel")
    ):
        file.require_same_group(1, [0, 1])


def test_a_rank_missing_from_a_trainers_files_is_named(as_rank, tmp_path):
    shutil.copy(UPSTREAM / "pf2-dp" / "rng_state_0.pth", tmp_path)
    as_rank(1, 2)
    with pytest.raises(ucx.RngError, match=r"rng_state_1\.pth: this rank's RNG file is missing"):
        ucx.rng.load(tmp_path)


def drop_out(rate):
    with get_rng_state_tracker().rng_state("local_seed"):
        return paddle.nn.functional.dropout(paddle.ones([64]), rate).tolist()


@pytest.mark.filterwarnings("error")
def test_a_stream_that_a_trainers_file_lacks_is_refused_at_its_first_draw():
    get_rng_state_tracker().add("local_seed", 5)
    known = ucx.rng.capture()
    assert ucx.rng.load(UPSTREAM / "nlp-base")
    paddle.rand([2])
    assert drop_out(0.0) == [1.0] * 64
    with ucx.rng.fork():
        ucx.rng.restore(known)
        assert 0.0 in drop_out(0.5)
    with pytest.raises(ucx.RngError, match=r"draws from the tracker's stream 'local_seed'.*reseed=SEED"):
        drop_out(0.5)


def test_with_a_seed_only_the_streams_that_a_trainers_file_lacks_start_anew():
    expected = draws_by_pickle(UPSTREAM / "nlp-base" / "rng_state.pth", 0)
    get_rng_state_tracker().add("local_seed", 5)
    masks = [drop_out(0.5)]
    for seed in 1, 1, 2:
        with pytest.warns(RuntimeWarning, match=f"'local_seed' are reseeded from {seed}"):
            ucx.rng.load(UPSTREAM / "nlp-base", reseed=seed)
        masks.append(drop_out(0.5))
        assert draws().items() >= expected.items()
    assert masks[0] != masks[1] == masks[2] != masks[3]


def test_a_stream_that_the_program_restores_by_itself_may_draw():
    tracker = get_rng_state_tracker()
    tracker.add("local_seed", 5)
    first = tracker.get_states_tracker()
    drop_out(0.5)
    saved, expected = tracker.get_states_tracker(), drop_out(0.5)
    tracker.set_states_tracker(first)
    ucx.rng.load(UPSTREAM / "nlp-base")
    tracker.set_states_tracker(saved)
    assert drop_out(0.5) == expected


def test_files_of_a_save_that_was_cut_short_are_not_mixed_with_older_ones(as_rank, monkeypatch, tmp_path):
    def run(rank, loads, saves):
        """As a new process."""
        as_rank(rank, 3)
        monkeypatch.setattr(directory, "_save_counts", {})
        assert not loads or ucx.rng.load(tmp_path)
        for _ in range(saves):
            ucx.rng.save(tmp_path)

    for rank in range(3):
        run(rank, False, 2)
    for rank in range(3):
        run(rank, True, 0)
    run(0, True, 1)
    for rank, neighbor in (0, 1), (2, 0):
        with pytest.raises(ucx.RngError, match=f"ranks {rank} and {neighbor} are of different saves"):
            run(rank, True, 0)
    for rank in range(3):
        run(rank, False, 1)
    for rank in range(3):
        run(rank, True, 0)


@pytest.mark.parametrize(("is_same", "is_later"), [(True, True), (False, False), (False, True)])
def test_our_file_does_not_hide_a_later_save_by_a_trainer(tmp_path, is_same, is_later):
    theirs = Path(shutil.copy(UPSTREAM / "nlp-base" / "rng_state.pth", tmp_path))
    ucx.rng.load(tmp_path)
    if not is_same:
        paddle.rand([1])
    ours, expected = ucx.rng.save(tmp_path), draws()
    os.utime(ours if is_later else theirs, (0, 0))
    if is_later and not is_same:
        with pytest.raises(ucx.RngError, match=r"ucx_rng_0\.json.*written later, and holds another state"):
            ucx.rng.load(tmp_path)
    else:
        ucx.rng.load(tmp_path)
        assert draws() == expected


def test_a_pickle_cannot_run_anything(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "rng_state.pth").write_bytes(pickle.dumps({"python": MakesAFolder()}))
    with pytest.raises(ucx.RngError, match=r"names posix\.mkdir, which no such file contains"):
        ucx.rng.load(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("content", [b"", pickle.dumps({}), pickle.dumps([1]), pickle.dumps({"cpu": 1})])
def test_a_damaged_file_of_a_trainer_is_named(tmp_path, content):
    (tmp_path / "rng_state.pth").write_bytes(content)
    with pytest.raises(ucx.RngError, match=r"rng_state\.pth: it is damaged"):
        ucx.rng.load(tmp_path)
