"""Writes code, weights, vocabulary and a model card as one folder for the Hub."""

import shutil
from importlib import metadata
from pathlib import Path

from .. import __version__
from ..common.errors import RequestError
from ..common.files import check_overwrite, check_writable, json_bytes, stage_folder
from ..common.hub import Place
from ..modeling.checkpoint import get_place, release_files
from .pretrained import DIFFUSERS_INDEX, INDEX, Components
from .sources import DEFAULT_MODEL
from .synthetic.models import is_synthetic

CARD, CODE_LICENCE = "README.md", "LICENSE-CODE"
NOTICES = ("LICENSE", "THIRD_PARTY_NOTICES.md")
# A Hub repository cannot be listed offline, so these are asked for by name.
RELEASED_LICENCES = ("licenses/SnakeBeta-NVIDIA-MIT.txt", "licenses/stable-audio-tools-MIT.txt")
# All that an export holds, at its top or in vae/. The first release kept its code beside the weights.
WRITTEN = (
    *(CARD, CODE_LICENCE, *NOTICES, "licenses", "vae", "remote", INDEX, "*_yue2.py", "modeling_vae.py"),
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

`REPO` is this repository's name, or its folder. After `pip install torch transformers diffusers accelerate soundfile`:

```python
import soundfile
from transformers import pipeline

sing = pipeline("text-to-audio", model=REPO, trust_remote_code=True)
out = sing("slow folk", lyrics="[Verse]\\nla la la", seed=1)
soundfile.write("song.flac", out["audio"].T, out["sampling_rate"])
```

`DiffusionPipeline.from_pretrained(REPO, trust_remote_code=True)` gives the whole pipeline, which also steers, extends
and streams songs. So does `Yue2Pipeline.from_pretrained(REPO)` with the yue2-hf package.

## Licences

YuE2's weights, and weights made from them, are [CC BY-NC 4.0](https://creativecommons.org/licenses/by-nc/4.0/); see
{terms}. The authors'
[`MODEL_LICENSE`](https://github.com/multimodal-art-projection/YuE/blob/main/MODEL_LICENSE) says who may earn from the
songs.

The code is Apache-2.0; see `{code_licence}`.
"""


def model_card(parts: Components, adapted: bool, has_licence: bool) -> str:
    """Sources and adapters go unnamed: a name may be a path on the user's machine."""
    model = parts["model"]
    synthetic = [name for name, part in (("transformer", model), ("VAE", parts["vae"])) if is_synthetic(part)]
    notes = [f"**The {name}'s weights are synthetic: the result is noise, not music.**" for name in synthetic]
    notes.append(f"The transformer is stored in {str(model.dtype).removeprefix('torch.')}; the VAE is in `vae/`.")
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


def copy_notices(place: Place, target: Path) -> None:
    local = [f"licenses/{path.name}" for path in Path(place.source).glob("licenses/*") if path.is_file()]
    for name in (*NOTICES, *(local if place.is_folder else RELEASED_LICENCES)):
        if (found := place.find(name)) is not None:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(found, target / name)


def check_export_target(folder: Path, overwrite: bool) -> None:
    check_writable(folder)
    if folder.resolve() == Path.cwd():
        raise RequestError("cannot export over the current folder; name a new one")
    check_writable(folder.resolve().parent)
    if not folder.is_dir() or not any(folder.iterdir()):
        return
    check_overwrite(folder, overwrite, None if (folder / CODE_LICENCE).is_file() else "an export")
    for path in (*folder.iterdir(), *folder.glob("vae/*")):
        if not any(path.match(pattern) for pattern in WRITTEN):
            raise FileExistsError(f"{path} is not part of an export and would be lost; move it, or choose another path")


def export(parts: Components, folder: Path, overwrite: bool = False) -> None:
    """Write the folder, whole or not at all. Adapters must have been fused."""
    check_export_target(folder, overwrite)
    parts["model"].check_saveable()
    adapted = bool(getattr(parts["model"], "adapters_in_use", []))
    with stage_folder(folder) as new:
        targets = (parts["model"], new), (parts["vae"], new / "vae")
        for part, target in targets:  # First, since the Hub may be out of reach.
            if (place := get_place(part)) and not Path(place.source).is_file():
                copy_notices(place, target)
        for part, target in targets:
            part.save_pretrained(target)
            release_files(part, folder)
        parts["tokenizer"].save_pretrained(new)
        (new / INDEX).write_bytes(json_bytes(DIFFUSERS_INDEX))
        (new / CODE_LICENCE).write_text(code_licence(), "utf-8")
        (new / CARD).write_text(model_card(parts, adapted, (new / "LICENSE").is_file()), "utf-8")
        check_export_target(folder, overwrite)
