"""A trainer's script for tests/preempting.py. It calls nothing of paddle-ucx unless it is told to attach."""

from tests.preempting import RankLog

log = RankLog()  # before the imports, which are a part of the start-up

import paddle  # noqa: E402

import paddle_ucx as ucx  # noqa: E402
from tests.integrations import runs  # noqa: E402

SETTINGS = log.settings
ARGUMENTS = (
    runs.ARGUMENTS | runs.DEFAULT_FORMAT | {"max_steps": SETTINGS["steps"], "dataloader_num_workers": 2}
)
ARGUMENTS |= {"save_steps": 5, "save_total_limit": 2, "evaluation_strategy": "steps", "eval_steps": 4}
ARGUMENTS |= {"per_device_eval_batch_size": 1}


class Samples(runs.Samples):
    def __getitem__(self, index):
        log.sleep("sample")
        return super().__getitem__(index) | {"ids": index}


class Stream(paddle.io.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = paddle.io.get_worker_info()
        return (self.samples[index] for index in range(worker.id, len(self.samples), worker.num_workers))


class Logging(runs.library.Trainer):
    def training_step(self, model, inputs):
        log.step(self.state.global_step, inputs.pop("ids"))
        return super().training_step(model, inputs)

    def evaluate(self, *arguments, **named):
        log.note("evaluation")
        metrics = super().evaluate(*arguments, **named)
        log.note("evaluated")
        return metrics

    def prediction_step(self, *arguments, **named):
        log.evaluation_batch()
        return super().prediction_step(*arguments, **named)


def main():
    log.wait_for_store()
    args = runs.library.TrainingArguments(output_dir="output", **ARGUMENTS)
    samples = Samples(SETTINGS["samples"], "global")
    trainer = Logging(
        # The embedding is large enough for its snapshot to overlap the next step.
        model=runs.build_model(args, vocab_size=4200),
        args=args,
        train_dataset=Stream(samples) if SETTINGS.get("stream") else samples,
        eval_dataset=runs.Samples(2 * SETTINGS.get("evaluation_batches", 3), "global"),
        data_collator=runs.collate,
    )
    if SETTINGS.get("attach", True):
        ucx.attach(trainer, background=True)
        log.note("resume")
        trainer.train(resume_from_checkpoint=ucx.latest("output"))
    else:
        log.note("resume")
        trainer.train()
    log.end(trainer.model, trainer.optimizer)


main()
