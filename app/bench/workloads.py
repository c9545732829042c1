"""The benchmark's songs, and the least time that an H100's bandwidth and arithmetic allow them."""

from typing import TYPE_CHECKING, NamedTuple

from ...protocol_yue2 import MUSIC, SCORE

if TYPE_CHECKING:
    from ...configuration_yue2 import Yue2Config

H100_BYTES_PER_S, H100_FLOPS = 3.0e12, 790e12
VAE_FLOPS_PER_FRAME = 2.315e9


class Workload(NamedTuple):
    prompt: int
    score: int
    codes: int
    steps: int


WORKLOADS = {"song": Workload(600, 2200, 5400, 32), "clip": Workload(128, 32, 50, 4)}


def floor_seconds(config: "Yue2Config", work: Workload) -> dict[str, float]:
    """In bfloat16. A token step is bound by the bytes it reads; the flow and the VAE by their products."""
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    layers, hidden = config.num_hidden_layers, config.hidden_size
    weights = layers * hidden * (2 * queries + 2 * keys + 3 * config.intermediate_size)

    def phase(start: int, tokens: int, head_rows: int) -> float:
        values = weights + head_rows * hidden + (start + tokens / 2) * layers * 2 * keys
        return tokens * 2 * values / H100_BYTES_PER_S

    prefix, rows = work.prompt + work.score + work.codes, work.codes + 2
    evaluation = 2 * weights * rows + 4 * layers * queries * rows * (prefix + rows)
    seconds = {
        "abc_s": phase(work.prompt, work.score, len(SCORE.tokens)),
        "semantic_s": phase(work.prompt + work.score, work.codes, len(MUSIC.tokens)),
        "acoustic_s": 2 * work.steps * evaluation / H100_FLOPS,
        "vae_s": work.codes * VAE_FLOPS_PER_FRAME / (H100_FLOPS / 2),
    }
    return seconds | {"total_s": sum(seconds.values())}
