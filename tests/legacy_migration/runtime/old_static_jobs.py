"""Old jobs that use static mode, programs and variables around the Engine. See old_jobs.py."""

import tempfile

import numpy as np
import paddle
from paddle import nn, static
from paddle.distributed.fleet import auto

from tests.legacy_migration.runtime.old_jobs import generator, job, losses, trained
from tests.legacy_migration.runtime.old_models import WIDTH, Mlp, cluster, fixed, mlp_engine, points


def parameter(seed, *shape):
    return static.create_parameter(list(shape), "float32", attr=fixed(seed, *shape))


def total(tensor):
    return np.array(tensor).sum()


@job(["fleet"])
def default_programs_reset_and_guarded():
    paddle.enable_static()
    paddle.base.framework.switch_main_program(static.Program())
    paddle.base.framework.switch_startup_program(static.Program())
    with static.program_guard(static.Program(), static.Program()), static.scope_guard(static.Scope()):
        static.default_main_program().random_seed = 3
        factor = static.create_global_var([1], 2.0, "float32", persistable=True)
        model = Mlp(lambda hidden: hidden * factor)
        static.Executor(paddle.CPUPlace()).run(static.default_startup_program())
        seen = trained(model, paddle.optimizer.SGD(0.05))
        return seen, total(static.global_scope().find_var(model.first.weight.name).get_tensor())


@job(["fleet"])
def weights_set_through_variables():
    paddle.enable_static()
    model = Mlp()
    engine = mlp_engine(model)
    loader, program = generator(engine, points(8)), engine.main_program
    block, scope = program.global_block(), static.global_scope()
    for variable in *program.all_parameters(), block.var("linear_1.w_0"), model.first.weight:
        variable.set_value(np.array(variable.get_value()) * 0.9)
    for tensor in scope.find_var("linear_0.b_0").get_tensor(), program.state_dict("param")["linear_1.b_0"]:
        tensor.set(np.array(tensor) + 0.1, paddle.CPUPlace())
    listed = sorted(
        variable.name for variable in program.list_vars() if variable.persistable and variable.is_parameter
    )
    return (
        losses(engine, loader),
        listed,
        block.has_var("linear_2.w_0"),
        total(model.first.weight.get_value()),
    )


@job(["fleet"])
def state_saved_through_the_program():
    paddle.enable_static()
    engine = auto.Engine(Mlp(), nn.MSELoss(), paddle.optimizer.Adam(0.01), cluster=cluster())
    loader, program = generator(engine, points(8)), engine.main_program
    seen = [losses(engine, loader)]
    with tempfile.TemporaryDirectory() as folder:
        paddle.save(program.state_dict(), f"{folder}/dict.pdparams")
        static.save(program, f"{folder}/program")
        for restore in (
            lambda: None,
            lambda: program.set_state_dict(paddle.load(f"{folder}/dict.pdparams")),
            lambda: static.load(program, f"{folder}/program"),
            lambda: static.set_program_state(program, static.load_program_state(f"{folder}/program")),
        ):
            restore()
            seen.append(losses(engine, loader))
    return seen


def _fetching(**fields):
    kept = {}

    def keep(hidden):
        doubled, tripled = hidden * 2, hidden * 3
        kept.update(tensor=doubled, name=tripled.name)
        auto.fetch(hidden.name, "by_name")
        return tripled - doubled

    paddle.enable_static()
    model = Mlp(keep)
    auto.fetch(model.second.bias, "bias")
    engine = mlp_engine(model, **fields)
    loader = generator(engine, points(32), batch_size=8)
    later = [kept["name"], engine.fetch_vars["outputs"][0], engine.inputs[0]]
    lists = [], [kept["tensor"]], later, [] if fields else ["linear_0.w_0@GRAD"]
    runs = [engine.run(batch, fetch_list=items) for batch, items in zip(loader, lists, strict=False)]
    return [sorted(map(total, logs["fetches"].values())) for logs in runs]


@job(["fleet"])
def fetched_tensors_and_names():
    return _fetching()


@job(["fleet"])
def fetched_within_merged_steps():
    return _fetching(gradient_merge={"k_steps": 2})


@job(["new"])
def loop_around_the_executor():
    """Its batches are dicts whose keys are not in alphabetical order."""

    def collate(rows):
        return {"x": np.stack([x for x, _ in rows]), "target": np.stack([y for _, y in rows])}

    engine = mlp_engine()
    loader = engine.dataloader(points(12), 4, collate_fn=collate, mode="train")
    seen = [
        engine._executor.run(engine.main_program, feed=feed, fetch_list=engine.fetch_vars["loss"])
        for (feed,) in loader
    ]
    feeds = [[variable.name, list(variable.shape)] for variable in engine.get_feed_list()]
    return seen, feeds, engine._has_prepared, engine._acc_steps, engine._validate_batch_size(4)


@job(["fleet"])
def one_optimizer_in_two_engines():
    paddle.enable_static()
    model, optimizer = Mlp(), paddle.optimizer.Adam(0.01)
    generator(auto.Engine(model, nn.MSELoss(), optimizer, cluster=cluster()), points(4))
    return trained(model, optimizer)


@job(["fleet"])
def operators_that_paddle3_gets_wrong():
    """In a static program, or on distributed tensors."""

    def between(hidden):
        hidden = static.setitem(hidden * 2, (slice(None), 0), 0.5)
        image = nn.functional.interpolate(hidden.reshape([-1, 1, 2, 6]), scale_factor=2, mode="bilinear")
        return paddle.einsum("bi,bj->bi", hidden, hidden).cumsum(-1) / 50 + image.mean(2).squeeze(1)

    paddle.enable_static()
    return trained(Mlp(between), paddle.optimizer.SGD(0.05))


@job(["fleet"])
def adam_with_a_detached_branch():
    class Taught(Mlp):
        def __init__(self):
            super().__init__()
            self.teacher = Mlp()

        def forward(self, x):
            return super().forward(x) + self.teacher(x).detach()

    paddle.enable_static()
    return trained(Taught(), paddle.optimizer.Adam(0.01))


class Laplacian(nn.Layer):
    """A physics model, whose output holds second derivatives of a network."""

    def __init__(self, container):
        super().__init__()
        self.weights = container([parameter(1, WIDTH, 6), parameter(2, 6, 1)])

    def network(self, x):
        return paddle.matmul(paddle.tanh(paddle.matmul(x, self.weights[0])), self.weights[1])

    def forward(self, x):
        x.stop_gradient = False
        hessian = paddle.incubate.autograd.Hessian(self.network, x, is_batched=True)
        return paddle.concat([self.network(x), (hessian[:, 0, 0] + hessian[:, 1, 1]).reshape([-1, 1])], 1)


@job(["fleet"])
def second_derivatives():
    paddle.enable_static()
    return trained(Laplacian(nn.ParameterList), paddle.optimizer.SGD(0.05))


@job(["fleet"])
def no_listed_parameter():
    paddle.enable_static()
    return trained(Laplacian(list), paddle.optimizer.SGD(0.05))


@job(["fleet"])
def layers_that_forward_makes():
    paddle.enable_static()
    model = Mlp(lambda hidden: static.nn.fc(hidden, 12, weight_attr=fixed(5, 12, 12)) * parameter(6, 12))
    return trained(model, paddle.optimizer.SGD(0.05))
