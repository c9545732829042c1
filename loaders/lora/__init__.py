"""LoRA adapters: their files, the layouts of other trainers, and the methods of the pipeline."""
