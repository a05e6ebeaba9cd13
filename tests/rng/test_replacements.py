"""`gaussian` and `multinomial` on an MLU."""

import math
import tracemalloc
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils import recompute
from paddle.nn import initializer

import paddle_ucx as ucx
from paddle_ucx.backend import places, random_kernels, random_replacements
from tests.launching import MLU, runs_on
from tests.plugin_device import rules

COUNT = 40_000
WEIGHTS = [0.0, 1.0, 0.0, 6.0, 3.0, 0.0]

pytestmark = runs_on(MLU)


@pytest.fixture(autouse=True)
def _seeded():
    paddle.seed(5)


def weights(rows):
    return paddle.to_tensor([WEIGHTS] * rows)


def parameter(kind):
    return paddle.create_parameter([8, 8], "float32", default_initializer=kind())


def in_graph(function, x=None):
    def graph(x):  # Paddle cannot convert a lambda
        return function() if x is None else function(x)

    return paddle.jit.to_static(graph, full_graph=True, backend=None)(x)


ROUTES = {
    "randn": lambda: paddle.randn([8]),
    "randn_like": lambda: paddle.randn_like(weights(2)),
    "normal": lambda: paddle.normal(1.0, 2.0, [8]),
    "normal of tensors": lambda: paddle.normal(weights(2), 2.0),
    "normal_": lambda: weights(2).normal_(),
    "log_normal": lambda: paddle.log_normal(shape=[8]),
    "Normal": lambda: paddle.distribution.Normal(0.0, 1.0).rsample([8]),
    "Categorical": lambda: paddle.distribution.Categorical(weights(2)).sample([20]),
    "gumbel_softmax": lambda: paddle.nn.functional.gumbel_softmax(weights(2)),
    "multinomial": lambda: paddle.multinomial(weights(30)),
    "Tensor.multinomial": lambda: weights(30).multinomial(2),
    "initializer.Normal": lambda: parameter(initializer.Normal),
    "XavierNormal": lambda: parameter(initializer.XavierNormal),
    "KaimingNormal": lambda: parameter(initializer.KaimingNormal),
    "Orthogonal": lambda: parameter(initializer.Orthogonal),
}


def values(route):
    return ROUTES[route]().tolist()


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_follows_the_saved_state(route):
    state, expected = ucx.rng.capture(), values(route)
    assert values(route) != expected
    ucx.rng.restore(state)
    assert values(route) == expected
    assert not ucx.rng.capture().unrepeatable


@pytest.mark.parametrize("route", ["randn", "multinomial"])
@pytest.mark.parametrize("hidden", [True, False])
def test_the_kernels_follow_it_only_without_a_hidden_generator(monkeypatch, route, hidden):
    monkeypatch.setenv(random_kernels.SERVE_VARIABLE, "0")
    with rules.following(hidden_generator=hidden):
        state, expected = ucx.rng.capture(), values(route)
        ucx.rng.restore(state)
        assert (values(route) != expected) == hidden
    (operator,) = ucx.rng.capture().unrepeatable
    assert route in operator


@pytest.mark.parametrize("run", [lambda function: function(), in_graph], ids=["dynamic", "static"])
def test_gaussians_are_normal_and_independent(run):
    drawn = run(lambda: paddle.normal(3.0, 2.0, [2, COUNT])).numpy().astype(np.float64)
    scores = np.sort((drawn.ravel() - 3) / 2)
    exact = 0.5 + 0.5 * np.vectorize(math.erf)(scores / math.sqrt(2))
    # Kolmogorov and Smirnov's test at 0.1 %.
    assert np.abs(exact - np.linspace(0, 1, scores.size)).max() < 1.95 / math.sqrt(scores.size)
    assert min(-scores[0], scores[-1]) > 3.5
    assert abs(np.corrcoef(drawn)[0, 1]) < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize(
    "sample",
    [
        lambda: paddle.multinomial(weights(COUNT)),
        lambda: in_graph(lambda x: paddle.multinomial(x), weights(COUNT)),
        lambda: paddle.multinomial(weights(1)[0], COUNT, replacement=True),
    ],
    ids=["one", "one in a graph", "several"],
)
def test_categories_are_chosen_by_their_weights(sample):
    fractions = np.bincount(sample().numpy().ravel(), minlength=len(WEIGHTS)) / COUNT
    np.testing.assert_allclose(fractions, np.divide(WEIGHTS, 10), rtol=0.05)


