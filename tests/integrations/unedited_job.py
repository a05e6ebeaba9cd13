"""A script as the libraries' own are written. It calls nothing of paddle-ucx."""

import os
import sys

from tests.integrations.pausing import pause
from tests.integrations.runs import ARGUMENTS, Recording, Samples, build_model, collate, library


class Pause(library.TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        pause(args, state.global_step)


def main(output_dir, **arguments):
    args = library.TrainingArguments(output_dir=str(output_dir), **ARGUMENTS | {"save_steps": 4} | arguments)
    last_checkpoint = None
    if os.path.isdir(args.output_dir) and args.do_train and not args.overwrite_output_dir:
        last_checkpoint = library.get_last_checkpoint(args.output_dir)
        if last_checkpoint is None and os.listdir(args.output_dir):
            raise ValueError(f"Output directory ({args.output_dir}) already exists and is not empty.")
    trainer = Recording(
        model=build_model(args),
        args=args,
        train_dataset=Samples(noisy="global"),
        data_collator=collate,
        callbacks=[Pause()],
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint or last_checkpoint)
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main(sys.argv[1], max_steps=14)
