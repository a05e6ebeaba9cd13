"""A trainer with each kind of state that `attach` finds by itself."""

import paddle
from paddle import nn

from tests.integrations.runs import Recording, build_model, library
from tests.samples import assert_same
from tests.state.jobs import Average, weights


class Averaging(library.TrainerCallback):
    """A callback that makes its state when training begins."""

    def on_train_begin(self, args, state, control, model, **others):
        self.average, self.sums = Average(dict(model.named_parameters())), []

    def on_step_end(self, args, state, control, **others):
        self.sums.append(self.average.update())

    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        self.average.load_state_dict(state)


class Following(library.TrainerCallback):
    """A callback without a state dict, which moves the teacher toward the model."""

    def __init__(self, trainer):
        self.trainer, self.counts = trainer, nn.Layer()
        self.counts.register_buffer("steps", paddle.zeros([1]))

    def on_step_end(self, args, state, control, model, **others):
        with paddle.no_grad():
            self.counts.steps.add_(paddle.ones([1]))
            for follower, weight in zip(self.trainer.teacher.parameters(), model.parameters(), strict=True):
                follower.copy_(0.5 * follower + 0.5 * weight, True)


class Criterion(nn.Linear):
    def forward(self, outputs, labels):
        logits = outputs[0] if isinstance(outputs, tuple | list) else outputs
        return (super().forward(logits.square().mean().reshape([1])) - 1).square().sum()


class Distilling(Recording):
    """Its optimizer also trains a criterion and a temperature. The teacher changes, unlike the reference."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.teacher, self.reference = (build_model(self.args, seed) for seed in (1, 2))
        self.criterion = Criterion(1, 1)
        self.temperature = paddle.create_parameter(
            [1], "float32", default_initializer=nn.initializer.Constant(1)
        )
        self.averaging, self.following = Averaging(), Following(self)
        for callback in self.averaging, self.following:
            self.add_callback(callback)

    def create_optimizer(self, lr_scheduler=None):
        parameters = [self.temperature, *self.model.parameters(), *self.criterion.parameters()]
        self.optimizer = self.optimizer or paddle.optimizer.AdamW(self.lr_scheduler, parameters=parameters)
        return self.optimizer

    def compute_loss(self, model, inputs, return_outputs=False):
        if return_outputs:  # an evaluation
            return super().compute_loss(model, inputs, True)
        loss = super().compute_loss(model, inputs)
        target = self.teacher.parameters()[-2].detach().sum() + self.following.counts.steps
        return loss + (self.temperature * target - 1).square().sum()

    def other_tensors(self):
        held = {"temperature": self.temperature, **self.criterion.state_dict(), **self.teacher.state_dict()}
        return weights(
            held | {f"average {key}": value for key, value in self.averaging.average.shadow.items()}
        )


def assert_same_others(resumed, uninterrupted):
    assert resumed.averaging.sums == uninterrupted.averaging.sums[-len(resumed.averaging.sums) :]
    assert_same(resumed.other_tensors(), uninterrupted.other_tensors())
