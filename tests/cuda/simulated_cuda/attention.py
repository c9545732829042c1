"""torch's fused attention kernels: which of them a card has, and the varlen flash kernel, which the CPU lacks."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F


def backend_functions(spec):
    """Replacements for the functions of `torch.backends.cuda`."""
    ampere = spec.capability >= (8, 0)
    return {
        "is_built": lambda: True,
        "is_flash_attention_available": lambda: spec.flash,
        "SDPAParams": lambda query, *_: SimpleNamespace(query=query),
        "can_use_flash_attention": lambda params, debug=False: has_flash(spec, params.query.dtype),
        "can_use_efficient_attention": lambda params, debug=False: ampere or params.query.dtype != torch.bfloat16,
        "can_use_cudnn_attention": lambda params, debug=False: ampere and not spec.hip and params.query.itemsize == 2,
    }


def has_flash(spec, dtype):
    return spec.flash and spec.capability >= (8, 0) and dtype.itemsize == 2


def varlen_flash(spec, query, key, value, starts, key_starts, max_q, max_k, dropout, causal, debug, **options):
    """`aten._flash_attention_forward` for one query to a sequence, with the real kernel's demands."""
    if not has_flash(spec, query.dtype):
        raise RuntimeError(f"this {spec.name} has no flash attention for {query.dtype}")
    lengths = options["seqused_k"]
    assert query.ndim == key.ndim == value.ndim == 3, "the 4-D form ignores seqused_k"
    assert starts.dtype == key_starts.dtype == lengths.dtype == torch.int32
    assert starts.tolist() == list(range(len(query) + 1)) and not causal
    rows = []
    for one, start, length in zip(query, key_starts.tolist(), lengths.tolist(), strict=False):
        # The real kernel sizes its work by max_k, and so never sees a key beyond it.
        keys, values = (part[start : start + min(length, max_k)].transpose(0, 1) for part in (key, value))
        row = F.scaled_dot_product_attention(one[:, None], keys, values, scale=options.get("scale"), enable_gqa=True)
        rows.append(row[:, 0])
    return torch.stack(rows), *(torch.zeros(1) for _ in range(4))
