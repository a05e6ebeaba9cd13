import pytest

from legacy_migration import api_changes
from tests.legacy_migration.api.calls import same
from tests.legacy_migration.checker.both_versions import NEW, OLD, printed
from tests.legacy_migration.checker.marks import assert_marks, sides, tidy

SAMPLES = {
    "moved": """
        import paddle
        import paddle.distributed as dist
        import paddle.nn.functional as F
        from paddle import nn
        nn.Dropout(0.5, 1)  <- moved-argument
        nn.Dropout(0.5), nn.Dropout(0.5, axis=1), nn.Dropout(*arguments)
        F.dropout(x, 0.5, None, True, "downscale_in_infer")  <- moved-argument
        F.dropout(x, 0.5, None, True, mode="downscale_in_infer")
        nn.Conv2D(3, 8, 3, 1, 1, 1, 1, "zeros")  <- moved-argument
        nn.Conv2D(3, 8, (3, 3), 1, [1, 1], 1, 1)
        dist.alltoall(sent, received)  <- moved-argument
        dist.alltoall(sent, out_tensor_list=received)  <- moved-argument
        dist.alltoall(in_tensor_list=sent, out_tensor_list=received)
        dist.stream.alltoall(received, sent)
        paddle.incubate.nn.FusedMultiTransformer(8, 2, 8).forward(a, b, c, d, e, f, g)  <- moved-argument?
    """,
    "written for Paddle 3": """
        import paddle
        import paddle.distributed as dist
        paddle.nn.Dropout(0.5, inplace), paddle.nn.Dropout(0.5, True, axis=1), paddle.round(x, decimals)
        paddle.nn.Dropout(0.5, False, 1, "upscale_in_train", None)
        dist.alltoall(out_tensor_list, in_tensor_list)
        dist.alltoall(outputs, inputs)  <- moved-argument?
        if paddle.__version__ >= "3":
            dist.alltoall(a, b)  <- moved-argument?
    """,
    "defaults": """
        import numpy as np
        import paddle
        from paddle.tensor.random import uniform as draw
        paddle.uniform([2])  <- changed-default
        draw([2], max=3)  <- changed-default
        paddle.uniform([2], "float32", 0), paddle.uniform([2], min=0), np.random.uniform(0, 1)
        paddle.uniform([2], **options)  <- changed-default?
        layer.weight.uniform_()  <- changed-default
        layer.weight.uniform_(-0.1, 0.1)
        paddle.nn.functional.interpolate(x, size), paddle.norm(x), paddle.var(x)
    """,
    "methods of unknown objects": """
        import paddle
        from tools import init
        init.uniform_(weight), array.round(2), array.sort(-1, "quicksort", None)
        x.cumprod(0, "float64")  <- moved-argument?
        paddle.ones([2]).cumprod(0, "float64")  <- moved-argument
    """,
    "beside PyTorch": "import paddle, torch\nweight.uniform_()  <- changed-default?",
    "without Paddle": "weight.uniform_()\nDropout(0.5, 1)",
    "subclasses": """
        from paddle import nn
        class Table(
            nn.Embedding
        ):
            def __init__(self, sparse):
                super().__init__(8, 4, None, sparse)  <- moved-argument
                super(Table, self).__init__(8, 4, None, sparse)  <- moved-argument
                nn.Embedding.__init__(self, 8, 4, None, sparse)  <- moved-argument
                nn.Embedding.__init__(self, 8, 4, None)
        class Columns(nn.Dropout):
            pass
        class Rows(Columns):
            pass
        Rows(0.5, 0)  <- moved-argument
        Table(8, 4, None, True)
    """,
    "results": """
        import paddle
        import paddle.distributed as dist
        paddle.vsplit(x, [1, 3])  <- changed-result
        paddle.vsplit(x, num_or_sections=2)  <- changed-result
        paddle.vsplit(x, 2)
        class Net(paddle.nn.Layer):
            def forward(self, hidden):
                dist.shard_tensor(hidden, mesh, placements)  <- changed-result?
                dist.shard_tensor(hidden, mesh, placements, stop_gradient=False)
                dist.shard_tensor(self.weight, mesh, placements)
    """,
    "keywords": """
        import paddle
        from paddle.nn.quant.lsq import FakeQuantActLSQPlus
        FakeQuantActLSQPlus(8, all_postive=True)  <- renamed-keyword
        paddle.device.Event(device="gpu")  <- renamed-keyword
        paddle.index_put_(x=x, indices=at, value=y)  <- renamed-keyword
        paddle.nn.Conv2D(3, 8, 3).forward(x=image)
    """,
}

