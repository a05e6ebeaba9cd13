"""`paddle-ucx run` as a parent of processes. tests/integrations/test_run.py has it with trainers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.processes import ROOT, environment, free_port, python

RUN = [sys.executable, "-m", "paddle_ucx", "run"]
PTH = ROOT / "paddle_ucx" / "integrations" / "startup" / "paddle_ucx.pth"


def run(*words, cwd, status=0, env=None, **options):
    done = subprocess.run(
        [*RUN, *map(str, words)],
        cwd=cwd,
        env=environment(env),
        capture_output=True,
        text=True,
        timeout=120,
        **options,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextmanager
def started(*words, cwd):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        [*RUN, *map(str, words)], cwd=cwd, env=environment(), text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def line_with(process, text):
    return next(line for line in process.stdout if text in line)


@pytest.mark.parametrize("words", [["job.py"], [sys.executable, "job.py"], ["job.sh"], ["--", "job.py"]])
def test_arguments_input_and_status_pass_through(tmp_path, words):
    (tmp_path / "job.py").write_text("import json, sys; print(json.dumps([*sys.argv[1:], input()])); exit(7)")
    (tmp_path / "job.sh").write_text(f'[[ 1 ]] && "{sys.executable}" job.py "$@"')
    arguments = ["--json", "--help", "--", "--allow", "a b", "$HOME", "", "--back"]
    done = run("--reseed", "-1", *words, *arguments, cwd=tmp_path, status=7, input="typed\n")
    assert (json.loads(done.stdout), done.stderr) == ([*arguments, "typed"], "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "there is no command"),
        (["absent.py"], "absent.py: there is no such script or program"),
        (["--allow", "all", "true"], "'all' is unknown"),
        (["--json", "true"], "unrecognized arguments: --json"),
    ],
)
def test_bad_input_is_explained(tmp_path, words, message):
    assert message in run(*words, cwd=tmp_path, status=2).stderr


def test_a_killed_command_has_the_status_that_a_shell_gives(tmp_path):
    run("sh", "-c", "kill -KILL $$", cwd=tmp_path, status=137)


def test_another_python_process_keeps_its_sitecustomize_and_imports_nothing_more(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("owner = 'user'")
    script = "import sys, sitecustomize; print(sitecustomize.owner, sys.path, 'paddle_ucx' in sys.modules)"
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    done = run(sys.executable, "-c", script, cwd=tmp_path, env=env)
    assert done.stdout == python("-c", script, env=env).stdout
    assert done.stdout.startswith("user")
    assert "no trainer of PaddleNLP or PaddleFormers has trained attached" in done.stderr


@pytest.fixture
def other_python(tmp_path):
    """An environment without paddle-ucx or Paddle, whose library is only a class."""
    venv.create(tmp_path / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": tmp_path / "env"}))
    (packages / "paddlenlp" / "trainer").mkdir(parents=True)
    (packages / "paddlenlp" / "__init__.py").write_text("from .trainer.trainer import Trainer")
    (packages / "paddlenlp" / "trainer" / "trainer.py").write_text("class Trainer:\n def train(self): pass")
    (tmp_path / "job.py").write_text("import paddlenlp; print('imported'); paddlenlp.Trainer().train()")
    return packages


def test_a_python_without_the_package_runs_but_does_not_train(tmp_path, other_python):
    done = run("sh", "-c", "PYTHONPATH=${PYTHONPATH%%:*} env/bin/python job.py", cwd=tmp_path, status=1)
    assert done.stdout == "imported\n"
    assert "the trainer cannot be attached" in done.stderr
    assert "No module named 'paddle_ucx'" in done.stderr


def test_an_installed_package_survives_a_replaced_pythonpath(tmp_path, other_python):
    (other_python / "a.pth").write_text(str(ROOT))
    shutil.copy(PTH, other_python)
    alone = subprocess.run(["env/bin/python", "job.py"], cwd=tmp_path, capture_output=True, timeout=60)
    assert (alone.returncode, alone.stderr) == (0, b"")
    done = run("env", "PYTHONPATH=/", "env/bin/python", "job.py", cwd=tmp_path, status=1)
    assert "the trainer cannot be attached" in done.stderr  # for want of Paddle


@pytest.mark.slow
def test_a_wheel_installs_the_pth_file(tmp_path):
    for name in "legacy_migration", "paddle_ucx":
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in "README.md", "pyproject.toml", "setup.cfg":
        shutil.copy(ROOT / name, tmp_path)
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        assert wheel.read(PTH.name) == PTH.read_bytes()


@pytest.mark.slow
def test_a_paddle_process_that_the_hook_has_missed_is_named(tmp_path):
    words = "env", "-u", "PADDLE_UCX_RUN", sys.executable, "-c", "import paddle; input()"
    with started(*words, cwd=tmp_path) as process:
        assert "import paddle; input()" in line_with(process, "is NOT attached")


COUNTING = """
import os, signal, sys
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))
signal.signal(signal.SIGUSR1, lambda *_: (signal.signal(2, signal.SIG_DFL), signal.raise_signal(2)))
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_c_arrives_once(tmp_path, send):
    with started(sys.executable, "-c", COUNTING, cwd=tmp_path) as process:
        line_with(process, "ready")
        send(process.pid, signal.SIGINT)
        line_with(process, "interrupted")
        process.send_signal(signal.SIGUSR1)  # passed on after any second SIGINT
        assert process.stdout.read() == ""
        assert process.wait() == -signal.SIGINT


