"""Tells whether two runs have the same weights."""

import hashlib

from accelerate.utils import align_module_device

from ..pipeline_yue2 import Yue2Pipeline

SAMPLES_PER_TENSOR = 256


def weights_digest(pipe: Yue2Pipeline) -> str:
    """A hash of evenly spread values from every tensor. Unlike a name, it changes with a folder or a Hub branch."""
    digest = hashlib.sha256()
    for module in (*pipe.model.modules(), *pipe.vae.modules()):
        with align_module_device(module):  # Sequential offload leaves only placeholders in the module.
            for tensor in module.parameters(recurse=False):
                values = tensor.detach().flatten()
                digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
                digest.update(values[:: len(values) // SAMPLES_PER_TENSOR | 1].cpu().float().numpy().tobytes())
    return digest.hexdigest()
