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


def efficient_attention(spec, query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, scale=None):
    """`aten._scaled_dot_product_efficient_attention` with a bias, in the real kernel's layouts."""
    if spec.capability < (8, 0) and query.dtype == torch.bfloat16:
        raise RuntimeError(f"this {spec.name} has no memory-efficient attention for bfloat16")
    assert bias.shape == (*query.shape[:3], key.shape[2]) and bias.dtype == query.dtype and not is_causal
    assert all(part.stride(-1) == 1 for part in (query, key, value, bias))
    scores = query.float() @ key.float().mT * (scale or query.shape[3] ** -0.5) + bias
    output = (scores.softmax(-1) @ value.float()).to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    log_sums = F.pad(scores.logsumexp(-1), (0, -query.shape[2] % 32), value=torch.inf)
    return output, log_sums, torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)


def fused_rms_norm(hidden, shape, weight, eps):
    """`aten._fused_rms_norm`, which is one kernel on a card and several on the CPU. It also returns its statistic."""
    factor = torch.rsqrt(hidden.float().square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps)
    return (hidden * factor * (1 if weight is None else weight)).to(hidden.dtype), factor
