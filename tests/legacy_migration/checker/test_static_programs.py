import pytest

from legacy_migration import api_changes
from legacy_migration.checker.rules.static_programs import CONDITIONS
from tests.legacy_migration.checker.marks import assert_marks

SAMPLES = {
    "layers": """
        import paddle
        from paddle.static import nn
        nn.conv2d(image, 8, 3)  <- static-program
        paddle.static.nn.common.batch_norm(image)  <- static-program
        nn.fc(x, 2), nn.cond(test, a, b), paddle.static.accuracy(x, y), paddle.nn.functional.conv2d(x, w)
        nn.sequence_pad(x)  <- removed-name
    """,
    "auc": """
        import paddle
        whole, batch, [a, b, c, d] = paddle.static.auc(scores, labels)  <- static-program
        whole, _, _ = paddle.static.auc(scores, labels)  <- static-program
    """,
    "programs": """
        from paddle import static
        program = static.default_main_program()
        program.clone(for_test=True)  <- static-program
        program.clone(), program.global_block().ops, static.data("x", [1]).shape
        program.global_block().vars  <- removed-name
        program.all_parameters()  <- removed-name
        static.data("x", [1]).lod_level  <- removed-name
        program.global_block().all_parameters()  <- static-program?
        [op.type for op in program.global_block().ops]  <- static-program
        [value.name for value in program.list_vars()]  <- static-program
        [value.name for value in program.list_vars() if value.persistable]
        static.CompiledProgram(program)  <- static-program
    """,
    "executors": """
        import paddle
        executor = paddle.static.Executor()
        executor.run(program, fetch_list=[loss])
        executor.run(program, feed, [loss.name])  <- static-program
        names = [value.name for value in values]
        executor.run(program, fetch_list=names)  <- static-program
        executor.train_from_dataset(program, dataset)  <- static-program
    """,
    "from elsewhere": """
        import paddle
        def train(executor, program, engine):
            executor.run(program, fetch_list=["loss"])  <- static-program?
            program.clone(for_test=True)  <- static-program?
            block = program.global_block()
            block.var("loss")  <- static-program?
            engine.run(fetch_list=["loss"]), engine.main_program.global_block().vars, weight.clone()
    """,
    "ready for PIR": """
        import paddle
        from paddle.base.layer_helper import LayerHelper
        def old_program():
            with paddle.pir_utils.OldIrGuard():
                paddle.static.nn.conv2d(image, 8, 3), paddle.static.default_main_program().desc
        def relu(x):
            if paddle.in_dynamic_mode():
                return paddle._C_ops.relu(x)
            LayerHelper("relu").append_op(type="relu")  <- static-program?
    """,
    "the old default program": """
        import paddle
        paddle.base.framework.default_main_program()  <- static-program
        paddle.static.Executor().run(paddle.base.default_main_program())
    """,
    "in dynamic mode": "import paddle.base.framework as f\nf.default_main_program()  <- static-program?",
    "without Paddle": "program.clone(for_test=True).global_block().vars",
}


@pytest.mark.parametrize("name", SAMPLES)
def test_findings(repo, name):
    assert_marks(repo, {"job.py": SAMPLES[name]})


def test_the_rule_knows_the_condition_of_each_probe():
    assert {when for results in api_changes.table("static").values() for when in results} == set(CONDITIONS)
