import ast
import re
import runpy
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file
from support import LYRICS, QUICK, ROOT, STYLE, assert_refused

import yue2_hf
from yue2_hf import RequestError, Song, Yue2Config, Yue2ForCausalLM, Yue2Pipeline, make_training_examples
from yue2_hf.loaders.lora.layouts import read_adapter
from yue2_hf.loaders.synthetic.models import TINY
from yue2_hf.modeling.fingerprint import compute_fingerprint
from yue2_hf.protocol_yue2 import MUSIC, acoustic_prefix, raw_time
from yue2_hf.song.request import Request
from yue2_hf.workflows.lora_training import LoraTrainer

# Its new name is not in transformers 5.17.
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
TIMES = [0.3, 0.85]


def small(dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = Yue2Config(**TINY, vocab_size=512, max_latent_frames=64, initializer_range=0.1, **settings)
    return Yue2ForCausalLM(config).to(dtype).eval()


@pytest.fixture
def batch():
    """The second song has 6 of the 9 tokens and 4 of the 7 frames."""
    draw = torch.Generator().manual_seed(0)
    ids, (latents, noise) = torch.randint(512, (2, 9), generator=draw), torch.randn(2, 2, 7, 64, generator=draw)
    mask, frames = torch.ones(2, 9, dtype=torch.long), torch.ones(2, 7, dtype=torch.long)
    mask[1, :3], frames[1, 4:], latents[1, 4:] = 0, 0, torch.nan
    labels = ids.masked_fill(torch.arange(9) < 4, -100)
    flow = {"latents": latents, "latents_mask": frames, "noise": noise, "time": torch.tensor(TIMES, dtype=torch.double)}
    return {"input_ids": ids, "attention_mask": mask, "labels": labels} | flow


def without(batch, *names):
    return {name: value for name, value in batch.items() if name not in names}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_losses_are_those_of_inference_on_each_song_alone(batch, attention):
    model = small(timestep_shift=2.0, attn_implementation=attention).requires_grad_(False)
    out, errors, surprises = model(**batch), [], []
    for song, (start, frames) in enumerate([(0, 7), (3, 4)]):
        ids, time = batch["input_ids"][song, start:], TIMES[song]
        latents, noise = batch["latents"][song, :frames], batch["noise"][song, :frames]
        prefix = model.acoustic_prefix(ids.tolist(), frames, tuned=False)
        velocity = model.velocity((1 - time) * latents + time * noise, raw_time(time), prefix)
        torch.testing.assert_close(out.velocity[song, :frames], velocity)
        errors.append(velocity - (noise - latents))
        surprises.append(-model(ids[None]).logits[0].log_softmax(-1)[torch.arange(-6, -1), ids[-5:]])
    torch.testing.assert_close(out.flow_loss, torch.cat(errors).square().mean())
    torch.testing.assert_close(out.token_loss, torch.cat(surprises).mean())
    torch.testing.assert_close(model(**without(batch, "latents", "latents_mask", "noise", "time")).loss, out.token_loss)
    assert out.loss == out.token_loss + out.flow_loss and not out.velocity[1, 4:].any()


def test_the_flow_loss_alone_makes_no_logits_and_draws_its_own_noise(batch):
    model, losses = small(dtype=torch.bfloat16), []
    model.lm_head.register_forward_pre_hook(lambda *_: pytest.fail("the head ran"))
    for seed, drawn in ((0, "noise"), (0, "noise"), (1, "noise"), (0, "time"), (1, "time")):
        torch.manual_seed(seed)
        losses.append(model(**without(batch, "labels", drawn)).loss.item())
    assert losses[0] == losses[1] and len(set(losses)) == 4 and np.isfinite(losses).all()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("dropped", [(), ("labels",), ("latents", "latents_mask", "noise", "time")])
def test_checkpointing_gives_the_same_gradients(batch, reentrant, lora, dropped):
    def gradients(checkpointing):
        model, calls = small(), []
        model.model.layers[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
        if lora:
            config = peft.LoraConfig(target_modules=r".*_proj", init_lora_weights=False, task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config)
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.train()(**without(batch, *dropped)).loss.backward()
        found = {name: one.grad for name, one in model.named_parameters() if one.grad is not None and one.grad.any()}
        return found, len(calls)

    (plain, once), (checkpointed, twice) = gradients(False), gradients(True)
    assert twice == 2 * once and any("layers.0.self_attn.k_proj" in name for name in plain)
    torch.testing.assert_close(checkpointed, plain)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"latents": torch.zeros(2, 64, 7)}, r"latents must be \[2, frames, 64\]"),
        ({"latents": None}, "go with latents"),
        ({"noise": torch.zeros(7, 64)}, "noise must have the shape"),
        ({"latents_mask": torch.zeros(2, 7)}, "leaves nothing"),
        ({"time": 500}, "from 0 to 1"),
        ({"position_ids": torch.zeros(2, 9)}, "position_ids"),
        ({"latents": torch.zeros(2, 24570, 64), "latents_mask": None, "noise": None}, "24581 of the model's 24576"),
    ],
)
def test_bad_inputs_are_named(batch, change, words):
    with pytest.raises(ValueError, match=words):
        small()(**batch | change)


