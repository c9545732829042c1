import copy
import shutil

import hub
import peft
import pytest
import torch
from support import LYRICS, QUICK, ROOT, STYLE, assert_refused, assert_same_song

from yue2_hf import Yue2Pipeline
from yue2_hf.loaders import export as exporting
from yue2_hf.loaders.export import export, model_card

NOTICES = ["LICENSE", "THIRD_PARTY_NOTICES.md", "licenses/stable-audio-tools-MIT.txt"]


@pytest.fixture
def release(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "release")
    for part in ("YuE2-3B", "YuE2-Vae"):
        (folder / part / "licenses").mkdir()
        for name in NOTICES:
            (folder / part / name).write_text(f"{name} of {part}")
    return folder


def assert_notices(folder):
    for name in NOTICES:
        assert (folder / name).read_text() == f"{name} of YuE2-3B"
        assert (folder / "vae" / name).read_text() == f"{name} of YuE2-Vae"


def test_an_export_is_a_whole_pipeline_with_its_notices(cli, release, pipe, tmp_path):
    out = tmp_path / "out"
    assert cli("export", out, "--model", release, "--dtype", "float32")[:2] == (0, f"{out}\n")
    loaded = Yue2Pipeline.from_pretrained(out, tokenizer=pipe.tokenizer, local_files_only=True)
    assert_same_song(*(one(STYLE, LYRICS, seed=1, **QUICK).songs[0] for one in (pipe, loaded)), atol=0)

    assert_notices(out)
    card = (out / "README.md").read_text()
    for words in ("license: cc-by-nc-4.0", "Multimodal Art", "Apache-2.0", "transformer's weights are synthetic"):
        assert words in card
    assert "VAE's weights are synthetic" in card and "YuE/blob/main/MODEL_LICENSE" in card
    for path in (path for path in out.rglob("*") if path.is_file()):
        assert not any(str(local).encode() in path.read_bytes() for local in (tmp_path, ROOT)), path
    assert_refused(cli("export", out, "--model", "nowhere"), "--overwrite")
    assert_refused(cli("export", tmp_path / "small", "--int8", "both"), "--int8", "not stored")


def test_adapters_are_merged_into_plain_weights(pipe, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(pipe.model), config)
    adapted.save_pretrained(tmp_path / "lora")
    pipe.load_lora_weights(tmp_path / "lora")
    with pytest.raises(ValueError, match="fuse_lora"):
        export(pipe.components, tmp_path / "out")
    pipe.fuse_lora()
    export(pipe.components, tmp_path / "out")
    loaded = type(pipe.model).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), adapted.merge_and_unload().state_dict())
    card = (tmp_path / "out/README.md").read_text()
    assert "LoRA adapters are merged" in card and str(tmp_path) not in card


def test_notices_come_from_the_hub(release, tokenizer, tmp_path):
    with hub.serve_here({f"m-a-p/{name}": {"main": release / name} for name in ("YuE2-3B", "YuE2-Vae")}):
        pipe = Yue2Pipeline.from_pretrained(tokenizer=tokenizer, cache_dir=tmp_path / "cache")
        export(pipe.components, tmp_path / "out")
    assert_notices(tmp_path / "out")


def test_other_weights_are_not_called_synthetic(pipe):
    with torch.no_grad():
        pipe.model.model.norm.weight += 0.1
        pipe.vae.decoder.layers[0].bias += 0.1
    card = model_card(pipe.components, adapted=False, has_licence=False)
    assert "synthetic" not in card and "base_model: m-a-p/YuE2-3B" in card


def test_an_installed_wheel_has_the_codes_licence(monkeypatch, tmp_path):
    monkeypatch.setattr(exporting, "__file__", str(tmp_path / "yue2_hf/loaders/export.py"))
    (tmp_path / "yue2_hf-0.1.0.dist-info/licenses").mkdir(parents=True)
    (tmp_path / "yue2_hf-0.1.0.dist-info/licenses/LICENSE").write_text("the wheel's text")
    monkeypatch.syspath_prepend(tmp_path)
    assert exporting.code_licence() == "the wheel's text"


def test_overwriting_loses_nothing(pipe, tmp_path, monkeypatch):
    out = tmp_path / "out"
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="not an export"):
        export(pipe.components, tmp_path, overwrite=True)
    export(pipe.components, out)
    (out / "README.md").write_text("first")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pipe.vae, "save_pretrained", lambda _: 1 / 0)
        export(pipe.components, out, overwrite=True)
    (out / "demo.flac").touch()
    with pytest.raises(FileExistsError, match=r"demo\.flac .* would be lost"):
        export(pipe.components, out, overwrite=True)
    assert (out / "README.md").read_text() == "first"
    (out / "demo.flac").unlink()
    export(pipe.components, out, overwrite=True)
    assert (out / "README.md").read_text().startswith("---")
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "out"}
