"""What `transformers.pipeline("text-to-audio")` returns for this model."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline, SchedulerMixin
from transformers import Pipeline

from ..common.errors import RequestError
from ..engine.offload import execution_device
from ..modeling.checkpoint import get_place
from ..modeling_vae import Yue2Vae
from ..modeling_yue2 import Yue2ForCausalLM
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer
from .pretrained import Source, find_own_vae, load_scheduler, resolve_vae, suit_dtype_to_device
from .sources import DEFAULT_VAE

Result = dict[str, object]
REFUSED = {
    "batch_size": "a list of styles runs in batches as large as the memory allows",
    "num_workers": "there is nothing to prepare in other processes",
    "return_dict": "the result is always a dict",
}


class Yue2TextToAudioPipeline(Pipeline):
    """Makes songs in transformers' manner. The `Yue2Pipeline` that does the work is the attribute `pipe`.

    Args:
        vae, vae_revision: A loaded VAE, a folder or a Hub id. By default the model's `vae/`, or else the released one.
        scheduler: For the flow. By default the midpoint scheduler.
        options: Those of any pipeline, such as `device`, and defaults for every call.

    Example:
        >>> sing = pipeline("text-to-audio", model=REPO, trust_remote_code=True)
        >>> out = sing("warm piano pop", lyrics="[Verse]\\nHold the last ferry", seed=7)
        >>> soundfile.write("ferry.flac", out["audio"].T, out["sampling_rate"])
    """

    def __init__(
        self,
        model: Yue2ForCausalLM,
        pipeline_class: type[DiffusionPipeline],
        tokenizer: Yue2Tokenizer,
        vae: Yue2Vae | Source | None = None,
        vae_revision: str | None = None,
        scheduler: SchedulerMixin | None = None,
        local_files_only: bool = False,
        **options: object,
    ) -> None:
        refuse_unusable(options)
        place = get_place(model)
        access = (place.access if place else {}) | ({"local_files_only": True} if local_files_only else {})
        source = ((place and find_own_vae(place)) or DEFAULT_VAE) if vae is None else vae
        loaded_vae = resolve_vae(source, vae_revision, access)
        super().__init__(model, tokenizer, **options)
        if options.get("dtype") == "auto":  # The default of pipeline().
            suit_dtype_to_device(model)
        self.pipe = pipeline_class(
            model=model,
            tokenizer=tokenizer,
            scheduler=load_scheduler(None) if scheduler is None else scheduler,
            vae=loaded_vae.to(execution_device(model)),
        )

    def __call__(
        self, text_inputs: str | Iterable[str], lyrics: str | Path | Sequence[str] | None = None, **request: object
    ) -> Result | list[Result] | Iterator[Result | list[Result]]:
        """Make a song, or one for each style of a list. A dataset or a generator yields its songs one by one.

        Args:
            text_inputs: The style.
            lyrics: The words, under tags such as "[Verse]". None asks for an instrumental.
            request: Any argument of `Yue2Pipeline.__call__`, such as `seed`, `abc` or `audio_duration`. They may also
                come in `forward_params` or `generate_kwargs`, as for other text-to-audio models.

        Returns:
            For each song `audio` (float32, [2, samples]), `sampling_rate` and `score` (ABC text, or None). A song that
            failed in a batch has audio of length 0, and its exception under `error`.
        """
        if not isinstance(text_inputs, str | list | tuple) and isinstance(text_inputs, Iterable):
            return (self(style, lyrics, **request) for style in text_inputs)  # type: ignore[misc]
        given: dict[str, Any] = request if lyrics is None else request | {"lyrics": lyrics}
        _, settings, _ = self._sanitize_parameters(**given)
        output = self.forward(self.preprocess(text_inputs), **self._forward_params | settings)
        results = self.postprocess(output)
        return results[0] if len(results) == 1 and not isinstance(text_inputs, list | tuple) else results

    def _sanitize_parameters(
        self,
        forward_params: Mapping[str, object] | None = None,
        generate_kwargs: Mapping[str, object] | None = None,
        **request: object,
    ) -> tuple[Result, Result, Result]:
        request = {**(forward_params or {}), **(generate_kwargs or {}), **request}
        refuse_unusable(request)
        return {}, request, {}

    def preprocess(self, style: object) -> Result:
        return {"style": style}

    def _forward(self, inputs: Result, **request: object) -> Result:
        return dict(self.pipe(inputs["style"], **request))

    def postprocess(self, output: dict[str, list]) -> list[Result]:
        return [
            {"audio": audio, "sampling_rate": output["sampling_rate"], "score": song.abc}
            | ({} if error is None else {"error": error})
            for audio, song, error in zip(output["audios"], output["songs"], output["errors"], strict=True)
        ]

    def save_pretrained(self, save_directory: str | os.PathLike[str], **options: object) -> None:
        """Write the model, the tokenizer, the VAE and the code, so that `pipeline()` loads the folder offline."""
        super().save_pretrained(save_directory, **options)
        self.pipe.vae.save_pretrained(Path(save_directory, "vae"), **options)


def refuse_unusable(options: Mapping[str, object]) -> None:
    for name, reason in REFUSED.items():
        if options.get(name) is not None:
            raise RequestError(f"this pipeline takes no {name}: {reason}")
    if options.get("output_type") == "latent":
        raise RequestError("this pipeline returns audio; for latents, call its `pipe` attribute, a Yue2Pipeline")
