"""The examples in the README and the docs run as written, with the tiny checkpoint under the release's names."""

import json
import re
import shlex
import shutil
import tomllib

import hub
import pytest
import soundfile
from support import ROOT, run_python
from transformers import GenerationConfig

from yue2_hf.loaders import pretrained
from yue2_hf.loaders.synthetic.models import synthetic_model

# Synthetic weights go on for hundreds of tokens, so the model's generation config ends the songs early.
EARLY_END = {"abc_sampling": {"max_tokens": 10}, "max_new_tokens": 30}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def script_of(page):
    """A page's Python blocks and `yue2-hf` commands, in order, as one program."""
    lines = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            lines.append(block)
        elif language == "sh":
            commands = re.findall(r"(?:^|&& )yue2-hf (.*)", block.replace("\\\n", ""), re.MULTILINE)
            lines += [f"assert main({shlex.split(command, comments=True)!r}) == 0" for command in commands]
    return "\n".join(lines)


def test_the_readmes_examples_run(release, tmp_path):
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=shutil.ignore_patterns(".*", "tests", "runs", "*.flac*"))
    for config in (clone / "generation_config.json", release / "YuE2-3B/generation_config.json"):
        config.write_text(json.dumps(json.loads(config.read_text()) | EARLY_END))
    repos = {f"m-a-p/{name}": {"main": release / name} for name in ("YuE2-3B", "YuE2-Vae")}
    with hub.serve(repos) as (url, _):
        run_python(f"from yue2_hf.app.cli import main\n{script_of(PAGES[0])}", cwd=clone, HF_ENDPOINT=url)
    assert {path.name for path in clone.glob("*.flac")} == {"song.flac", "noise.flac", "ferry.flac", "kettle.flac"}
    info = soundfile.info(clone / "ferry.flac")
    assert (info.samplerate, info.channels) == (48000, 2) and info.duration > 1


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if script_of(page)], ids=lambda page: page.stem)
def test_the_docs_examples_run(page, tmp_path, monkeypatch, short_steered_scores):
    from yue2_hf.app.cli import main

    def ending_early(**options):
        model = synthetic_model(**options)
        model.generation_config.update(**EARLY_END, allow_custom_entries=True)
        return model

    monkeypatch.setattr(pretrained, "synthetic_model", ending_early)
    monkeypatch.setattr(pretrained, "load_generation_config", lambda *_, **__: GenerationConfig(**EARLY_END))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = {"main": main}
    exec(script_of(page), names)
    assert len(names) > 2 or len(list(tmp_path.iterdir())) > 1, "the examples made nothing"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_subpackage_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = [*ROOT.glob("*/__init__.py"), *ROOT.glob("[aels]*/*/**/__init__.py")]
    assert set(listed) == {"yue2_hf", *(".".join(["yue2_hf", *path.relative_to(ROOT).parts[:-1]]) for path in found)}
