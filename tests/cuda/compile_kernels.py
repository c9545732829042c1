"""Compiles every launch of a song, at the release's sizes, for cards that need not be present.

`python tests/cuda/compile_kernels.py 80 90` prints a JSON line for each binary: its registers, the bytes that it
spills, and its shared memory. TRITON_INTERPRET must not be set.
"""

import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from yue2_hf import Yue2Config, Yue2ForCausalLM
from yue2_hf.engine.batch_state import BatchState, Hooks
from yue2_hf.engine.cache import SlotCache
from yue2_hf.engine.cuda import decode, layers, sampler, vae
from yue2_hf.engine.int8 import quantize
from yue2_hf.engine.sequence import TokenSequence
from yue2_hf.modeling_vae import Snake
from yue2_hf.protocol_yue2 import MUSIC, SCORE


@torch.no_grad()
def launch_everything():
    with torch.device("meta"):
        model = Yue2ForCausalLM(Yue2Config(num_hidden_layers=1)).bfloat16().to_empty(device="cpu")
    body, cpu = model.model, torch.device("cpu")
    rows, index = torch.zeros(1, 2048, dtype=torch.bfloat16), torch.zeros(1, dtype=torch.long)
    logits = rows.new_empty(1, model.config.vocab_size)

    def attend(module, query, key, value):
        return query.transpose(1, 2), None

    layers.run_layer(body.layers[0].parts(True), rows[None], body.rotary(index[None], rows.dtype), attend)
    for paths, dtype in (([], rows.dtype), (["token"], torch.int8)):
        quantize(model, paths)
        cache = SlotCache(model.config, 1, cpu, dtype)
        cache.grow(1024)
        hidden = decode.run_layers(body, cache, (rows, rows), rows, index, index)
    for phase in (SCORE, MUSIC):
        part = slice(phase.columns.start, phase.columns.stop)
        decode.run_head(body, hidden, model.lm_head.weight[part], logits[:, part])
        state = BatchState.for_model(model, 2)
        state.add(TokenSequence(phase, [1], phase.defaults, 0, [2], 1.5 if phase == MUSIC else 1))
        sampler.draw_phases(state, logits, index)
        if phase == SCORE:
            sampler.draw_with_processors(state, logits, index, Hooks(), lambda key, step: step())
    signal = torch.zeros(1, 64, 1024)
    vae.activate(vae.ConvOutput(signal, torch.zeros(64), signal), Snake(64), summed=signal)


def resources(binary, capability):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        if spilled:  # The stack also holds arrays, such as the one that `sin` has for huge angles.
            (ptx := Path(folder, "kernel.ptx")).write_text(binary.asm["ptx"])
            target = re.search(r"\.target (\w+)", binary.asm["ptx"])[1]
            ptxas = get_ptxas(capability) if inspect.signature(get_ptxas).parameters else get_ptxas()  # Triton 3.5.
            command = [ptxas.path, "-v", "--fmad=false", f"--gpu-name={target}", ptx, "-o", cubin]
            report = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
            spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
    return {"registers": registers, "spilled": spilled, "shared": binary.metadata.shared}


def compile_for(capability):
    target, seen = GPUTarget("cuda", capability, 32), set()
    backend = make_backend(target)

    def run(kernel, *arguments, grid, warmup, **options):
        """Specializes the kernel on its arguments, as a real launch does."""
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        parsed, *source = kernel._pack_args(backend, options, *bind(*arguments, **options))
        binary = triton.compile(ASTSource(kernel, *source), target=target, options=vars(parsed))
        if binary.hash not in seen:
            seen.add(binary.hash)
            print(json.dumps({"capability": capability, "kernel": binary.name, **resources(binary, capability)}))

    with mock.patch.object(JITFunction, "run", run):
        launch_everything()


if __name__ == "__main__":
    for capability in sys.argv[1:]:
        compile_for(int(capability))
