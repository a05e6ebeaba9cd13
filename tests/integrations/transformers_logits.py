"""Run in the environment of transformers: load each model folder, and save its logits and a copy of it."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

for folder in map(Path, sys.argv[2:]):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder / "hf", local_files_only=True, output_loading_info=True, attn_implementation="eager"
    )
    with torch.no_grad():
        logits = model.eval()(torch.tensor(json.loads(sys.argv[1])) % model.config.vocab_size).logits
    np.save(folder / "logits.npy", logits.float().numpy())
    faults = {name: sorted(map(str, keys)) for name, keys in report.items() if keys}
    (folder / "report.json").write_text(json.dumps({"faults": faults, "dtype": str(model.dtype)}))
    model.save_pretrained(folder / "saved")