def test_a_tiny_model_learns_one_song(pipe):
    song = pipe(STYLE, LYRICS, cot="off", seed=1, **QUICK).songs[0]
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 16, "max_latent_frames": 64}
    config = Yue2Config(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **sizes)
    model = Yue2ForCausalLM(config).train()
    student = Yue2Pipeline(**pipe.components | {"model": model})
    student.set_progress_bar_config(disable=True)
    ids = torch.tensor([acoustic_prefix(song.prompt_ids, song.codes)])
    # Only the last positions get logits, which are most of the work.
    learnt = len(song.codes) + 1
    tokens = {"labels": ids, "shift_labels": ids[:, -learnt:], "logits_to_keep": torch.arange(-learnt - 1, -1)}
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, betas=(0.9, 0.95), fused=True)
    for _ in range(20):
        model(ids, **tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for name, weight in model.named_parameters():
        weight.requires_grad_("nar_" in name or not name.startswith(("model.", "lm_head.")))
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 4e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 600)
    for _ in range(600):
        model(ids, latents=torch.tensor(song.latents)[None]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    model.eval()
    greedy = {"temperature": 0, "min_tokens": 1, "max_tokens": 30, "repetition_penalty": 1}
    again = student(STYLE, LYRICS, cot="off", seed=2, semantic_sampling=greedy, num_inference_steps=8).songs[0]
    assert again.codes.tolist() == song.codes.tolist() and MUSIC.name not in again.truncated
    # Against the song's variation in time, which a model that had learnt only its mean would leave whole.
    assert np.mean((again.latents - song.latents) ** 2) < 0.1 * song.latents.var(axis=0).mean()


TRAIN = ["train", "--model", "TINY", "--dtype", "float32", "--rank", "2", "--learning-rate", "0.01"]
ADAPTER = "adapter_model.safetensors"


@pytest.fixture
def songs(tmp_path, monkeypatch):
    """Two short songs, `a` with cot=off and `b` with cot=melody."""
    monkeypatch.chdir(tmp_path)
    song = Song.load(ROOT / "tests/released/song-v1")
    for number, (name, cot) in enumerate({"a": "off", "b": "melody"}.items()):
        Song(Request("", "", cot), None, [], [1, 2], song.codes + number, song.latents, song.audio).save(name)


@pytest.mark.parametrize(("path", "halves"), [("both", {False, True}), ("tokens", {False}), ("acoustic", {True})])
def test_the_example_trains_a_peft_adapter(pipe, songs, checkpoint, tmp_path, monkeypatch, capsys, path, halves):
    words = ["train_lora.py", "a", "-o", "lora", "--steps", "2", "--path", path, "--model", str(checkpoint())]
    for code, said in ((0, "step 2: loss"), (1, "already exists")):
        monkeypatch.setattr("sys.argv", [*words, "--dtype", "float32"])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(ROOT / "examples/train_lora.py"), run_name="__main__")
        assert stop.value.code == code and said in capsys.readouterr().err
    saved = load_file(f"lora/{ADAPTER}")
    assert {"nar_" in key for key in saved} == halves
    assert all(value.any() for value in saved.values())
    assert not any(str(checkpoint()).encode() in file.read_bytes() for file in (tmp_path / "lora").iterdir())
    notes = read_adapter("lora").notes
    assert notes == {
        "intended_cot": "off",
        "base_model": "YuE2-3B",
        "base_fingerprint": compute_fingerprint(pipe.model),
    }
    loaded = peft.get_peft_model_state_dict(
        peft.PeftModel.from_pretrained(pipe.model, "lora"), save_embedding_layers=False
    )
    torch.testing.assert_close(loaded, saved, atol=0, rtol=0)


