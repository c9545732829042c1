"""Writes code, weights, vocabulary and a model card as one folder for the Hub."""

import logging
import os
import shutil
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..common.files import check_writable, occupied
from ..common.hub import Place
from .recipes import blocks, model_tensors, vae_tensors
from .sources import DEFAULT_MODEL, SYNTHETIC

logger = logging.getLogger("yue2_hf")

CARD, CODE_LICENCE = "README.md", "LICENSE-CODE"
NOTICES = ("LICENSE", "THIRD_PARTY_NOTICES.md")
# A Hub repository cannot be listed offline, so these are asked for by name.
RELEASED_LICENCES = ("licenses/SnakeBeta-NVIDIA-MIT.txt", "licenses/stable-audio-tools-MIT.txt")
# All that an export holds, at its top or in vae/.
WRITTEN = (
    *(CARD, CODE_LICENCE, *NOTICES, "licenses", "vae", "remote", "model_index.json", "*_yue2.py", "modeling_vae.py"),
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
)
CARD_TEXT = """\
---
license: cc-by-nc-4.0
library_name: transformers
pipeline_tag: text-to-audio
{base_model}tags:
- yue2
- music
---

# YuE2 for transformers

YuE2 makes a song from a style and lyrics. It is the work of [Multimodal Art Projection](https://huggingface.co/m-a-p)
(m-a-p), whose official code is `multimodal-art-projection/YuE`. The code here is from yue2-hf {version}, an
implementation that is independent of them.

{notes}

## Use

`REPO` is this repository's name, or its folder. With transformers alone, this draws a score and codec tokens:

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained(REPO, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(REPO, trust_remote_code=True)
tokens = model.generate(**tokenizer.encode_song("slow folk", "[Verse]\\nla la la"), seed=1)
```

With the yue2-hf package, this makes audio:

```python
from yue2_hf import Yue2Pipeline

Yue2Pipeline.from_pretrained(REPO)("slow folk", "[Verse]\\nla la la", seed=1).songs[0].save("song.flac")
```

## Licences

YuE2's weights, and weights made from them, are [CC BY-NC 4.0](https://creativecommons.org/licenses/by-nc/4.0/), with a
permission for individuals and academics to earn from outputs. The terms are in {terms}.

The code is Apache-2.0; see `{code_licence}`.
"""


def is_synthetic(part: Any) -> bool:
    """Told by the values, since a synthetic checkpoint on disk can have any name."""
    vae = part.config.model_type == "yue2_vae"
    name, recipes = ("decoder.layers.0.bias", vae_tensors) if vae else ("model.embed_tokens.weight", model_tensors)
    if part.config.name_or_path == SYNTHETIC:
        return True
    config, found = part.config.to_dict(), part.get_parameter(name)
    if vae:
        config["encoder_config"] |= {"in_channels": config["audio_channels"], "latent_dim": 2 * config["latent_dim"]}
        config["decoder_config"] |= {"out_channels": config["audio_channels"], "latent_dim": config["latent_dim"]}
    made_up = torch.from_numpy(next(blocks(name, recipes(config)[name], seed=0)))[:64].bfloat16()
    return torch.equal(found.flatten()[: len(made_up)].cpu().bfloat16(), made_up)


def model_card(pipe: Any, adapted: bool, has_licence: bool) -> str:
    """Sources and adapters go unnamed: a name may be a path on the user's machine."""
    parts = {"transformer": pipe.model, "VAE": pipe.vae}
    synthetic = [name for name, part in parts.items() if is_synthetic(part)]
    notes = [f"**The {name}'s weights are synthetic: the result is noise, not music.**" for name in synthetic]
    notes.append(f"The transformer is stored in {str(pipe.model.dtype).removeprefix('torch.')}; the VAE is in `vae/`.")
    if adapted:
        notes.append("The weights are changed: LoRA adapters are merged into them, and their terms apply too.")
    return CARD_TEXT.format(
        base_model="" if "transformer" in synthetic else f"base_model: {DEFAULT_MODEL}\n",
        version=__version__,
        notes="\n\n".join(notes),
        terms="`LICENSE`" if has_licence else f"the `LICENSE` file of https://huggingface.co/{DEFAULT_MODEL}",
        code_licence=CODE_LICENCE,
    )


def code_licence() -> str:
    """A clone has the text beside the code, and an installed wheel in its metadata."""
    beside = Path(__file__).parent.parent / "LICENSE"
    if beside.is_file():
        return beside.read_text("utf-8")
    texts = (found.read_text("licenses/LICENSE") for found in metadata.distributions(name="yue2-hf"))
    return next(filter(None, texts), "Apache License 2.0: https://www.apache.org/licenses/LICENSE-2.0\n")


def copy_notices(source: str, target: Path, hub: dict[str, Any]) -> None:
    folder = Path(source)
    if source in ("", SYNTHETIC) or folder.is_file():
        return
    local = [f"licenses/{path.name}" for path in folder.glob("licenses/*") if path.is_file()]
    for name in (*NOTICES, *(local if folder.is_dir() else RELEASED_LICENCES)):
        try:
            found = Place.of(source, hub).find(name)
        except OSError:
            logger.warning(f"Could not get {name} from {source}. If it has one, add it before you upload.")
            continue
        if found is not None:
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(found, target / name)


def check_export_target(folder: Path, overwrite: bool) -> None:
    check_writable(folder)
    if folder.resolve() == Path.cwd():
        raise ValueError("cannot export over the current folder; name a new one")
    check_writable(folder.resolve().parent)
    if not folder.is_dir() or not any(folder.iterdir()):
        return
    if not (folder / CODE_LICENCE).is_file():
        raise FileExistsError(f"{folder} holds other files and is not an export; choose another path")
    if not overwrite:
        raise occupied(folder)
    for path in (*folder.iterdir(), *folder.glob("vae/*")):
        if not any(path.match(pattern) for pattern in WRITTEN):
            raise FileExistsError(f"{path} is not part of an export and would be lost; move it, or choose another path")


def export(
    pipe: Any,
    folder: Path,
    overwrite: bool = False,
    revision: str | None = None,
    vae_revision: str | None = None,
    **access: Any,
) -> None:
    """Adapters are merged into `pipe` for good. The revisions and `access` say where its notices are."""
    check_export_target(folder, overwrite)
    adapters = getattr(pipe.model, "adapters_in_use", [])
    if not all(adapter["fused"] for adapter in adapters):
        pipe.fuse_lora()
    pipe.unload_lora_weights()
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".yue2-export-", dir=folder.parent))
    new, old = staging / "new", staging / "old"
    try:
        for part, target, commit in ((pipe.model, new, revision), (pipe.vae, new / "vae", vae_revision)):
            part.save_pretrained(target)
            copy_notices(str(part.config.name_or_path), target, access | {"revision": commit})
        pipe.tokenizer.save_pretrained(new)
        (new / CODE_LICENCE).write_text(code_licence(), "utf-8")
        (new / CARD).write_text(model_card(pipe, bool(adapters), (new / "LICENSE").is_file()), "utf-8")
        check_export_target(folder, overwrite)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not os.path.lexists(folder):
            old.rename(folder)
        shutil.rmtree(staging, ignore_errors=True)
