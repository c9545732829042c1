"""The model against the outputs of the authors' code, and its loading."""

import hashlib
import json
import shutil

import hub
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file
from support import GOLDEN
from transcriber_support import ENCODER, MODEL, RATE, SINGLE, TABLES

from yue2_hf import RequestError
from yue2_hf.modeling.checkpoint import tensor_shapes
from yue2_hf.transcriber.checkpoint import SINGLE_FILE, infer_config
from yue2_hf.transcriber.configuration_sheetsage2 import SheetSage2Config
from yue2_hf.transcriber.generation_sheetsage2 import EventGrammarLogitsProcessor
from yue2_hf.transcriber.modeling_sheetsage2 import SheetSage2ForConditionalGeneration as Transcriber
from yue2_hf.transcriber.transcribing import load_transcriber, transcribe_mix
from yue2_hf.transcriber.vocabulary import EOS, PROMPT, Vocabulary
from yue2_hf.transcriber.windows import Windowing

SHORT_TOKENS = MODEL["cases"][0]["windows"][0]["tokens"]


@pytest.fixture
def short(transcriber_files):
    return torch.from_numpy(soundfile.read(transcriber_files / "short.wav", dtype="float32")[0])[None]


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_each_stage_matches_the_authors(transcriber, short):
    golden, kept = load_file(GOLDEN / "transcriber/outputs.safetensors"), MODEL["tensors"]
    mel = transcriber.encoder.feature_extractor(torch.nn.functional.pad(short, (0, 12 * RATE - short.shape[1])))
    output = transcriber(short, decoder_input_ids=torch.tensor([SHORT_TOKENS]))
    found = {
        "mel": mel[0, kept["mel_frames"]],
        "subsampled": transcriber.encoder.subsampling_module(mel)[0, :: kept["subsampled_stride"]],
        "memory": output.encoder_last_hidden_state[0],
        "logits": output.logits[0, kept["logits_positions"]],
    }
    for name, value in found.items():
        torch.testing.assert_close(value, golden[name], atol=kept["atol"][name], rtol=0)


@pytest.mark.parametrize("case", MODEL["cases"], ids=lambda case: case["name"])
def test_a_recording_gives_the_authors_tokens_and_score(case, transcriber, transcriber_files, monkeypatch):
    path, generate, calls = transcriber_files / case["recording"], transcriber.generate, []
    assert hashlib.sha256(path.read_bytes()).hexdigest() == MODEL["sha256"][path.name]
    samples = soundfile.read(path, dtype="float32")[0]
    monkeypatch.setattr(transcriber, "generate", lambda *a, **k: calls.append(generate(*a, **k)) or calls[-1])

    def read(start, seconds):
        return samples[round(start * RATE) :][: round(seconds * RATE)]

    score, _ = transcribe_mix(transcriber, read, case["duration"], Windowing.choose(12.0))
    assert [tokens[0].tolist() for tokens in calls] == [window["tokens"] for window in case["windows"]]
    assert (score.to_abc(), score.without_chords().to_abc()) == (case["full"]["abc"], case["melody"]["abc"])
    assert score.warnings == ()


def test_generate_takes_a_batch_and_transformers_options(transcriber, short):
    output = transcriber.generate(
        torch.cat([short, short.flip(1)]), stop_time=1.0, return_dict_in_generate=True, output_scores=True
    )
    first, second = output.sequences.tolist()
    assert first == [*SHORT_TOKENS[: SHORT_TOKENS.index(668) + 1], EOS] and second != first
    assert len(output.scores) == len(first) - len(PROMPT)
    assert transcriber.generate(short, max_new_tokens=9, use_cache=False)[0].tolist() == SHORT_TOKENS[:17]


def test_a_full_window_of_tokens_gets_its_end_appended(transcriber, short):
    prefix = torch.tensor([[*PROMPT, *[262, 2796] * 187]])
    never_end = [lambda _, scores: scores.index_fill(1, torch.tensor([EOS]), -torch.inf)]
    tokens = transcriber.generate(short, prefix, stop_time=12, logits_processor=never_end)[0].tolist()
    assert len(tokens) == transcriber.config.max_output_seq_len + 1 and tokens[-1] == EOS


@pytest.mark.parametrize("case", TABLES["grammar"], ids=lambda case: str(case["after"]))
def test_the_grammar_allows_what_the_authors_does(case):
    vocabulary = Vocabulary(300)
    ids, scores = torch.tensor([[*PROMPT, *case["after"]]]), torch.zeros(1, vocabulary.size)
    allowed = EventGrammarLogitsProcessor(vocabulary)(ids, scores)[0].isfinite().nonzero()[:, 0]
    assert allowed.tolist() == [token for edges in case["allowed"] for token in range(*edges)]


