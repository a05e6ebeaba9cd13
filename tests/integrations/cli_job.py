"""A tiny local model, tokenizer, dataset and YAML for `paddleformers-cli train`."""

import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers

from tests.integrations.runs import build_model

WORDS = [f"w{number}" for number in range(60)]
SETTINGS = {"stage": "SFT", "fine_tuning": "full", "model_name_or_path": "./model", "device": "cpu"}
SETTINGS |= {
    "train_dataset_path": "data.jsonl",
    "train_dataset_type": "erniekit",
    "train_dataset_prob": "1.0",
}
SETTINGS |= {"eval_dataset_path": "data.jsonl", "use_template": False, "max_seq_len": 16, "packing": False}
SETTINGS |= {"mix_strategy": "concat", "do_train": True, "max_steps": 40, "save_steps": 16, "seed": 7}
SETTINGS |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1, "learning_rate": 0.01}
SETTINGS |= {"logging_steps": 1, "compute_type": "float32", "_attn_implementation": "eager"}
SETTINGS |= {"amp_master_grad": False, "split_param": False, "max_grad_norm": 0, "sharding": ""}
SETTINGS |= {"fuse_swiglu": False, "apply_rope_fusion": False}
SETTINGS |= {"use_attn_mask_startend_row_indices": False, "report_to": "none", "disable_tqdm": True}
SETTINGS |= {"custom_register_path": "register.py"}
# The command runs this file, which is meant for chat templates.
REGISTER = """
from paddleformers.trainer.trainer_callback import PrinterCallback
from tests.integrations.pausing import pause
PrinterCallback.on_step_end = lambda self, args, state, control, **others: pause(args, state.global_step)
"""


def prepare(folder):
    (folder / "register.py").write_text(REGISTER)
    build_model().save_pretrained(str(folder / "model"))
    vocabulary = {word: index for index, word in enumerate(["<unk>", "<s>", "</s>", "<pad>", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "model" / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "model" / "tokenizer_config.json").write_text(json.dumps(config | {"pad_token": "<pad>"}))
    draw = random.Random(0).choices
    samples = [{"src": " ".join(draw(WORDS, k=4)), "tgt": " ".join(draw(WORDS, k=4))} for _ in range(30)]
    (folder / "data.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    (folder / "x.yaml").write_text(
        "".join(f"{key}: {json.dumps(value)}\n" for key, value in SETTINGS.items())
    )