def test_without_replacement_the_second_sample_is_of_the_rest():
    first, second = paddle.multinomial(weights(4000), 2).numpy().T
    assert (first != second).all()
    assert np.mean(first == 3) == pytest.approx(0.6, abs=0.03)
    assert np.mean(second[first == 3] == 4) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(
    ("row", "samples", "message"),
    [
        *[
            (row, samples, "finite weights")
            for row in ([0.0, 0.0], [2.0, -1.0], [1.0, math.nan], [1.0, math.inf])
            for samples in (1, 2)
        ],
        ([1.0, 0.0], 2, "fewer positive weights"),
        ([1.0, 1.0], 0, "positive num_samples"),
        ([[[1.0]]], 1, "1 or 2 dimensions"),
    ],
)
def test_weights_that_are_not_a_distribution_are_refused(row, samples, message):
    with pytest.raises(ValueError, match=message):
        paddle.multinomial(paddle.to_tensor(row), samples)


@pytest.mark.parametrize("device", ["mlu:0", "mlu:1"])
@pytest.mark.parametrize("dtype", [paddle.float32, paddle.float16, paddle.bfloat16])
def test_shape_dtype_place_and_gradients_are_the_kernels(device, dtype):
    with places.made_current(device):
        trained = weights(3).astype(dtype)
        trained.stop_gradient = False
        results = [
            *[(paddle.randn(shape, dtype), shape, dtype) for shape in ([], [0, 2], [2, 3])],
            (paddle.randn(paddle.to_tensor([2, 3]), dtype), [2, 3], dtype),
            (paddle.multinomial(trained), [3, 1], paddle.int64),
            (paddle.multinomial(trained, 2), [3, 2], paddle.int64),
            (paddle.multinomial(paddle.to_tensor(WEIGHTS)), [1], paddle.int64),
        ]
    for result, shape, expected_dtype in results:
        assert (result.shape, result.dtype, result.stop_gradient) == (shape, expected_dtype, True)
        assert places.device_of(result.place) == device


def test_a_large_gaussian_takes_little_host_memory():
    tracemalloc.start()
    try:
        drawn = paddle.randn([3, 3_000_000], "bfloat16")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    rows = drawn.astype("float32").numpy()
    np.testing.assert_allclose(rows[:, -COUNT:].std(-1), 1, rtol=0.02)
    assert len({row.tobytes() for row in rows.ravel()[: 8 << 20].reshape(8, -1)}) == 8


def test_out_and_device_and_requires_grad_are_heeded():
    noise, chosen = paddle.zeros([4]), paddle.zeros([3, 1], "int64")
    assert paddle.randn([4], out=noise).tolist() == noise.tolist() != [0] * 4
    assert paddle.multinomial(weights(3), out=chosen).tolist() == chosen.tolist() != [[0]] * 3
    elsewhere = paddle.randn([4], device="mlu:1", requires_grad=True)
    assert (places.device_of(elsewhere.place), elsewhere.stop_gradient) == ("mlu:1", False)


@pytest.mark.parametrize("run", [lambda function: function(), in_graph], ids=["dynamic", "static"])
def test_a_seed_fixes_the_numbers_and_leaves_the_generator(run):
    before = ucx.rng.capture()
    first, again, other = (
        run(lambda seed=seed: paddle.tensor.random.gaussian([8], seed=seed)).tolist() for seed in (7, 7, 8)
    )
    assert first == again != other
    assert ucx.rng.capture() == before


