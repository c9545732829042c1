"""Builds a fast tokenizer from the release's `qwen.tiktoken`, without tiktoken."""

import base64
from collections.abc import Sequence
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from ..common.errors import RequestError, blame_input
from ..common.files import read_text

ORDINARY_TOKENS = 151643
SPECIAL_TOKENS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<R>", "<S>", "<X>", "<mask>", "<sep>"),
    *(f"<extra_{index}>" for index in range(196)),
    *("<abc>", "</abc>", "<extra_198>", "<extra_199>"),
]
# Text is split by this pattern first, and no token spans two pieces.
PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Byte-level BPE writes a byte that prints as itself, and the others, in order, from U+0100 on.
PRINTING_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
OTHER_BYTES = [byte for byte in range(256) if byte not in PRINTING_BYTES]
STAND_INS = {byte: 256 + index for index, byte in enumerate(OTHER_BYTES)}


def read_tiktoken(path: Path) -> list[bytes]:
    """The bytes of each ordinary token, in the order of their ids."""
    lines = [line.split() for line in read_text(path).splitlines() if line.strip()]
    with blame_input(f"{path} is cut off or damaged; download it again"):
        ranks, tokens = [int(rank) for _, rank in lines], [base64.b64decode(text, validate=True) for text, _ in lines]
    if ranks != list(range(ORDINARY_TOKENS)):
        raise RequestError(f"{path} has {len(tokens)} tokens, not {ORDINARY_TOKENS} in order; download it again")
    return tokens


def build_backend(tokens: Sequence[bytes]) -> Tokenizer:
    """A byte-level BPE tokenizer that encodes text as tiktoken does with these tokens."""
    ranks = {token.decode("latin-1").translate(STAND_INS): rank for rank, token in enumerate(tokens)}
    # tiktoken joins the pair whose result has the lowest rank, so every split of a token is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    backend = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PIECES), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(name, special=True, normalized=False) for name in SPECIAL_TOKENS])
    return backend
