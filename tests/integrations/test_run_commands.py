"""Real commands under `paddle-ucx run`: sent SIGTERM and started again, they end as uninterrupted ones."""

import os
import sys
from functools import partial

import pytest

import paddle_ucx as ucx
from tests.integrations import pausing, unedited_job
from tests.integrations.runs import FORMERS
from tests.processes import free_port, launch_command

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
TARGETS = "run", "group", "all"


def assert_preemptions_cost_nothing(folder, command, steps, **options):
    """`command` gives the words for an output folder. Each of the steps has another target of the signal."""
    pausing.run(folder, *command("a"), **options)
    for step, target in zip(steps, TARGETS, strict=True):
        pausing.run(folder, *command("b"), pause_at=step, target=target, **options)
        assert int(ucx.latest(folder / "b").name.rpartition("-")[2]) in range(step, step + 3)
    last = ucx.latest(folder / "b").name
    assert f"Continuing the run from b/{last}" in pausing.run(folder, *command("b"), **options)
    files = [path.name for path in (folder / "a").glob("*.safetensors")]
    assert files
    for name in files:
        assert (folder / "a" / name).read_bytes() == (folder / "b" / name).read_bytes()


@pytest.mark.parametrize("options", [[], ["--background"]], ids=str)
def test_a_script(tmp_path, options):
    assert_preemptions_cost_nothing(tmp_path, lambda name: [*options, unedited_job.__file__, name], [1, 5, 9])


def on_two_ranks(script, name):
    return *launch_command(f"logs{free_port()}"), script, name


def test_launch_on_two_ranks(tmp_path):
    assert_preemptions_cost_nothing(
        tmp_path, partial(on_two_ranks, unedited_job.__file__), [1, 5, 9], ranks=2
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_url_and_a_new_disk_at_each_start(tmp_path, s3, ranks):
    def run(name, output, **options):
        (folder := tmp_path / name).mkdir()
        words = on_two_ranks(unedited_job.__file__, output) if ranks > 1 else [unedited_job.__file__, output]
        pausing.run(folder, "--background", *words, env={"TMPDIR": str(folder)}, ranks=ranks, **options)
        assert not (folder / "s3:").exists()

    run("uninterrupted", "output")
    run("first", f"{s3.url}/run", pause_at=5, target="group")
    assert int(ucx.latest(f"{s3.url}/run").rpartition("-")[2]) in range(5, 8)
    run("second", f"{s3.url}/run")
    [file] = (tmp_path / "uninterrupted" / "output").glob("*.safetensors")
    assert s3.read(f"run/{file.name}") == file.read_bytes()


PIPELINE = """
import sys
from tests.integrations import llama_job, pipelines, unedited_job
pipelines.start_fleet(**llama_job.PIPELINE)
trainer = llama_job.build(sys.argv[1], max_steps=14)
trainer.add_callback(unedited_job.Pause())
trainer.evaluate()
assert type(trainer.model_wrapped) is llama_job.DualPipeV
trainer.train()
trainer.save_model()
"""


@pytest.mark.skipif(not FORMERS, reason="the job is PaddleFormers'")
def test_a_pipeline_that_evaluates_first(tmp_path):
    (tmp_path / "job.py").write_text(PIPELINE)
    assert_preemptions_cost_nothing(tmp_path, partial(on_two_ranks, "job.py"), [1, 5, 9], ranks=2)


@pytest.mark.skipif(not FORMERS, reason="it is PaddleFormers' command")
def test_paddleformers_cli(tmp_path):
    from tests.integrations import cli_job

    cli_job.prepare(tmp_path)
    model_files = sorted(os.listdir(tmp_path / "model"))
    # The command gives launch the visible GPUs even on the CPU, and needs one.
    env = {"CUDA_VISIBLE_DEVICES": "0", "POD_IP": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    assert_preemptions_cost_nothing(
        tmp_path,
        lambda name: ["paddleformers-cli", "train", "x.yaml", f"output_dir={name}"],
        [3, 17, 25],
        env=env,
    )
    assert (
        sorted(os.listdir(tmp_path / "model")) == model_files
    )  # the library's loader would add its metadata