FIXED = {
    "layout": """
         import paddle
        -paddle.nn.Dropout(0.5, (1), "upscale_in_train")
        +paddle.nn.Dropout(0.5, axis=(1), mode="upscale_in_train")
         paddle.nn.LayerNorm(
             (8),  # the width, (1, 2)
             1e-5,
             # not trained
        -    False,
        +    weight_attr=False,
             name="norm",
         )
        -x.uniform_()
        +x.uniform_(min=-1.0)
        -paddle.distributed.alltoall(inputs, outputs, group)
        +paddle.distributed.alltoall(in_tensor_list=inputs, out_tensor_list=outputs, group=group)
    """,
    "left to a person": """
         import paddle
         paddle.distributed.alltoall(outputs, inputs)
         paddle.distributed.alltoall(*lists)
         paddle.round(x, 2)
         paddle.uniform(*arguments)
         paddle.tensor.top_p_sampling(x, p)
        -paddle.uniform([2])
        +paddle.uniform([2], min=-1.0)
    """,
}

JOB = """
    import json
    import paddle
    import paddle.nn.functional as F
    from paddle import nn

    class Table(nn.Embedding):
        def __init__(self):
            super().__init__(2, 2, None, True, nn.initializer.Constant(3.0))

    def decayed():
        layer = nn.Linear(1, 1, nn.initializer.Constant(1.0), False)
        weights = layer.parameters()
        optimizer = paddle.optimizer.AdamW(0.1, 0.9, 0.999, 1e-8, weights, 0.5, None, lambda _: False)
        layer.weight.sum().backward()
        optimizer.step()
        return layer.weight

    def outcome(case):
        paddle.seed(1)
        try:
            return case().tolist()
        except Exception as error:
            return type(error).__name__

    ids, ones = paddle.to_tensor([0, 1]), lambda: paddle.ones([4, 8])
    cases = [
        lambda: paddle.uniform([4]),
        lambda: ones().uniform_(),
        lambda: Table()(ids),
        lambda: F.embedding(ids, ones() * 3, None, True),
        lambda: nn.Dropout(0.5, 1)(ones()).std(0).max(),
        lambda: F.dropout(ones(), 0.5, None, False, "downscale_in_infer"),
        lambda: nn.LayerNorm(8, 1e-5, False)(ones().cumsum(1)),
        lambda: paddle.vsplit(ones(), [1, 3])[1],
        lambda: paddle.vsplit(ones(), num_or_sections=2)[1],
        lambda: paddle.cumprod(ones() * 2, 0, "float64"),
        decayed,
    ]
    print(json.dumps([outcome(case) for case in cases]))
"""


@pytest.mark.parametrize("name", SAMPLES)
def test_findings(repo, name):
    assert_marks(repo, {"job.py": SAMPLES[name]})


@pytest.mark.parametrize("name", FIXED)
def test_fixes(repo, name):
    before, after = sides(FIXED[name])
    assert len(repo.write({"job.py": before}).findings()) > 3
    repo.fix()
    assert repo.read("job.py") == after


def test_a_fixed_job_gives_its_old_results_on_both_versions(repo):
    repo.write({"old.py": JOB, "job.py": JOB})
    expected = printed(OLD, "old.py")
    assert not any(isinstance(result, str) for result in expected)
    assert not any(map(same, expected, printed(NEW, "old.py")))
    assert repo.fix("job.py").status == 0
    assert same(expected, printed(NEW, "job.py"))
    assert same(expected, printed(OLD, "job.py"))


def test_install_does_not_bring_the_old_meanings_back(repo):
    job = (
        "import legacy_migration, paddle\nlegacy_migration.install()\npaddle.uniform([2])  <- changed-default"
    )
    assert_marks(repo, {"job.py": tidy(job)})


def test_every_moved_argument_is_reported_whatever_its_run_gave(repo):
    moved = {path: change for path, change in api_changes.table("calls").items() if "moved" in change}
    assert {change["moved"]["run"] for change in moved.values()} == {"differs", "raises", "same", "not run"}
    calls = [f"{path}({'v, ' * (change['moved']['first'] + 1)})" for path, change in moved.items()]
    repo.write({f"{number}.py": f"import paddle\n{call}" for number, call in enumerate(calls)})
    reported = {finding["path"] for finding in repo.findings("--select", "moved-argument")}
    assert [call for number, call in enumerate(calls) if f"{number}.py" not in reported] == []