def test_the_default_sizes_are_the_releases():
    shapes = tensor_shapes(Transcriber, SheetSage2Config())
    assert len(shapes) == 1039 and sum(name.startswith("encoder.") for name in shapes) == 876
    assert infer_config(shapes, "file").to_json_string() == SheetSage2Config().to_json_string()


def test_every_layout_gives_the_same_model(transcriber, transcriber_files, tmp_path):
    adapter = Transcriber.from_pretrained(transcriber_files / "SheetSage2")
    assert_same_weights(adapter, transcriber)
    assert_same_weights(load_transcriber("synthetic", torch.device("cpu")), transcriber)
    adapter.save_pretrained(tmp_path / "merged")
    assert "auto_map" not in (tmp_path / "merged/config.json").read_text()
    shutil.copy(transcriber_files / "SheetSage2/config.json", tmp_path / "merged")  # It says "adapter".
    assert_same_weights(Transcriber.from_pretrained(tmp_path / "merged"), transcriber)


def test_in_bfloat16_the_front_end_stays_exact(transcriber, transcriber_files, short):
    narrow = Transcriber.from_pretrained(transcriber_files / SINGLE, dtype=torch.bfloat16)
    assert narrow.token_embedding.weight.dtype == torch.bfloat16
    assert torch.equal(narrow.encoder.feature_extractor(short), transcriber.encoder.feature_extractor(short))
    assert narrow.generate(short, max_new_tokens=4)[0].tolist() == SHORT_TOKENS[:12]


def test_the_default_is_the_single_file_and_gated_weights_say_how_to_get_access(
    transcriber, transcriber_files, tmp_path
):
    (tmp_path / "comfy" / SINGLE_FILE).parent.mkdir(parents=True)
    shutil.copy(transcriber_files / SINGLE, tmp_path / "comfy" / SINGLE_FILE)
    adapter = shutil.copytree(transcriber_files / "SheetSage2", tmp_path / "adapter")
    config = json.loads((adapter / "config.json").read_text())
    (adapter / "config.json").write_text(json.dumps(config | {"base_model_revision": hub.commit_of(ENCODER, "old")}))
    repos = {"Comfy-Org/YuE2": {"main": tmp_path / "comfy"}, "m-a-p/SheetSage2": {"main": adapter}}
    repos[ENCODER] = {"old": transcriber_files / "MERT-v2-FullSong"}
    refusals = {ENCODER: (403, {"X-Error-Code": "GatedRepo"})}
    with hub.serve_here(repos, refusals=refusals) as (_, asked):
        with pytest.raises(OSError, match=f"{ENCODER} is gated: accept its terms .* hf auth|gated.*needs no sign-in"):
            Transcriber.from_pretrained("m-a-p/SheetSage2", cache_dir=tmp_path / "cache")
        assert not any(path.endswith(".safetensors") for path in asked)
        refusals.clear()
        assert_same_weights(Transcriber.from_pretrained("m-a-p/SheetSage2", cache_dir=tmp_path / "cache"), transcriber)
        assert_same_weights(Transcriber.from_pretrained(cache_dir=tmp_path / "cache"), transcriber)
    assert not any(path.endswith(".py") for path in asked)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("decoder.layers.1.fc2.bias"), "lacks 1 of"),
        (lambda tensors: tensors.pop("token_embedding.weight"), "is not SheetSage2"),
        (lambda tensors: tensors.update({"beat_head.weight": torch.ones(2)}), "no place for, such as beat_head"),
        (lambda tensors: tensors["output_projection.weight"].add_(1), "not its token table"),
        (lambda tensors: tensors["encoder_projection.weight"].zero_(), "has zeros"),
    ],
)
def test_a_wrong_file_is_refused(change, message, transcriber_files, tmp_path):
    tensors = {name: value.clone() for name, value in load_file(transcriber_files / SINGLE).items()}
    change(tensors)
    save_file(tensors, tmp_path / SINGLE)
    with pytest.raises(RequestError, match=message):
        Transcriber.from_pretrained(tmp_path / SINGLE)


def test_a_wrong_folder_is_refused(transcriber_files, tmp_path):
    adapter = shutil.copytree(transcriber_files / "SheetSage2", tmp_path / "adapter")
    with pytest.raises(RequestError, match="is an adapter; give the folder"):
        Transcriber.from_pretrained(adapter / "model.safetensors")
    with pytest.raises(RequestError, match="not the encoder that this adapter was trained on"):
        Transcriber.from_pretrained(adapter, base_model=adapter)
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        Transcriber.from_pretrained("weights/missing.safetensors")
    (adapter / "config.json").write_text((adapter / "config.json").read_text().replace("de7f8333", "00000000"))
    with pytest.raises(RequestError, match="tokens are not those of SheetSage2"):
        Transcriber.from_pretrained(adapter)
