"""A tiny transcriber with made-up weights, for trying things offline. It hears 12 s at a time.

Noise alone would write no beats, so its table of positions spells out six bars of 4/4 at 120 bpm. The audio only
picks the notes, chords, key and section. The reference outputs in the tests were made from these very values.
"""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from ..modeling.checkpoint import tensor_shapes
from ..score.music import Meter
from .configuration_sheetsage2 import SheetSage2Config
from .modeling_sheetsage2 import SheetSage2ForConditionalGeneration
from .vocabulary import EOS, METERS, PITCHES, PROMPT, SAMPLING_RATE, Kind, Vocabulary

VOCABULARY = Vocabulary(12)
# By how much a matrix scales its input, by the end of its name. The others keep its size.
GAINS = {
    **dict.fromkeys(("pointwise_block.4", "conv_block.6", ".attn.out_proj", "encoder_attn.out_proj"), 0.6),
    **dict.fromkeys(("query_proj", "key_proj", "self_attn.q_proj", "self_attn.k_proj"), 1.5),
    **{"encoder_attn.q_proj": 3, "encoder_attn.k_proj": 3, "self_attn.out_proj": 0.3, "fc2": 0.4},
}


def make_config() -> SheetSage2Config:
    encoder = {"hidden_size": 192, "intermediate_size": 224, "num_hidden_layers": 2, "num_attention_heads": 3}
    return SheetSage2Config(
        backbone_config=encoder | {"subsampling_channels": [128, 96, 192], "subsampling_depths": [1, 2, 1]},
        vocab_size=VOCABULARY.size,
        hidden_size=128,
        intermediate_size=160,
        decoder_layers=2,
        num_attention_heads=2,
        max_output_seq_len=384,
        input_audio_length=float(VOCABULARY.seconds),
    )


def draw_noise(name: str, shape: tuple[int, ...], deviation: float, mean: float = 0) -> Tensor:
    """Uniform noise that is seeded by `name`, and cut to multiples of 1/512 that bfloat16 holds exactly."""
    unit = 2 * np.random.RandomState(zlib.crc32(name.encode())).random_sample(shape) - 1
    values = torch.from_numpy(np.round((mean + deviation * math.sqrt(3) * unit) * 512) / 512 + 0.0).float()
    return (values.view(torch.int32) & -(2**16)).view(torch.float32)


def draw_tensor(name: str, shape: tuple[int, ...]) -> Tensor:
    name = name.removeprefix("encoder.")
    module = name.removesuffix(".weight")
    if "pointwise_block.3" in name:
        return draw_noise(name, shape, 0.1 if name.endswith(".bias") else 0.5)
    if name.endswith(".bias"):
        return draw_noise(name, shape, 0.05)
    if len(shape) == 1:
        return draw_noise(module, shape, 0.1, mean=1)
    gain = next((gain for ending, gain in GAINS.items() if module.endswith(ending)), 1)
    return draw_noise(module, shape, gain / math.sqrt(math.prod(shape[1:])))


def make_front_end() -> dict[str, Tensor]:
    """A Hann window and mel triangles, rounded so that no library's last bit shows."""
    corners = 700 * ((1 + SAMPLING_RATE / 1400) ** np.linspace(0, 1, 130) - 1)
    bins = np.linspace(0, SAMPLING_RATE / 2, 1025)
    filters = np.stack([np.interp(bins, corners[at : at + 3], [0, 1, 0]) for at in range(128)], axis=1)
    exact = {"spectrogram.window": np.hanning(2049)[:-1], "mel_scale.fb": filters}
    tensors = {name: torch.from_numpy(np.round(values * 2**24) / 2**24).float() for name, values in exact.items()}
    tensors |= {"mel_mean": draw_noise("mel_mean", (128,), 3), "mel_std": draw_noise("mel_std", (128,), 2, mean=14)}
    return {f"encoder.feature_extractor.{name}": tensor for name, tensor in tensors.items()}


def list_favoured_ids() -> list[range]:
    """For each token after the prompt. A beat has a sung note, and a played one follows half a beat later."""
    ids, favoured = VOCABULARY.ids, list[range]()

    def pick(kind: Kind, index: int, count: int = 1) -> range:
        return ids[kind][index : index + count]

    for beat in range(24):
        favoured += [pick(Kind.SHIFT, 2 if beat else 0), pick(Kind.TIME, 50 * beat + (0, 2, -1, 1)[beat % 4])]
        favoured += [] if beat else [pick(Kind.METER, METERS.index(Meter(4, 4)))]
        favoured += [pick(Kind.POSITION, 2 * (beat % 4))]
        favoured += [] if beat else [ids[Kind.SECTION], ids[Kind.KEY]]
        favoured += [] if beat % 4 else [range(ids[Kind.TRIAD].start, ids[Kind.CHORD].stop)]
        favoured += [pick(Kind.PITCH, 57, 23), pick(Kind.LENGTH, 0, 5)]
        favoured += [pick(Kind.SHIFT, 2), pick(Kind.PITCH, PITCHES + 48, 37)]
    return [*favoured, range(EOS, EOS + 1)]


def make_tensors(config: SheetSage2Config) -> dict[str, Tensor]:
    shapes = tensor_shapes(SheetSage2ForConditionalGeneration, config)
    tokens = draw_noise("token_embedding", shapes["token_embedding.weight"], 0.25)
    positions = draw_noise("embed_positions", shapes["decoder.embed_positions.weight"], 1.5)
    half = config.hidden_size // 2
    # The favoured tokens share half of their rows with the position before them. BART's positions begin at row 2.
    for row, ids in enumerate(list_favoured_ids(), len(PROMPT) + 1):
        tokens[ids.start : ids.stop, :half] = shared = draw_noise(f"slot {ids.start}", (half,), 0.75)
        positions[row, :half] = 4 * shared
    tokens[list(VOCABULARY.ids[Kind.TRIAD])] *= 2  # Only the grammar keeps these from winning.
    special = make_front_end() | {
        "token_embedding.weight": tokens,
        "decoder.embed_positions.weight": positions,
        "layer_weight": draw_noise("layer_weight", shapes["layer_weight"], 0.5),
    }
    return {name: special[name] if name in special else draw_tensor(name, shape) for name, shape in shapes.items()}


def make_synthetic_transcriber(**options: object) -> SheetSage2ForConditionalGeneration:
    config = make_config()
    return SheetSage2ForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=make_tensors(config), **options
    )