@pytest.mark.parametrize("route", ["randn", "multinomial"])
def test_amp_changes_nothing(route):
    with ucx.rng.fork():
        expected = values(route)
    with paddle.amp.auto_cast(level="O2", use_promote=False):
        assert values(route) == expected


def test_amp_does_not_round_the_index_of_a_category():
    row = paddle.to_tensor(np.eye(1, 5000, 4099, np.float32))
    with paddle.amp.auto_cast(level="O2", use_promote=False, custom_white_list={"sum", "cumsum"}):
        assert paddle.multinomial(row).item() == in_graph(lambda x: paddle.multinomial(x), row).item() == 4099


@pytest.mark.parametrize("route", ["randn", "multinomial", "Tensor.multinomial"])
def test_a_trackers_stream_is_drawn_from_in_place_of_the_default(route):
    tracker = get_rng_state_tracker()
    tracker.add("local_seed", 11)
    with ucx.rng.fork():
        default = values(route)
    with tracker.rng_state("local_seed"):
        assert values(route) != default
    assert values(route) == default


def test_recompute_draws_the_same_noise_again():
    x = paddle.ones([8])
    x.stop_gradient = False
    noisy = recompute(lambda x: x * paddle.randn([8]), x)
    noisy.sum().backward()
    assert x.grad.tolist() == noisy.tolist()


def test_the_cpus_numbers_are_the_kernels():
    with places.made_current("cpu"):
        with ucx.rng.fork():
            drawn = paddle.randn([4]), paddle.multinomial(weights(20))
        noise = paddle._C_ops.gaussian.__wrapped__([4], 0.0, 1.0, 0, paddle.float32, paddle.CPUPlace())
        chosen = paddle._C_ops.multinomial.__wrapped__(weights(20), 1, False)
    assert [tensor.tolist() for tensor in drawn] == [noise.tolist(), chosen.tolist()]


def test_several_samples_in_a_graph_are_named_at_the_save(tmp_path, caplog):
    assert in_graph(lambda x: paddle.multinomial(x, 2), weights(3)).shape == [3, 2]
    ucx.rng.save(tmp_path)
    assert "cannot be exact: the job has used multinomial," in caplog.text


def noise_and_choice(x):
    return paddle.randn(paddle.shape(x)) + x, paddle.multinomial(x)


@pytest.mark.parametrize("full_graph", [True, False], ids=["by source", "by bytecode"])
def test_to_static_is_served(full_graph):
    with mock.patch.object(
        random_replacements, "_sample_once", wraps=random_replacements._sample_once
    ) as sample:
        compiled = paddle.jit.to_static(noise_and_choice, full_graph=full_graph, backend=None)
        with ucx.rng.fork():
            expected = [tensor.tolist() for tensor in compiled(weights(20))]
        assert [tensor.tolist() for tensor in compiled(weights(20))] == expected
        assert all(a.tolist() != b for a, b in zip(compiled(weights(20)), expected, strict=True))
    assert isinstance(sample.call_args.args[0], paddle.pir.Value)
    assert not ucx.rng.capture().unrepeatable


def test_a_call_that_the_bytecode_translator_follows_to_the_kernel_is_served():
    def noisy(x):
        return paddle.tensor.random.gaussian([6]) + x * 2

    compiled, x = paddle.jit.to_static(noisy, full_graph=False, backend=None), weights(1)
    with ucx.rng.fork():
        expected = [noisy(x).tolist() for _ in range(3)]
    assert [compiled(x).tolist() for _ in range(3)] == expected


def test_a_static_program_is_served_and_its_initializers_are_left():
    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            parameter(initializer.Normal)
            outputs = noise_and_choice(paddle.static.data("x", [None, len(WEIGHTS)]))
    finally:
        paddle.disable_static()
    assert "pd_op.gaussian" in str(startup)
    assert not {"pd_op.gaussian", "pd_op.multinomial"} & {op.name() for op in main.global_block().ops}
    assert outputs[1].shape == [-1, 1]
    assert not ucx.rng.capture().unrepeatable
