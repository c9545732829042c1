"""What other tools call this model's modules in a LoRA's keys."""

import re

from torch import Tensor

TOKEN, ACOUSTIC = "token", "acoustic"
ROLES = {
    "down": r"lora_A(\.\w+)?\.weight|lora_A|lora_down\.weight|A",
    "up": r"lora_B(\.\w+)?\.weight|lora_B|lora_up\.weight|B",
    "alpha": "alpha",
    "diff": "diff",
    "diff_b": "diff_b",
    "weight": r"(base_layer\.|modules_to_save\.\w+\.)?weight",
    "bias": r"(base_layer\.|modules_to_save\.\w+\.)?bias",
}
KEY = re.compile(rf"(?P<stem>.+?)\.(?:{'|'.join(f'(?P<{role}>{ending})' for role, ending in ROLES.items())})")
PREFIX = re.compile(
    r"(?:base_model\.model\.|adapters\.|yue2\.|(?P<token>text_encoders\.|transformer\.ar\.|lora_unet_ar_)"
    r"|(?P<acoustic>(?:model\.)?diffusion_model\.|transformer\.nar\.|lora_unet_nar_))?"
)
LAYER = re.compile(r"(?:(?:model\.)?(?:layers|blk)\.|blocks_)(\d{1,4})[._](.+)")
# musubi-tuner trains a fused projection as one pair of matrices for each of its parts, with one alpha for all.
SPLIT_KEY = re.compile(
    r"(?P<start>.+_)(?P<fused>qkv_proj|gate_up_proj)\.(?P<side>lora_down|lora_up)\.(?P<at>\d)\.weight"
)
# Methods other than LoRA, by a part of their keys.
VARIANTS = {"lokr_": "LoKr", "hada_": "LoHa", "dora_scale": "DoRA", "lora_magnitude_vector": "DoRA", "oft_": "OFT"}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
TOKEN_PARTS = (
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "q_norm", "k_norm")),
    *(f"mlp.{name}" for name in ("gate_proj", "up_proj", "gate_up_proj", "down_proj")),
    "input_layernorm",
    "post_attention_layernorm",
)
ACOUSTIC_TWIN = {part: f"nar_{part}".replace("post_attention", "pre_mlp") for part in TOKEN_PARTS}
GGUF_PARTS = {
    **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "output")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
# By the name with every separator as an underscore, since sliders write separators as hyphens.
PARTS = {
    **{part.replace(".", "_"): part for part in (*TOKEN_PARTS, *ACOUSTIC_TWIN.values())},
    **GGUF_PARTS,
    **{f"nar_{name}": ACOUSTIC_TWIN[part] for name, part in GGUF_PARTS.items()},
}
ACOUSTIC_ENDS = ("vae2llm", "llm2vae", "time_embedder.mlp.0", "time_embedder.mlp.2")
SHARED_NORM = "model.norm"
ENDS = {
    **{name: name for name in (*ACOUSTIC_ENDS, "lm_head", "model.embed_tokens", SHARED_NORM)},
    **{name.replace(".", "_"): name for name in ACOUSTIC_ENDS},
    "model.lm_head": "lm_head",
    "time_embd.0": "time_embedder.mlp.0",
    "time_embd.1": "time_embedder.mlp.2",
}


def module_of(stem: str, branch: str | None) -> str | None:
    """Our name for the module in a key, or None. `branch` is the path that the file's metadata names, if any."""
    prefix = PREFIX.match(stem)
    assert prefix
    name = stem[prefix.end() :].replace("-", ".")
    if not (layer := LAYER.fullmatch(name)):
        return ENDS.get(name)
    part = PARTS.get(layer[2].replace(".", "_"))
    if part and (prefix["acoustic"] or (branch == ACOUSTIC and not prefix["token"])):
        part = ACOUSTIC_TWIN.get(part, part)
    return part and f"model.layers.{int(layer[1])}.{part}"


def rename_split_keys(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give each part of a split projection its own name, as in `..._k_proj.lora_up.weight`, and its own alpha."""
    renamed = dict(tensors)
    for key, tensor in tensors.items():
        match = SPLIT_KEY.fullmatch(key)
        if match is None or int(match["at"]) >= len(FUSED[match["fused"]]):
            continue
        stem = match["start"] + FUSED[match["fused"]][int(match["at"])]
        if (name := f"{stem}.{match['side']}.weight") in tensors:
            continue  # Left as it is, the key is refused.
        del renamed[key]
        renamed[name] = tensor
        if (alpha := f"{match['start']}{match['fused']}.alpha") in tensors:
            renamed.pop(alpha, None)
            renamed[f"{stem}.alpha"] = tensors[alpha]
    return renamed
