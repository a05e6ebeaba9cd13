"""One rank of a job that saves V-shaped models, or that resumes them at another size and continues.

Usage: resizing_job.py FOLDER save|resume [MODEL]
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc

import paddle_ucx as ucx
from tests.pipeline import comparing, models
from tests.pipeline.waiting import PATIENCE_SECONDS
from tests.samples import assert_same

STEPS = 2


def eight_layers(others):
    """Layers 0, 1, 6 and 7 are on the first rank of two. Of four ranks, the first has only 0 and 7."""
    ends = {0: models.tied(), 7: models.tied(forward=models.logits)}
    return [(ends | others).get(index) or LayerDesc(models.Block) for index in range(8)]


MIXER = models.tied(forward=models.mix_words_in)
MODELS = {
    "untied": eight_layers({0: LayerDesc(models.Embedding), 7: LayerDesc(models.Head)}),
    "head_of_another_class": eight_layers({7: models.tied(models.Head)}),
    "tie_that_moves_to_another_rank": eight_layers({6: MIXER}),
    "tied_across_ranks": eight_layers({2: MIXER}),
    # Paddle names such a head's tensors after the embedding once it is on a rank of its own.
    "moving_head": eight_layers({6: models.tied(models.Head), 7: LayerDesc(paddle.nn.Identity)}),
}


def adamw(model):
    schedule = paddle.optimizer.lr.LinearWarmup(
        paddle.optimizer.lr.CosineAnnealingDecay(0.01, 8), 1, 0.001, 0.01
    )
    clip = paddle.nn.ClipGradByGlobalNorm(comparing.CLIP_NORM)
    options = {"epsilon": 1e-3, "weight_decay": 0.1, "grad_clip": clip}
    return paddle.optimizer.AdamW(schedule, parameters=model.parameters(), **options)


def state_of(layers, optimizer):
    """The trained tensors by their layer's index in the model, whatever the checkpoint calls them."""
    state = {"rate": np.array(optimizer.get_lr())}
    for index, layer in layers.items():
        for name, parameter in layer.named_parameters():
            if parameter.name in optimizer._accumulators["moment1"]:
                state[f"{index}.{name}"] = parameter.numpy()
                for slot, held in optimizer._accumulators.items():
                    state[f"{index}.{name}/{slot}"] = held[parameter.name].numpy()
    # Only the embedding itself uses the positions, so another rank's copy of them is never trained.
    return {key: array for key, array in state.items() if ".positions." not in key or key.startswith("0.")}


def clear(model):
    for parameter in model.parameters():
        parameter.set_value(np.zeros(parameter.shape, "float32"))


def clear_and_resume(checkpoint, model, optimizer):
    clear(model)
    ucx.load_into(model, checkpoint)
    loaded = {key: parameter.numpy() for key, parameter in model.state_dict().items()}
    clear(model)
    with pytest.warns(RuntimeWarning, match="world size changed"):
        assert ucx.resume(checkpoint, model, optimizer) == {"step": STEPS}
    assert_same(model.state_dict(), loaded)


def recorded(folder, what, ranks):
    """All ranks' arrays together."""
    arrays = {}
    for rank in range(ranks):
        for key, array in np.load(folder / f"{what}.{ranks}.{rank}.npz").items():
            assert_same(arrays.setdefault(key, array), array)
    return arrays


class Training:
    """One model's run. It records its state at the checkpoint and a few steps later."""

    def __init__(self, folder, name, descriptions):
        self.checkpoint, self.layers = folder / name, comparing.v_shaped(descriptions, models.word_loss)
        self.model, self.inner = (
            ucx.pipeline.distributed_model(self.layers, timeout=PATIENCE_SECONDS),
            adamw(self.layers),
        )
        self.optimizer = fleet.distributed_optimizer(self.inner)

    def save(self):
        self._train(0)
        ucx.save(self.checkpoint, self.model, self.optimizer, {"step": STEPS})

    def resume(self):
        clear_and_resume(self.checkpoint, self.model, self.optimizer)

    def continue_training(self):
        self._record("saved")
        self._record("later", losses=self._train(STEPS))

    def _train(self, first):
        return [
            self.model.train_batch(
                models.sentences(step, 4), self.optimizer, self.inner._learning_rate
            ).item()
            for step in range(first, first + STEPS)
        ]

    def _record(self, when, **more):
        where = f"{paddle.distributed.get_world_size()}.{paddle.distributed.get_rank()}"
        state = state_of(comparing.local_layers(self.layers), self.inner)
        np.savez(f"{self.checkpoint}.{when}.{where}.npz", **state, **more)


def run(folder, action, name):
    training = Training(folder, name, MODELS[name])
    getattr(training, action)()
    training.continue_training()


def assert_resumed_alike(folder, model, ranks):
    saved = recorded(folder, f"{model}.saved", 2)
    slots = {key.partition("/")[2] for key in saved}
    assert slots == {"", "moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"}
    assert_same(recorded(folder, f"{model}.saved", ranks), saved)

    later, expected = (recorded(folder, f"{model}.later", size) for size in (ranks, 2))
    assert later.keys() == expected.keys()
    for key, array in expected.items():  # the sums are in another order
        np.testing.assert_allclose(later[key], array, 0, 1e-5 * abs(array).max() + 1e-9, err_msg=key)


def main(folder, action, only=None):
    comparing.start()
    if only:
        run(folder, action, only)
        return
    for name in MODELS:
        run(folder, action, name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
