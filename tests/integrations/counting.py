"""Trainers that tell which samples their steps have trained on."""

import json
from collections import Counter

import numpy as np
import paddle

from paddle_ucx.distributed.coordinator import current_coordinator
from tests.integrations.runs import Job, Recording, library


class Numbered(paddle.io.Dataset):
    """Each sample's first token is its number."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        tokens = np.array([index, np.random.randint(64), 5, 6])
        return {"input_ids": tokens, "labels": np.roll(tokens, 1)}


class NumberedStream(paddle.io.IterableDataset):
    def __init__(self, count):
        self.samples = Numbered(count)

    def __iter__(self):
        return (self.samples[index] for index in np.random.permutation(len(self.samples)))


class StreamWithState(NumberedStream):
    done = read = 0

    def __iter__(self):
        while self.done < len(self.samples):
            self.done, self.read = self.done + 1, self.read + 1
            yield self.samples[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": np.int32(self.done)}

    def set_state_dict(self, state):
        assert type(state["done"]) is np.int32
        self.done = int(state["done"])


class Counting(Recording):
    """`trained` has the samples of the steps that were taken, in their order."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.waiting, self.trained, self.rates = [], [], []
        self.add_callback(_AtStepEnd(self))

    def training_step(self, model, inputs):
        self.waiting += inputs["input_ids"][:, 0].tolist()
        self.rates.append(self.optimizer.get_lr())
        return super().training_step(model, inputs)


class _AtStepEnd(library.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer

    def on_step_end(self, *_, **__):
        self.trainer.trained += self.trainer.waiting
        self.trainer.waiting = []


class Preempted(library.TrainerCallback):
    """Saves and stops at the first such event from that step on."""

    def __init__(self, step, event="on_step_end"):
        def stop(args, state, control, **_):
            if state.global_step >= step:
                control.should_save = control.should_training_stop = True

        setattr(self, event, stop)


def job_on(data, **arguments):
    return Job({"max_steps": -1, "num_train_epochs": 2, "save_steps": 1000} | arguments, data, kind=Counting)


def trained_by_all(trainer):
    return Counter(
        sample for rank in current_coordinator().all_gather("test", trainer.trained) for sample in rank
    )


def each(count, times):
    return Counter(dict.fromkeys(range(count), times))


def record(folder, counts):
    (folder / "trained.json").write_text(json.dumps(list(counts.elements())))


def recorded(folder):
    return Counter(json.loads((folder / "trained.json").read_text()))
