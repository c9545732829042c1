"""Train a LoRA on saved songs: python examples/train_lora.py SONG [SONG ...] -o my-lora

This runs `yue2-hf train`. To write a loop of your own, start from workflows/lora_training.py.
"""

import runpy
import sys

sys.argv[1:1] = ["train"]
runpy.run_module("yue2_hf", run_name="__main__")
