"""The repository as remote code, in processes that can import only the packages that the model card names."""

import json
import re
import textwrap
from importlib import metadata

import hub
import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import LYRICS, QUICK, ROOT, SHORT, STYLE, run_python

from yue2_hf import Yue2Pipeline
from yue2_hf.loaders.export import export
from yue2_hf.loaders.text_to_audio import Yue2TextToAudioPipeline
from yue2_hf.remote.entry import code_files, save_code

PRELUDE = f"""
import json, pickle, numpy, torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, pipeline

STYLE, REQUEST = {STYLE!r}, {QUICK | {"lyrics": LYRICS, "seed": 1}!r}

def sing(name, repo, **options):
    singer = pipeline("text-to-audio", model=repo, trust_remote_code=True, **options)
    assert type(singer.model).__module__.startswith("transformers_modules")
    out = singer(STYLE, **REQUEST)
    assert set(out) == {{"audio", "sampling_rate", "score"}} and out["sampling_rate"] == 48000 and out["score"]
    numpy.save(name, out["audio"])
    return singer

def diffuse(name, repo, **options):
    from diffusers import DiffusionPipeline

    pipe = DiffusionPipeline.from_pretrained(repo, trust_remote_code=True, **options)
    song = pipe(STYLE, **REQUEST).songs[0]
    song.save(name + ".flac")
    numpy.save(name, song.audio)
    return pipe
"""


def modules_beyond_the_card():
    """Every installed module that the card's `pip install` line would not bring, and Numba, which is optional."""
    wanted = re.search(r"^pip install (torch .*)", (ROOT / "README.md").read_text(), re.MULTILINE)[1].split()
    names = {canonicalize_name(Requirement(word.strip('"')).name) for word in wanted} - {"numba"}
    queue = list(names)
    for name in queue:
        for need in map(Requirement, metadata.requires(name) or ()):
            needed = canonicalize_name(need.name)
            if needed not in names and (need.marker is None or need.marker.evaluate({"extra": ""})):
                names.add(needed)
                queue.append(needed)
    owners = metadata.packages_distributions()
    return ["yue2_hf", *(module for module in owners if not names & set(map(canonicalize_name, owners[module])))]


def run_remote(script, *arguments, **options):
    hide = f"import sys\nfor name in {modules_beyond_the_card()}: sys.modules.setdefault(name, None)"
    return run_python(hide + PRELUDE + textwrap.dedent(script), *arguments, **options)


def assert_audio(folder, names, pipe):
    expected = pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0].audio
    for name in names:
        assert np.load(folder / f"{name}.npy").tobytes() == expected.tobytes(), name


def test_folders_give_the_packages_audio(release, pipe, tmp_path):
    export(pipe.components, tmp_path / "export")
    script = f"""
    clone, weights, vae = sys.argv[1], "release/YuE2-3B", "release/YuE2-Vae"
    sys.modules["diffusers"] = None
    model = AutoModelForCausalLM.from_pretrained("export", trust_remote_code=True, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained("export", trust_remote_code=True)
    assert model.config._attn_implementation == "eager"
    assert AutoModel.from_pretrained("export/vae", trust_remote_code=True).count_samples(1) == 1856
    print(model.generate(**tokenizer.encode_song(STYLE, REQUEST["lyrics"]), seed=1, **{SHORT!r}).tolist())
    del sys.modules["diffusers"]

    singer = sing("clone", clone, model_kwargs={{"weights_repo": weights}}, vae=vae, dtype="float32")
    assert type(pickle.loads(pickle.dumps(singer.model.config))) is type(model.config)
    singer.save_pretrained("model")
    assert not json.load(open("model/config.json"))["weights_repo"]
    sing("model", "model", tokenizer=tokenizer)
    sing("export", "export", tokenizer=tokenizer)

    pipe = diffuse("whole", clone, weights_repo=weights, vae=vae, tokenizer=tokenizer, dtype=torch.float32)
    pipe.save_pretrained("pipeline")
    diffuse("pipeline", "pipeline")
    diffuse("whole-export", "export", tokenizer=tokenizer, device_map="cpu")
    """
    printed = run_remote(script, ROOT, cwd=tmp_path, HF_HUB_OFFLINE="1")
    tokens = pipe.model.generate(**pipe.tokenizer.encode_song(STYLE, LYRICS), seed=1, **SHORT)
    assert json.loads(printed) == tokens.tolist()
    assert_audio(tmp_path, ["clone", "model", "export", "whole", "pipeline", "whole-export"], pipe)


