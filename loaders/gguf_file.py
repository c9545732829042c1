"""yue2.cpp's GGUF file: the transformer under the release's names, quantized or not, with the release's config."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..common.errors import RequestError, blame_input
from ..common.extras import require
from ..common.files import parse_json
from ..configuration_yue2 import Yue2Config
from ..modeling.checkpoint import check_not_zeroed, check_tensors, tensor_shapes
from ..modeling_yue2 import Yue2ForCausalLM
from .synthetic.recipes import sinusoid

CONFIG_KEY, POSITIONS = "yue2.config_json", "latent_pos_embed.pe"
BLOCK_ROWS = 4096  # Dequantized at a time, since the whole embedding would take 1.5 GB in float32.


class GgufFile:
    """Opening it reads only the header. The weights are dequantized on loading, so they take their full memory."""

    dtype = torch.bfloat16

    def __init__(self, path: Path) -> None:
        self.path, self.gguf = path, require("gguf", "gguf")
        with blame_input(f"{path} is cut off, damaged or not a GGUF file; download it again"):
            # Mapped copy-on-write, as torch takes no read-only arrays.
            reader = self.gguf.GGUFReader(path, "c")
            keys = reader.fields.keys() & {"general.architecture", CONFIG_KEY}
            fields = {key: reader.fields[key].contents() for key in keys}
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}
        self._check_layout(fields.get("general.architecture"), CONFIG_KEY in fields)
        values = parse_json(str(fields[CONFIG_KEY]), f"{CONFIG_KEY} in {path}")
        if not isinstance(values, dict) or values.get("model_type", "yue2") != "yue2":
            raise RequestError(f"{CONFIG_KEY} in {path} is not the config of a YuE2 model")
        with blame_input(f"{CONFIG_KEY} in {path} has a wrong setting"):
            self.config = Yue2Config.from_dict(values)
        # GGUF lists a tensor's axes from the last to the first.
        self.shapes = {name: tuple(map(int, reversed(tensor.shape))) for name, tensor in self.tensors.items()}

    def _check_layout(self, architecture: object, has_config: bool) -> None:
        if architecture == "yue2" and has_config:
            return
        if architecture == "yue2" and "token_embd.weight" in self.tensors:
            found = "HOT-Step's GGUF, which has another layout"
        elif architecture == "audiocpp":
            found = "audio.cpp's GGUF, which has another layout"
        elif architecture == "yue2-vae":
            found = "the GGUF of the VAE, which is taken from the release instead"
        else:
            found = f"a GGUF of the architecture {architecture!r:.60}, without {CONFIG_KEY}"
        raise RequestError(f"{self.path} is {found}; only yue2.cpp's GGUFs of the transformer load (YuE2-3B-*.gguf)")

    def check_model(self) -> None:
        """Refuse missing, unknown, misshapen or damaged tensors, before the slow work."""
        if self.config.num_hidden_layers > len(self.tensors):
            raise RequestError(f"{self.path} has too few tensors for its {self.config.num_hidden_layers} layers")
        needed = tensor_shapes(Yue2ForCausalLM, self.config)
        check_tensors(self.path, {POSITIONS: needed[POSITIONS]} | self.shapes, needed)
        for name, tensor in self.tensors.items():
            check_not_zeroed(self.path, name, self.shapes[name], torch.from_numpy(tensor.data))
            with blame_input(f"{name} in {self.path} is {tensor.tensor_type.name}, which the gguf package cannot read"):
                self._dequantize(name, slice(0, 1))

    def model_tensors(self, dtype: torch.dtype) -> dict[str, Tensor]:
        tensors = {name: torch.empty(shape, dtype=dtype, device="cpu") for name, shape in self.shapes.items()}
        for name, target in tensors.items():
            rows = target.view(-1, target.shape[-1])
            for start in range(0, len(rows), BLOCK_ROWS):
                block = slice(start, start + BLOCK_ROWS)
                rows[block] = self._dequantize(name, block)
        if POSITIONS not in tensors:
            # yue2.cpp leaves out this table and computes it. The release stores it in bfloat16.
            frames, width = self.config.max_latent_frames, self.config.hidden_size
            table = torch.from_numpy(sinusoid(0, frames, width)).view(frames, width)
            tensors[POSITIONS] = table.bfloat16().to(dtype)
        return tensors

    def _dequantize(self, name: str, rows: slice) -> Tensor:
        tensor = self.tensors[name]
        return torch.from_numpy(self.gguf.dequantize(np.atleast_2d(tensor.data)[rows], tensor.tensor_type))
