"""YAML and JSON."""

import pytest

from tests.legacy_migration.checker.marks import OLD_ENGINE, assert_marks

SAMPLES = {
    "kubernetes.yaml": """
        kind: ConfigMap
        data:
          @FLAG: "False"  <- executor-flag
        ---
        kind: Job
        spec:
          containers:
            - env:
                # - name: @FLAG
                - name: @FLAG  <- executor-flag
                  value: "False"
                - {value: "1", name: @FLAG}  <- executor-flag?
              command: [bash, -c, "@INERT=0 python train.py"]  <- removed-flag?
              args:
                - --pipeline_schedule_mode  <- stream-schedule
                - stream
              description: once @FLAG=False
    """,
    "compose.yml": """
        x-old: &old
          @FLAG: False  <- executor-flag
        services:
          a: {environment: *old}
          b:
            environment:
              <<: *old
          c:
            environment:
              - @FLAG=0  <- executor-flag
            command: >
              python train.py
              -o Distributed.pipeline.schedule_mode=stream  <- stream-schedule
    """,
    "platform.yaml": """
        docker_command: @FLAG=False python train.py  <- executor-flag
        envs: A=1,@FLAG=False  <- executor-flag
        extra:
          - key: @FLAG  <- executor-flag?
        release_notes:
          - @FLAG=False is slower
    """,
    "workflow.yaml": """
        on: push
        steps:
          - run: |
              # export @FLAG=False
              export @FLAG=False  <- executor-flag
              echo ${{ github.sha }}
    """,
    "anchored.yaml": """
        modes: [&mode stream]
        Distributed:
          pipeline:
            schedule_mode: *mode  <- stream-schedule
    """,
    "helm.yaml": """
        {{- if .Values.old }}
        env:
          {% for name in names %}
          - name: {{ name }}
          {% endfor %}
          - name: @FLAG  <- executor-flag
            value: {{ .Values.choice | quote }}
        {{- end }}
    """,
    "tabs.yaml": "env:\n\t@FLAG:\tFalse  <- executor-flag\n",
    "mixed.yaml": "Engine:\n\ta:\xa01\n  b:\t2\n\tmax_steps: 5  <- changed-meaning?\nGlobal: {}\n",
    "fleetx.yaml": """
        Global:
          seed: 1024  <- changed-meaning?
          local_batch_size: 8
          micro_batch_size: 2  <- changed-meaning?
          flags:
            FLAGS_cpu_deterministic: True  <- removed-flag
        Engine:
          max_steps: 500  <- changed-meaning?
          use_new_executor: False  <- use-new-executor?
        Quantization:
          enable: True  <- unsupported-option?
        Tuning:
          enable: False
    """,
    "others.yaml": """
        Global: {seed: 1, epochs: 3}
        use_new_executor: true
        fleet_opt: 1
        video: {schedule_mode: stream}
    """,
    "launch.json": r"""
        {
          // "@FLAG": "False",
          "configurations": [{
            "env": {"@FLAG": "False",},  <- executor-flag
            "args": ["-o", "Distributed.pipeline.schedule_mode=stream"],  <- stream-schedule
            "script": "cd x\n@INERT=0 python train.py",  <- removed-flag?
            "comment": "@FLAG=False"
          }]
        }
    """,
    "floats.json": '{"Global": {"local_batch_size": 8.0, "micro_batch_size": 2.0}}  <- changed-meaning?',
    "arguments.json": """
        {"pipeline_parallel_degree": 2, "url": "http://x/*",
         "pipeline_schedule_mode": "stream"}  <- stream-schedule
    """,
}


@pytest.mark.parametrize("name", SAMPLES)
def test_findings(repo, name):
    assert_marks(repo, {name: SAMPLES[name]})


BASE = "Global:\n  local_batch_size: 8\n  micro_batch_size: 8\n"


def test_values_meet_across_bases(repo):
    files = {"base.yaml": BASE, "gpt/middle.yaml": "_base_: ../base.yaml"}
    files["gpt/merged.yaml"] = "_base_: ./middle.yaml\nGlobal:\n  micro_batch_size: 2  <- changed-meaning?"
    files["gpt/replaced.yaml"] = "_base_: middle.yaml\nGlobal:\n  _inherited_: False\n  micro_batch_size: 2"
    assert_marks(repo, files)


def test_an_inherited_value_is_found_once_and_where_it_is_written(repo):
    repo.write({"base.yaml": "Distributed:\n  pipeline:\n    schedule_mode: stream\n"})
    repo.write({"a.yaml": "_base_: base.yaml", "b.yaml": "_base_: base.yaml"})
    repo.write({"c.yaml": "_base_: base.yaml\nDistributed: {pipeline: {schedule_mode: 1F1B}}"})
    assert repo.locations() == repo.locations("a.yaml") == ["base.yaml:3 stream-schedule"]
    assert repo.locations("c.yaml") == []


def test_a_value_keeps_its_meaning_once_the_engines_have_moved(repo):
    repo.write({"gpt.yaml": BASE + "  seed: 1\n", "train.py": OLD_ENGINE})
    assert repo.locations() == ["gpt.yaml:4 changed-meaning", "train.py:2 auto-engine"]
    assert repo.fix().status == 0


def test_layers_that_recompute_spares(repo):
    files = {
        "job.py": "from legacy_migration.runtime import Engine\nEngine(m)",
        "base.yaml": "Global: {}\nEngine: {}\nModel: {use_recompute: True, no_recompute_layers: []}",
        "a.yaml": "_base_: base.yaml\nModel: {no_recompute_layers: [0]}  <- unsupported-option?",
        "b.yaml": "_base_: base.yaml\nModel: {no_recompute_layers: [0], use_recompute: False}",
        "a.sh": "python job.py -c base.yaml -o Model.no_recompute_layers=[1,2]  <- unsupported-option?",
    }
    assert_marks(repo, files)