# It stands for an attached trainer, whose save lasts until the test lets it end.
SAVING = """
import os, signal, time
open(f"{os.environ['PADDLE_UCX_RUN']}/training.{os.getpid()}", "w").close()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.write(1, f"ready: {os.getpid()} {os.getppid()}\\n".encode())
signal.sigwait([signal.SIGTERM])
print("saving", flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
open("saved", "w").close()
exit(143)
"""


def finish_saving(process, folder):
    line_with(process, "saving")
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    (folder / "go").touch()
    assert process.wait(60) == 143
    assert (folder / "saved").exists()


@pytest.mark.parametrize("target", ["run", "group", "all"])
def test_sigterm_reaches_a_trainer_behind_a_shell_and_run_outlives_its_save(tmp_path, target):
    (tmp_path / "job.py").write_text(SAVING)
    (tmp_path / "job.sh").write_text(f'setsid "{sys.executable}" job.py; touch next')
    with started("job.sh", cwd=tmp_path) as process:
        trainer, shell = map(int, line_with(process, "ready").split()[1:])
        for pid in {"run": [process.pid], "group": [-process.pid], "all": [shell, trainer, process.pid]}[
            target
        ]:
            os.kill(pid, signal.SIGTERM)
        finish_saving(process, tmp_path)
    assert not (tmp_path / "next").exists()


def test_the_reader_of_a_trainers_output_and_a_trap_are_spared_and_the_rest_is_ended(tmp_path):
    (tmp_path / "job.py").write_text(SAVING)
    script = f'trap "sleep 0.2 && touch trapped" TERM; sleep 600 & "{sys.executable}" job.py | tee log'
    with started("bash", "-c", script, cwd=tmp_path) as process:
        line_with(process, "ready")
        process.terminate()
        finish_saving(process, tmp_path)
    assert (tmp_path / "trapped").exists()


@pytest.mark.slow
def test_launch_is_not_hurried_by_getting_sigterm_from_the_scheduler_and_from_us(tmp_path):
    (tmp_path / "job.py").write_text(SAVING)
    address = "--master", f"127.0.0.1:{free_port()}", "--host", "127.0.0.1", "--nproc_per_node", 1
    with started(
        sys.executable, "-m", "paddle.distributed.launch", *address, "job.py", cwd=tmp_path
    ) as process:
        launch = int(line_with(process, "ready:").split()[-1])
        os.kill(launch, signal.SIGTERM)
        line_with(process, "Terminating with signal")
        process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(13)  # a second signal would have it kill the rank after 10 s
        (tmp_path / "go").touch()
        assert process.wait(60) == 143
    assert (tmp_path / "saved").exists()
