"""No output has a value other than the finding's. All secrets here are made up."""

import subprocess

import pytest

from tests.legacy_migration.checker.marks import INERT, OLD_ENGINE, sides, tidy
from tests.legacy_migration.checker.test_diffs import TOOLS
from tests.legacy_migration.checker.test_fixing import CHANGES

SECRETS = {
    "prefix.sh": "A=hunter @INERT=1 python train.py --token hunter  # hunter2\n",
    "empty.sh": "@INERT= hunter\n@FLAG=$(cat hunter)\necho ${@FLAG:-hunter}\n",
    "around.sh": "# export A=hunter\nexport @INERT=1\nlogin hunter\n",
    "comment.sh": "export @INERT=1  # the password is hunter\nb\n",
    "word.sh": "export @INERT=1  # hunter\n",
    "below.env": "@INERT=1\n# correct hunter battery\n",
    "hash.env": "@INERT=1\nA=1#hunter\n",
    "hash.json": '{"env": {\n"@INERT": "1",\n"A": "1#hunter"\n}}',
    "value.env": "@INERT=sk-hunter\n",
    "value.dockerfile": "FROM a\nENV @INERT hunter\n",
    "value.yaml": "paddle: {use_new_executor: hunter}\n",
    "repeated.sh": 'A="@INERT=hunter" @INERT=1 a  # @INERT=hunter\n',
    "user.sh": "curl -u @FLAG:hunter\n",
    "pair.py": 'import paddle.fluid as fluid\nA = ("bob", "hunter")\n',
    "short.py": 'import paddle.fluid as fluid\nRedis(pw="hunter")\n',
    "options.sh": "python a.py -o A.b=hunter -o Engine.max_steps=5 --pipeline_schedule_mode stream hunter\n",
    "command.sh": "A=hunter python -c 'import paddle.fluid; hunter'\n",
    "job.slurm": "#SBATCH --export=A=hunter,@FLAG=0,B=hunter\n",
    "carriage.env": "A=hunter\r@INERT=1\rB=hunter\r",
    "wide.env": f"A=hunter\n{INERT}=1\nB=hunter\n".encode("utf-16"),
    "lines.env": 'A="hunter\nhunter="\n@INERT=1\nhunter=1\n',
    "Dockerfile": "FROM hunter\nENV A=hunter @INERT=1 \\\n  B=hunter\n",
    "a.cmake": 'set_tests_properties(a PROPERTIES ENVIRONMENT "A=hunter;@INERT=1;B=hunter")\n',
    "Makefile": "a:\n\tA=hunter @FLAG=0 B=hunter a\n",
    "a.toml": 'env = {a = "hunter", @FLAG = "0", b = "hunter"}\n',
    "a.json": '{"env": {"a": "hunter", "@INERT": "1", "b": "hunter"}}',
    "comma.json": '{"env": {\n"a": "hunter",\n"@INERT": "1"\n}, "b": "hunter"}',
    "a.yaml": "env:\n- name: A\n  value: hunter\n- name: @INERT\n  value: '1'\n- {name: B, value: hunter}\n",
    "child.yaml": "_base_: flow.yaml\n",
    "flow.yaml": "Global: {a: hunter, seed: 1, b: hunter}\nEngine: {}\n",
    "update.py": 'import os\nos.environ.update({"A": "hunter", "@INERT": "1"})  # hunter\n',
    "lines.py": 'import os\nos.environ.update({\n  "A": "hunter",\n  "@INERT": "1",\n  "B": "hunter",\n})\n',
    "launch.py": 'import os\nos.system(f"A=hunter @FLAG=0 python {a} --key hunter")\n',
    "text.py": 'run("""\nA=hunter @FLAG=0 python a.py hunter\n""")\n',
    "context.py": 'A = "hunter"\nimport paddle.fluid as fluid\nB = "hunter"\n',
    "argument.py": 'import paddle.fluid as fluid\nstart("hunter42")\n',
    "call.py": OLD_ENGINE.replace("optimizer", "token='hunter'"),
    "broken.py": 'A = "hunter\n',
    "broken.sh": "A=hunter @FLAG=0 )\n",
    "broken.env": 'A="hunter\n',
    "broken.json": '{"a": hunter}',
    "broken.dockerfile": "hunter A=hunter\n",
    "alias.yaml": "a: *hunter\n",
    "tag.yaml": "a: !hunter!b c\n",
    "escape.yaml": 'a: "hunter\\q"\n',
    "url.yaml": "_base_: https://host.invalid/a.yaml?token=hunter\n",
}


@pytest.mark.parametrize(
    "command", ["check", "check --format json", "check --format sarif", "fix --diff", "fix"]
)
def test_no_secret_is_printed(repo, command):
    done = repo.write(SECRETS).run(*command.split())
    assert done.status == 1
    assert "hunter" not in done.out + done.err


@pytest.mark.parametrize("name", SECRETS)
def test_no_secret_is_printed_when_the_file_is_alone(repo, name):
    """Then no other file's use of a flag keeps its fix back."""
    done = repo.write({name: SECRETS[name]}).run("fix", "--diff")
    assert "hunter" not in done.out + done.err
    assert done.status == 1


@pytest.mark.parametrize("secret", ["@INERT=4711", "DB_PASSWORD=true", "PIN=1"])
def test_a_short_secret_is_not_printed(repo, secret):
    repo.write({".env": f"FLAGS_use_new_executor=1\n{secret}\n"})
    assert tidy(secret) not in repo.run("check").out + repo.run("fix", "--diff").out


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("prefix.sh", f"{INERT}=1"),
        ("value.env", INERT),
        ("flow.yaml", "seed: 1"),
        ("a.json", f'"{INERT}": "1"'),
        ("update.py", f'os.environ.update({{<hidden>: <hidden>, "{INERT}": "1"}})  <hidden>'),
    ],
)
def test_the_setting_is_shown(repo, name, shown):
    assert repo.write({name: SECRETS[name]}).run("check").out.split("\n")[1].strip() == shown


def patched(command, patch):
    return subprocess.run(command, input=patch.encode(), capture_output=True, timeout=60).returncode == 0


@pytest.mark.parametrize("command", [TOOLS["patch"], [*TOOLS["git"], "--unidiff-zero"]])
def test_a_diff_without_its_secret_context_applies(repo, command):
    files = {name: SECRETS[name] for name in ("around.sh", "lines.env", "a.yaml", "lines.py", "context.py")}
    files["start.env"] = "@INERT=1\nA=hunter\nB=1\nC=1\n@INERT=1\nD=1\nE=hunter\n@INERT=1\n"
    files |= {
        name: next(sides(CHANGES[name])) for name in ("imports.py", "taken.py", "job.yaml", "launch.json")
    }
    done = repo.write(files).run("fix", "--diff")
    assert "git apply needs --unidiff-zero" in done.err
    repo.run("fix")
    fixed = repo.contents()
    repo.write(files)
    assert patched(command, done.out)
    assert repo.contents() == fixed


@pytest.mark.parametrize("command", [[*TOOLS["patch"], "--reject-file=-"], TOOLS["git"]])
def test_a_diff_with_a_hidden_change_says_so_and_does_not_apply(repo, command):
    done = repo.write({"Dockerfile": SECRETS["Dockerfile"]}).run("fix", "--diff")
    assert f"-<hidden> {INERT}=1 <hidden>\n" in done.out
    assert "--show-values" in done.err
    assert not patched(command, done.out)
    assert patched(command, repo.run("fix", "--diff", "--show-values").out)
    assert repo.read("Dockerfile") == "FROM hunter\nENV A=hunter B=hunter\n"
