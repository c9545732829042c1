"""Runs YuE2's token path on llama.cpp, as a Qwen3 with some rows of the vocabulary. For cpu_speed.py."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import llama_cpp

if TYPE_CHECKING:
    from yue2_hf import Yue2ForCausalLM

# A pass that is not causal has to fit in one batch.
CONTEXT, BATCH = 6144, 2048
ERROR_LEVEL = 4


@llama_cpp.llama_log_callback
def log_errors(level: int, text: bytes, _: object) -> None:
    if level == ERROR_LEVEL:
        print(text.decode(), end="")


def write_gguf(model: "Yue2ForCausalLM", columns: range, kind: str, path: Path) -> None:
    """Write the token path, with these rows of the embedding and the head. `kind` is BF16 or Q8_0."""
    config, partial = model.config, path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "qwen3", use_temp_file=True)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(len(columns))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        if (target := names.get_name(name, try_suffixes=[".weight"])) is None:
            continue  # It belongs to the acoustic path.
        values = (tensor[columns.start : columns.stop] if len(tensor) == config.vocab_size else tensor).float().numpy()
        stored = gguf.GGMLQuantizationType["F32" if values.ndim == 1 else kind]
        writer.add_tensor(target, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)


@contextmanager
def open_context(path: Path, threads: int, flash: bool) -> Iterator[llama_cpp.llama_context_p]:
    llama_cpp.llama_log_set(log_errors, None)
    llama_cpp.llama_backend_init()
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_batch, settings.n_ubatch = CONTEXT, BATCH, BATCH
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = int(flash)
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model or not (context := llama_cpp.llama_init_from_model(model, settings)):
        raise RuntimeError(f"llama.cpp cannot open {path}")
    try:
        yield context
    finally:
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)


def feed(context: llama_cpp.llama_context_p, count: int) -> None:
    """Every row is an output, since llama.cpp leaves the others out of the last layer's products."""
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(llama_cpp.llama_get_model(context)))
    for start in range(0, count, BATCH):
        tokens = [(index + 1) % vocabulary for index in range(start, min(start + BATCH, count))]
        ids, wanted = (llama_cpp.llama_token * len(tokens))(*tokens), (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        batch = llama_cpp.llama_batch_get_one(ids, len(ids))
        batch.logits = wanted
        if status := llama_cpp.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
    llama_cpp.llama_synchronize(context)


def save_keys(narrow: Path, count: int, threads: int, flash: bool, path: Path) -> None:
    """Save a cache of `count` keys. A narrow model with the same heads fills one in a fraction of the time."""
    with open_context(narrow, threads, flash) as context:
        feed(context, count)
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(context, 0))()
        llama_cpp.llama_state_seq_get_data(context, state, len(state), 0)
    path.write_bytes(state)


def prepare_passes(
    path: Path, keys: Path, threads: int, flash: bool, sizes: Sequence[tuple[int, int]]
) -> Iterator[Callable[[], None]]:
    """For each (keys, rows), a function that runs it. A pass of several rows is not causal, like a flow evaluation."""
    state = bytearray(keys.read_bytes())
    with open_context(path, threads, flash) as context:
        memory = llama_cpp.llama_get_memory(context)
        for length, rows in sizes:
            buffer = (ctypes.c_uint8 * len(state)).from_buffer(state)
            if not llama_cpp.llama_state_seq_set_data(context, buffer, len(state), 0):
                raise RuntimeError(f"llama.cpp cannot restore {keys}")
            llama_cpp.llama_set_causal_attn(context, rows == 1)

            def run(length: int = length, rows: int = rows) -> None:
                llama_cpp.llama_memory_seq_rm(memory, 0, length, -1)
                feed(context, rows)

            yield run
            if llama_cpp.llama_memory_seq_pos_max(memory, 0) != length + rows - 1:
                raise RuntimeError(f"the pass did not follow {length} keys")
