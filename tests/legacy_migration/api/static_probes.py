"""Small static programs, one for each call: `python -m tests.legacy_migration.api.static_probes RESULTS`.

A probe does no more than its call needs, so that a failure is that call's. Weights start as constants.
After a colon, a probe's name says which uses of the call it stands for.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import paddle
from paddle import base, static
from paddle.static import nn

from tests.legacy_migration.api.offline import stay_offline
from tests.legacy_migration.api.outcomes import isolated, outcome

FEED, WEIGHT = {}, "linear_0.w_0"
main = static.default_main_program


def data(*shape, dtype="float32"):
    name = f"input{len(FEED)}"
    FEED[name] = np.random.uniform(0.1, 1.9, shape or (4, 4)).astype(dtype)
    return static.data(name, FEED[name].shape, dtype)


def image():
    return data(2, 4, 4, 4)


def labels():
    return data(4, 1, dtype="int64")


def sequence(width=4):
    FEED["sequence"] = base.create_lod_tensor(np.ones([5, width], "float32"), [[2, 3]], paddle.CPUPlace())
    return static.data("sequence", [None, width], lod_level=1)


def started():
    executor = static.Executor(paddle.CPUPlace())
    executor.run(static.default_startup_program())
    return executor


def run(*fetches, program=None, executor=None):
    values = (executor or started()).run(program or main(), FEED, list(fetches), return_numpy=False)
    return [np.array(value) for value in values]


def loss():
    return paddle.nn.Linear(4, 2)(data()).mean()


def sgd():
    return paddle.optimizer.SGD(0.1)


def after_start(read):
    loss()
    started()
    return read()


def gradients():
    layer = paddle.nn.Linear(4, 2)
    return run(*static.gradients([layer(data()).mean()], [layer.weight]))


def with_old_startup():
    cost, executor = loss(), static.Executor()
    executor.run(base.framework.default_startup_program())
    return run(cost, executor=executor)


def trained(optimizer=None):
    """The losses of two steps."""
    (optimizer or sgd()).minimize(cost := loss())
    executor = started()
    return [run(cost, executor=executor) for _ in range(2)]


def reloaded(save, load):
    cost, executor = loss(), started()
    save(executor)
    load(executor)
    return run(cost, executor=executor)


def on_weights(function, executor):
    function(executor, "weights", main(), main().global_block().all_parameters())


def exported():
    result = paddle.nn.Linear(4, 2)(source := data())
    static.save_inference_model("model", [source], [result], executor := started())
    program, _, fetches = static.load_inference_model("model", executor)
    return run(*fetches, program=program, executor=executor)


def with_feeds(function):
    result = paddle.nn.Linear(4, 2)(source := data())
    return function([source], [result], started())


def auc():
    """Over two batches, of which it keeps the statistics."""
    whole, batch, _ = static.auc(paddle.nn.functional.softmax(data(4, 2)), labels(), slide_steps=0)
    first = run(whole, batch, executor=(executor := started()))
    FEED["input1"] = 1 - FEED["input1"]
    return first, run(whole, batch, executor=executor)


def auc_states():
    _, _, (_, _, _, _) = static.auc(data(4, 2), labels())


def moving_average():
    sgd().minimize(cost := loss())
    (average := static.ExponentialMovingAverage(0.5)).update()
    run(cost, executor=(executor := started()))
    with average.apply(executor):
        return run(cost, executor=executor)


def from_dataset(method):
    Path("lines").write_text("1 1.0\n1 2.0\n")
    (source := static.data("source", [None, 1])).mean()
    dataset = paddle.distributed.QueueDataset()
    dataset.init(batch_size=1, thread_num=1, use_var=[source], pipe_command="cat")
    dataset.set_filelist(["lines"])
    getattr(started(), method)(main(), dataset)


def inside(guard):
    with guard:
        return run(loss())


def in_programs(guard, program_class):
    with guard(program := program_class(), startup := program_class()):
        cost = loss()
    (executor := static.Executor()).run(startup)
    return run(cost, program=program, executor=executor)


def by_helper():
    helper = base.layer_helper.LayerHelper("relu")
    result = helper.create_variable_for_type_inference("float32")
    helper.append_op(type="relu", inputs={"X": data()}, outputs={"Out": result})
    return run(result)


def python_function():
    result = data()
    return run(static.py_func(lambda value: np.array(value) * 2, data(), result))


def old_program_bytes():
    return base.framework.Program().desc.serialize_to_string()


def _true():
    return paddle.full([1], True, "bool")


def _number(value):
    return lambda: paddle.full([1], value)


# Each is built by one call, and then fetched.
_LAYERS = {
    "fc": lambda: nn.fc(data(), 2, activation="relu"),
    "batch_norm": lambda: nn.batch_norm(image()),
    "bilinear_tensor_product": lambda: nn.bilinear_tensor_product(data(), data(), 2),
    "conv2d": lambda: nn.conv2d(image(), 2, 3),
    "conv2d_transpose": lambda: nn.conv2d_transpose(image(), 2, filter_size=3),
    "conv3d": lambda: nn.conv3d(data(1, 2, 4, 4, 4), 2, 3),
    "conv3d_transpose": lambda: nn.conv3d_transpose(data(1, 2, 4, 4, 4), 2, filter_size=3),
    "deform_conv2d": lambda: nn.deform_conv2d(image(), data(2, 2, 4, 4), data(2, 1, 4, 4), 2, 1),
    "embedding": lambda: nn.embedding(labels(), [2, 3]),
    "group_norm": lambda: nn.group_norm(image(), 2),
    "instance_norm": lambda: nn.instance_norm(image()),
    "layer_norm": lambda: nn.layer_norm(data()),
    "nce": lambda: paddle.shape(nn.nce(data(), labels(), 4, num_neg_samples=2)),
    "prelu": lambda: nn.prelu(data(), "all"),
    "row_conv": lambda: nn.row_conv(data(2, 4, 4), 2),
    "spectral_norm": lambda: paddle.shape(nn.spectral_norm(image())),
    "cond": lambda: nn.cond(_true(), _number(1.0), _number(2.0)),
    "case": lambda: nn.case([(_true(), _number(1.0))], _number(2.0)),
    "switch_case": lambda: nn.switch_case(paddle.full([1], 1, "int32"), {1: _number(1.0)}, _number(2.0)),
    "while_loop": lambda: nn.while_loop(lambda i: i < 3, lambda i: [i + 1], [paddle.zeros([1])])[0],
    "static_pylayer": lambda: nn.static_pylayer(paddle.exp, [data()]),
    "sequence_conv": lambda: nn.sequence_conv(sequence(), 2),
    "sequence_softmax": lambda: nn.sequence_softmax(sequence(1)),
    "sequence_pool": lambda: nn.sequence_pool(sequence(), "sum"),
    "sequence_first_step": lambda: nn.sequence_first_step(sequence()),
    "sequence_last_step": lambda: nn.sequence_last_step(sequence()),
    "sequence_expand": lambda: nn.sequence_expand(data(2, 4), sequence(), 0),
}
_STATIC = {
    **{f"nn.{name}": lambda build=build: run(build()) for name, build in _LAYERS.items()},
    "data": lambda: run(data() * 2),
    "accuracy": lambda: run(static.accuracy(data(), labels())),
    "nn.sparse_embedding": lambda: list(nn.sparse_embedding(labels(), [2, 3]).shape),  # it runs on a server
    "auc": auc,
    "auc: with its states unpacked": auc_states,
    "ctr_metric_bundle": lambda: run(*static.ctr_metric_bundle(data(4, 1), data(4, 1))),
    "append_backward": lambda: run(*(gradient for _, gradient in static.append_backward(loss()))),
    "gradients": gradients,
    "create_global_var": lambda: run(static.create_global_var([1], 2.0, "float32", persistable=True) * 2),
    "create_parameter": lambda: run(static.create_parameter([2], "float32") * 2),
    "Print": lambda: run(static.Print(data())),
    "py_func": python_function,
    "WeightNormParamAttr": lambda: run(paddle.nn.Linear(4, 2, static.WeightNormParamAttr(dim=0))(data())),
    "ExponentialMovingAverage": moving_average,
    "CompiledProgram": lambda: run(loss(), program=static.CompiledProgram(main(), static.BuildStrategy())),
    "name_scope": lambda: inside(static.name_scope("block")),
    "device_guard": lambda: inside(static.device_guard("cpu")),
    "scope_guard": lambda: inside(static.scope_guard(static.Scope())),
    "program_guard": lambda: in_programs(static.program_guard, static.Program),
    "global_scope": lambda: after_start(
        lambda: np.array(static.global_scope().find_var(WEIGHT).get_tensor())
    ),
    "save": lambda: reloaded(lambda _: static.save(main(), "model"), lambda _: None),
    "load": lambda: reloaded(lambda _: static.save(main(), "model"), partial(static.load, main(), "model")),
    "load_program_state": lambda: reloaded(
        lambda _: static.save(main(), "model"), lambda _: static.load_program_state("model")
    ),
    "set_program_state": lambda: reloaded(
        lambda _: None, lambda _: static.set_program_state(main(), {WEIGHT: np.ones([4, 2], "float32")})
    ),
    "save_vars": lambda: reloaded(partial(on_weights, static.save_vars), lambda _: None),
    "load_vars": lambda: reloaded(
        partial(on_weights, static.save_vars), partial(on_weights, static.load_vars)
    ),
    "save_inference_model": exported,
    "normalize_program": lambda: with_feeds(lambda *ends: bool(static.normalize_program(main(), *ends[:2]))),
    "serialize_program": lambda: with_feeds(lambda *ends: bool(static.serialize_program(*ends[:2]))),
    "serialize_persistables": lambda: with_feeds(lambda *ends: bool(static.serialize_persistables(*ends))),
    "deserialize_program": lambda: run(program=static.deserialize_program(old_program_bytes())),
    "amp.decorate": lambda: trained(static.amp.decorate(sgd())),
    "Program.clone": lambda: after_start(lambda: main().clone().num_blocks),
    "Program.clone: with for_test": lambda: run(loss(), program=main().clone(for_test=True)),
    "Program.list_vars": lambda: after_start(lambda: sum(value.persistable for value in main().list_vars())),
    "Program.list_vars: if the names of its variables are read": lambda: after_start(
        lambda: all(value.name for value in main().list_vars())
    ),
    "Program.state_dict": lambda: after_start(lambda: sorted(main().state_dict())),
    "Program.set_state_dict: without a scope": lambda: after_start(
        lambda: main().set_state_dict(main().state_dict())
    ),
    "Program.global_block: if the types of its ops are read": lambda: after_start(
        lambda: all(op.type for op in main().global_block().ops)
    ),
    "Program.global_block().all_parameters": lambda: after_start(
        lambda: [parameter.name for parameter in main().global_block().all_parameters()]
    ),
    "Executor.run": trained,
    "Executor.run: with a name in fetch_list": lambda: run(loss().name),
    "Executor.train_from_dataset": lambda: from_dataset("train_from_dataset"),
    "Executor.infer_from_dataset": lambda: from_dataset("infer_from_dataset"),
}
PROBES = {
    **{f"paddle.static.{name}": probe for name, probe in _STATIC.items()},
    "paddle.distributed.io.save_persistables": lambda: reloaded(
        lambda executor: paddle.distributed.io.save_persistables(executor, "vars", main()), lambda _: None
    ),
    "paddle.base.framework.default_main_program": lambda: run(
        loss(), program=base.framework.default_main_program()
    ),
    "paddle.base.framework.default_startup_program": with_old_startup,
    "paddle.base.framework.program_guard": lambda: in_programs(base.framework.program_guard, static.Program),
    "paddle.base.framework.Program": lambda: in_programs(static.program_guard, base.framework.Program),
    "paddle.base.layer_helper.LayerHelper.append_op": by_helper,
    "paddle.base.DataFeeder": lambda: list(
        base.DataFeeder([data(1, 2)], paddle.CPUPlace()).feed([([1.0, 2.0],)])
    ),
    "paddle.incubate.LookAhead": lambda: trained(paddle.incubate.LookAhead(sgd())),
    "paddle.incubate.optimizer.GradientMergeOptimizer": lambda: trained(
        paddle.incubate.optimizer.GradientMergeOptimizer(sgd(), 2)
    ),
    **{
        f"paddle.optimizer.{name}": lambda name=name: trained(getattr(paddle.optimizer, name)(0.1))
        for name in ("Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "Momentum", "RMSProp", "Lamb")
    },
}


def _in_static_mode(probe):
    paddle.enable_static()
    constant = paddle.nn.initializer.Constant
    paddle.nn.initializer.set_global_initializer(constant(0.5), constant(0.25))
    return outcome(probe)


if __name__ == "__main__":
    stay_offline()
    results = {path: isolated(partial(_in_static_mode, probe)) for path, probe in PROBES.items()}
    Path(sys.argv[1]).write_text(json.dumps(results))
