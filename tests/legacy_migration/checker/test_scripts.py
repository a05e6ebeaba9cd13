"""Shell scripts, .env files, Dockerfiles and CMake."""

import pytest

from tests.legacy_migration.checker.marks import assert_marks

SAMPLES = {
    "run.sh": r"""
        #!/bin/bash
        export @FLAG=True  # as the benchmark has it  <- executor-flag?
        # export @FLAG=False
        function train() {
            export A=1 @FLAG="False"  <- executor-flag
            CUDA_VISIBLE_DEVICES=0 \
                @FLAG=0 \  <- executor-flag
                python -m paddle.distributed.launch --devices 0,1 train.py \
                -o Distributed.pipeline.schedule_mode=stream \  <- stream-schedule
                -o Distributed.pp_degree=2
        }
        arguments=(--pipeline_schedule_mode stream --steps 3)  <- stream-schedule
        case $1 in
            old) export "@FLAG=False";;  <- executor-flag
            *) env -i @INERT=0 python train.py;;  <- removed-flag?
        esac
        echo "@FLAG=False is what we used"
        unset @FLAG
        [ "$@FLAG" = False ] && echo old  <- executor-flag?
        bash -c "@FLAG=$2 python train.py"  <- executor-flag
        docker run -e @FLAG=False image  <- executor-flag
        mpirun -x FLAGS_enable_pir_api=0 python train.py  <- pir-disabled?
        export FLAGS_new_executor_serial_run=1 USE_NEW_EXECUTOR=1 MY_@FLAG=0
        python train.py --schedule_mode=1F1B
        ssh worker <<EOF
        export @FLAG=False  <- executor-flag
        EOF
        : <<'COMMENT'
        export @FLAG=False
        COMMENT
    """,
    "job.slurm": """
        #!/bin/bash
        #SBATCH --export=ALL,@FLAG=False  <- executor-flag
        ##SBATCH --export=@FLAG=False
        #SBATCH --nodes=2  # not @FLAG=False
        srun --export=ALL,@INERT=1 python train.py  <- removed-flag?
    """,
    "launch": """
        #!/usr/bin/env sh
        @FLAG=False; export @FLAG  <- executor-flag executor-flag?
    """,
    "other forms.sh": """
        #BSUB -env "@FLAG=False"  <- executor-flag
        pipeline_schedule_mode="stream"  <- stream-schedule
        variables=(A=1 @FLAG=False)  <- executor-flag
        docker build --build-arg @FLAG=False .  <- executor-flag
        cd && echo "export @FLAG=False" >> .bashrc  <- executor-flag
        echo "@FLAG=False" >> train.log
        python -c "import paddle.fluid as fluid"  <- fluid
        # python -c "import paddle.fluid as fluid"
        python - <<EOF
        import os; os.environ["@FLAG"] = "False"  <- executor-flag
        EOF
        cat <<EOF
        For the old executor, set @FLAG=False
        EOF
    """,
    "Makefile": """
        # export @FLAG=False
        export @FLAG := False  <- executor-flag
        export @FLAG ?= True  <- executor-flag?
        \t@echo "@FLAG=False is slower"
    """,
    "tox.ini": """
        ; @FLAG = False
        setenv = @FLAG = False  <- executor-flag
    """,
    ".env": """
        # @FLAG=False
        NOTE="once @FLAG=False"
        export @FLAG='False'  <- executor-flag
        @INERT=1 # faster  <- removed-flag?
    """,
    "Dockerfile": r"""
        FROM paddle
        # ENV @FLAG=False
        ENV A=1 \
            @FLAG=False  <- executor-flag
        ENV @INERT 1  <- removed-flag?
        ARG @FLAG=0  <- executor-flag
        LABEL note="@FLAG=False"
        RUN pip install x && \
            # it isn't @FLAG=1
            @FLAG=False python warm.py  <- executor-flag
        CMD ["env", "@FLAG=False", "python", "train.py"]  <- executor-flag
    """,
    "CMakeLists.txt": """
        # set(ENV{@FLAG} False)
        #[[ @FLAG=False ]]
        set_tests_properties(
          test_old
          PROPERTIES ENVIRONMENT
                     "A=1;@FLAG=False"  <- executor-flag
                     TIMEOUT 60)
        py_test_modules(old MODULES old ENVS @INERT=0)  <- removed-flag?
        set(ENV{@FLAG} False)  <- executor-flag
        message(STATUS "@FLAG=False")
    """,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_findings(repo, name):
    assert_marks(repo, {name: SAMPLES[name]})


def test_overrides_are_read_over_the_config_that_the_command_names(repo):
    config = "Global:\n  local_batch_size: 4\n  micro_batch_size: 4\nEngine:\n  max_steps: -1\n"
    script = r"""
        python tools/auto.py -c configs/gpt.yaml -o Global.micro_batch_size=4
        python tools/auto.py -c configs/gpt.yaml \
            -o Global.micro_batch_size=2 \  <- changed-meaning?
            -o Engine.max_steps=100 \  <- changed-meaning?
            -o Global.flags.FLAGS_prim_enabled=True  <- removed-flag
    """
    assert_marks(repo, {"configs/gpt.yaml": config, "scripts/run.sh": script})


def test_a_valid_form_that_the_grammar_lacks(repo):
    rare = "for name do :; done\nlvs -S name=~\\(old$\\)\n"
    assert repo.write({"a.sh": rare}).locations() == []
    repo.write({"a.sh": rare + "python train.py -o Engine.max_steps=3\n"})
    assert repo.locations() == ["a.sh:2 unchecked-file", "a.sh:3 changed-meaning"]


def test_a_default_sets_the_flag_and_a_here_document_may_be_python(repo):
    script = """
        : "${@FLAG:=False}"  <- executor-flag
        python - <<EOF
        import paddle.fluid as fluid  <- fluid
        EOF
        cat <<EOF
        import paddle.fluid
        EOF
    """
    assert_marks(repo, {"a.sh": script})