def test_a_resumed_run_gives_the_adapter_of_an_unbroken_one(cli, songs, tmp_path, monkeypatch):
    flags, real, state = ["--steps", 5, "--checkpoint-every", 3], LoraTrainer.step, torch.get_rng_state()
    assert cli(*TRAIN, "a", "b", *flags, "-o", "whole")[0] == 0
    assert torch.equal(torch.get_rng_state(), state)

    def step(trainer):
        if trainer.done == 4:
            raise KeyboardInterrupt
        return real(trainer)

    Song.load("a").save("a.flac")
    shutil.copytree("a", "a.flac.take", dirs_exist_ok=True)
    command = [*TRAIN, "b", "a.flac", "a.flac.take", "a", *flags, "-o", "broken"]
    with monkeypatch.context() as patch:
        patch.setattr(LoraTrainer, "step", step)
        assert_refused(cli(*command), "interrupted", "--resume")
    (tmp_path / "broken/.0123456789ab.partial").touch()
    assert_refused(cli(*command), "--resume or --overwrite")
    assert_refused(cli(*command, "--resume", "--rank", 4), "--rank 2")
    assert_refused(cli(*TRAIN, "a", "-o", "broken", "--resume"), "other songs")
    assert_refused(cli(*command, "--resume", "--steps", 2), "3 steps")
    code, _, err = cli(*command, "--resume")
    assert code == 0 and "Songs: 2" in err and re.findall(r"step (\d)", err) == ["4", "5"]
    assert sorted(file.name for file in (tmp_path / "broken").iterdir()) == ["adapter_config.json", ADAPTER]
    torch.testing.assert_close(load_file(f"broken/{ADAPTER}"), load_file(f"whole/{ADAPTER}"), atol=0, rtol=0)
    assert read_adapter("broken").notes["intended_cot"] == "melody, off"
    assert cli(*command, "--resume")[0] == 0
    monkeypatch.setattr("yue2_hf.workflows.records.compute_fingerprint", lambda _: "other")
    assert_refused(cli(*command, "--resume"), "other weights")

    torch.save({"done": 3}, "broken/training.checkpoint")
    assert_refused(cli(*command, "--resume"), "training.checkpoint is damaged")
    assert_refused(cli(*TRAIN, "a", "-o", "b", "--overwrite"), "holds other files")


def test_training_examples_follow_the_acoustic_stages_chunks():
    song = Song.load(ROOT / "tests/released/song-v1")
    (both,) = make_training_examples(song)
    assert both["input_ids"].tolist() == [[*song.prompt_ids, 169773, 181549, 173357, 151852]]
    assert both["labels"].tolist() == [[-100] * len(song.prompt_ids) + [169773, 181549, 173357, -100]]
    long = replace(song, codes=np.zeros(13000, np.int32), latents=np.zeros((13000, 64), np.float32))
    tokens, first, second = make_training_examples(long)
    assert "latents" not in tokens and first["latents"].shape[1] + second["latents"].shape[1] == 13000
    with pytest.raises(RequestError, match="no latents"):
        make_training_examples(replace(song, latents=None))


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_an_example_uses_documented_names_only(path):
    manual = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("yue2_hf"):
            assert node.module == "yue2_hf"
            for name in node.names:
                assert name.name in yue2_hf.__all__ and name.name in manual
        assert not (isinstance(node, ast.Import) and any(name.name.startswith("yue2_hf.") for name in node.names))
        assert not (isinstance(node, ast.Attribute) and node.attr.startswith("_"))