def test_hub_ids_give_the_packages_audio(release, checkpoint, load, tmp_path):
    (pipe := load(dtype="bfloat16")).save_pretrained(tmp_path / "saved")
    repos = {f"m-a-p/{name}": {"main": release / name} for name in ("YuE2-3B", "YuE2-Vae")}
    repos["m-a-p/YuE2-3B"]["other"] = checkpoint("tiny-variant") / "YuE2-3B"
    repos |= {"us/code": {"v1": ROOT}, "us/saved": {"main": tmp_path / "saved"}}
    script = """
    import huggingface_hub

    options = {"revision": "v1", "token": "secret"}
    tokenizer = sing("first", "us/code", model_kwargs={"cache_dir": "cache"}, **options).tokenizer
    diffuse("second", "us/code", revision="v1", cache_dir="cache", tokenizer=tokenizer)
    diffuse("saved", "us/saved", tokenizer=tokenizer)
    other = AutoModel.from_pretrained(
        "us/code", trust_remote_code=True, weights_revision="other", cache_dir="cache", **options
    )
    print(other.config.num_hidden_layers, other.lm_head.weight[0, 0].item())

    huggingface_hub.constants.HF_HUB_OFFLINE = True
    for name in [name for name in sys.modules if name.endswith("remote.entry")]:
        del sys.modules[name]
    sing("offline", "us/code", model_kwargs={"cache_dir": "cache"}, **options)
    """
    with hub.serve(repos, tokens=dict.fromkeys(("m-a-p/YuE2-3B", "m-a-p/YuE2-Vae"), "secret")) as (url, asked):
        printed = run_remote(script, cwd=tmp_path, HF_ENDPOINT=url)
    assert_audio(tmp_path, ["first", "second", "saved", "offline"], pipe)
    other = load("tiny-variant", "bfloat16").model
    assert printed == f"{other.config.num_hidden_layers} {other.lm_head.weight[0, 0].item()}\n"
    assert not [path for path in asked if re.search(r"m-a-p.*\.py$|/(app|tests|vae/remote)/", path)]
    assert not list(tmp_path.glob("hf/hub/models--m-a-p*"))


def test_all_code_but_the_applications_travels(tmp_path):
    stays = {"app", "benchmarks", "build", "examples", "tests", "__main__.py", "extras.py"}
    sources = (path for top in ROOT.glob("[!.]*") if top.name not in stays for path in (top, *top.rglob("*")))
    assert set(code_files(ROOT).values()) == {path for path in sources if path.suffix == ".py"}
    (tmp_path / "remote").mkdir()
    for name in ("__init__.py", "remote/yue2_hf.of_an_older_release.py"):
        (tmp_path / name).write_text("old")
    save_code(tmp_path)
    saved = {module: path.read_bytes() for module, path in code_files(tmp_path).items()}
    assert saved == {module: path.read_bytes() for module, path in code_files(ROOT).items()}
    assert any(module.endswith("_kernels") for module in saved)
    # push_to_hub() looks one folder deep, and the user's own files stay.
    assert all(path.is_file() for path in tmp_path.glob("remote/*")) and (tmp_path / "__init__.py").read_text() == "old"


def test_the_text_to_audio_pipeline_has_transformers_habits(pipe):
    sing = Yue2TextToAudioPipeline(pipe.model, Yue2Pipeline, pipe.tokenizer, vae=pipe.vae, seed=1, **QUICK)
    expected = [song.audio for song in pipe([STYLE, "jazz"], LYRICS, seed=[1, 2], **QUICK).songs]
    found = {
        0: [sing(STYLE, LYRICS), *sing([STYLE], lyrics=LYRICS), *sing(iter([STYLE]), LYRICS)],
        1: [sing("jazz", forward_params={"lyrics": LYRICS, "seed": 2}), sing([STYLE, "jazz"], LYRICS, seed=[1, 2])[1]],
    }
    for index, results in found.items():
        for result in results:
            np.testing.assert_allclose(result["audio"], expected[index], atol=1e-4, rtol=0)
    takes = sing(STYLE, LYRICS, num_waveforms_per_prompt=2, output_type="pt")
    assert len(takes) == 2 and not torch.equal(takes[0]["audio"], takes[1]["audio"])
    for name, value in {"batch_size": 2, "output_type": "latent", "tempo": 90}.items():
        with pytest.raises((TypeError, ValueError), match="latents" if value == "latent" else name):
            sing(STYLE, **{name: value})
