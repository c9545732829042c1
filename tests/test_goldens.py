"""Outputs of the official implementation on synthetic checkpoints."""

import hashlib
import json

import pytest
import torch
from support import CHECKPOINTS, ROOT, assert_golden, cases

from yue2_hf import FlowMatchMidpointScheduler, Yue2ForCausalLM, Yue2Vae
from yue2_hf.engine.batch_state import BatchState, Hooks, Kind
from yue2_hf.engine.sequence import TokenSequence
from yue2_hf.modeling_yue2 import rotary_tables, rotate
from yue2_hf.protocol_yue2 import ABC_END, CODEC_OFFSET, MUSIC, SCORE, acoustic_prefix, chunk_ranges, raw_time
from yue2_hf.song.request import Request
from yue2_hf.tokenizer.prompts_yue2 import request_text
from yue2_hf.workflows.flow import Flow, run_steps, song_noise

VOCABULARY = 184704
PHASES = {"abc": SCORE, "semantic": MUSIC}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def golden_pipe(case, load):
    return load(case["checkpoint"], case["dtype"])


@pytest.fixture
def vae(case, checkpoint):
    return Yue2Vae.from_pretrained(checkpoint(case["checkpoint"]) / "YuE2-Vae")


@pytest.mark.parametrize("name", ["tiny", "tiny-variant", pytest.param("full", marks=pytest.mark.full)])
def test_checkpoints_are_those_of_the_goldens(checkpoint, name):
    for file, digest in CHECKPOINTS[name]["sha256"].items():
        with (checkpoint(name) / file).open("rb") as stream:
            assert hashlib.file_digest(stream, "sha256").hexdigest() == digest


def test_the_vocabulary_is_the_releases(vocabulary):
    files = json.loads((ROOT / "app/release/files.json").read_bytes())["m-a-p/YuE2-3B"]["files"]
    assert hashlib.sha256(vocabulary.read_bytes()).hexdigest() == files["qwen.tiktoken"]["sha256"]


@cases("text")
def test_text(case, tokenizer):
    if "text" in case:
        assert tokenizer(case["text"]).input_ids == case["expect"]["ids"]
    assert tokenizer.decode(case.get("ids", case["expect"].get("ids"))) == case["expect"]["decoded"]


@cases("prompt")
def test_prompts(case, tokenizer):
    expect = case["expect"]
    if "frames" in case:
        sizes = case["frames"], case["prefix_length"], case["context"]
        if expect["ranges"] is None:
            with pytest.raises(ValueError, match=r"no codec tokens|no room"):
                chunk_ranges(*sizes)
        else:
            assert [[chunk.start, chunk.stop] for chunk in chunk_ranges(*sizes)] == expect["ranges"]
        return
    request = Request(**case["request"])
    texts = request.style, request.lyrics, request.cot
    assert (request_text(*texts), request.guidance) == (expect["text"], expect["guidance"])
    first = expect["score_prompt"] or expect["music_prompt"]
    assert tokenizer.encode_song(*texts, request.abc).input_ids.tolist() == [first]
    assert tokenizer.song_budget(*texts, request.abc) == (len(first), 24576 - len(first))
    music = tokenizer.song_prompts(*texts, case.get("abc_ids", request.abc))
    assert music == (expect["music_prompt"], expect["negative_prompt"])


@cases("logits")
def test_logits(case, golden_pipe):
    given = {name: case["tensors"][name].long() for name in case["inputs"]}
    logits = golden_pipe.model(given["input_ids"][None], logits_to_keep=given["positions"]).logits[0].float()
    assert_golden(case, logits=logits[:, given["columns"]], logsumexp=logits.logsumexp(-1))


@pytest.mark.parametrize("whole", [True, False], ids=["whole", "columns"])
@cases("sampler")
def test_sampler(case, whole):
    given, phase, expect = case["tensors"], PHASES[case["phase"]], case["expect"]
    ids, names = given["ids"].long(), ["logits", *["negative_logits"] * ("guidance" in case)]
    logits = torch.full((len(names), VOCABULARY), case["fill"], dtype=given["logits"].dtype)
    logits[:, ids] = torch.stack([given[name] for name in names])
    sampling = phase.sampling(case["sampling"])
    job = TokenSequence(
        phase, [0], sampling, case["seed"], [0], case.get("guidance", 1), case["legacy"], case["history"]
    )
    sampler = BatchState(len(names), VOCABULARY, logits.device, logits.dtype, Yue2ForCausalLM._song_processors)
    sampler.add(job)
    columns = range(VOCABULARY) if whole else phase.columns
    *rules, draw = sampler.processors(Kind.of(job), len(names), columns, Hooks())

    outputs = {"mixed": rules[0](None, logits)[0, ids]} if "guidance" in case else {}
    scores = logits[:, columns.start : columns.stop]
    for rule in rules:
        scores = rule(None, scores)
    row = torch.full((VOCABULARY,), -torch.inf, dtype=scores.dtype)
    row[columns.start : columns.stop] = scores[0]
    if "argmax" in expect:
        assert draw(None, scores)[0].argmax() + columns.start == expect["argmax"]
        assert_golden(case, scores_at_ids=row[ids])
        return
    kept = row.isfinite().nonzero()[:, 0]
    assert kept.tolist() == expect["kept"]
    assert_golden(case, scores=row[kept], probabilities=row.softmax(-1)[kept], **outputs)
    for expected in expect["draws"]:
        sampler.prepare_draw()
        assert draw(None, scores)[0].argmax() + columns.start == expected


@cases("stream")
def test_streams(case, golden_pipe, tuned):
    phase, negative = case["phase"], case["negative_prompt"]
    out = golden_pipe.model.generate(
        torch.tensor([case["prompt"]]),
        negative_prompt_ids=negative and torch.tensor([negative]),
        guidance_scale=case["guidance"],
        seed=case["seed"],
        stop_after=phase,
        tuned=tuned,
        return_dict_in_generate=True,
        **{f"{phase}_sampling": case["sampling"]},
    )
    tokens = out.abc_ids[0] if phase == "abc" else [code + CODEC_OFFSET for code in out.codes[0]]
    assert {"tokens": tokens, "truncated": phase in out.truncated[0]} == case["expect"]
    assert out.execution == {phase: "tuned" if tuned else "plain"}


@cases("rng")
def test_random_streams(case):
    exponential = torch.empty(16).exponential_(generator=torch.Generator().manual_seed(case["seed"]))
    assert_golden(case, randn=song_noise(case["seed"], 2, 64), exponential=exponential)


@cases("times")
def test_times(case, golden_pipe):
    scheduler = FlowMatchMidpointScheduler()
    scheduler.set_timesteps(case["steps"])
    raw = torch.tensor([raw_time(float(time)) for time in scheduler.timesteps], dtype=torch.float64)
    assert_golden(case, raw_time=raw, time=torch.cat([golden_pipe.model.shifted_time(one[None]) for one in raw]))


@cases("velocity")
def test_velocity(case, golden_pipe, tuned):
    model = golden_pipe.model
    prefix = model.acoustic_prefix(acoustic_prefix(case["prompt"], case["codec"]), len(case["codec"]), tuned)
    assert prefix.tuned == tuned
    assert_golden(case, velocity=model.velocity(case["tensors"]["state"].to(model.dtype), case["raw_time"], prefix))


@cases("latents")
def test_latents(case, golden_pipe, tuned):
    golden_pipe.tuned, golden_pipe.model.config.max_position_embeddings = tuned, case["context"]
    chunks = chunk_ranges(len(case["codec"]), len(case["prompt"]), case["context"])
    assert [len(chunk) for chunk in chunks] == case["expect"]["chunk_frames"]
    noise = song_noise(case["seed"], len(case["codec"]), 64)
    flow = Flow(case["prompt"], case["codec"], noise, case["steps"], golden_pipe.model.config.max_position_embeddings)
    run_steps(golden_pipe._denoise(flow))
    latents = flow.latents
    assert_golden(case, noise=noise, latents=latents)


@cases("rms_norm")
def test_norm(case, golden_pipe):
    assert_golden(case, output=golden_pipe.model.model.norm(case["tensors"]["input"]))


@cases("rotary")
def test_rotary_survives_a_cast(case, load):
    config, given = load().to(torch.bfloat16).model.config, case["tensors"]
    tables = rotary_tables(config, given["positions"][None], torch.bfloat16)
    assert_golden(case, output=rotate(given["input"][None, None], tables)[0, 0])


@cases("lengths")
def test_vae_lengths(case, vae):
    expect = case["expect"]
    assert [vae.count_samples(frames) for frames in case["frames"]] == expect["decoded_samples"]
    assert [vae.encode(torch.zeros(1, 2, n)).shape[2] for n in case["samples"]] == expect["encoded_frames"]
    assert [vae.least_halo] * len(case["core_frames"]) == expect["required_halo"]
    with pytest.raises(ValueError, match="halo_frames must be from 12"):
        vae.decode_tiled(torch.zeros(1, 64, 3), halo_frames=11)


@cases("decode")
def test_vae_decode(case, vae, tuned):
    latents = case["tensors"]["latents"]
    if "core_frames" in case:
        audio = vae.decode_tiled(latents, case["core_frames"], case["halo_frames"], tuned)
    else:
        audio = vae.decode(latents, tuned)
    assert (audio.shape[2], vae.decode_backend(tuned)) == (case["expect"]["samples"], "tuned" if tuned else "plain")
    assert_golden(case, audio=audio[..., :: case["audio_stride"]])


@cases("encode")
def test_vae_encode(case, vae):
    audio = case["tensors"]["waveform"]
    sample = vae.encode(audio, sample=True, generator=torch.Generator().manual_seed(case["seed"]))
    assert_golden(case, mean=vae.encode(audio), stdev=vae.posterior(audio)[1], sample=sample)


@cases("song")
def test_songs(case, golden_pipe, tuned):
    request, expect = {"seed": 831001} | case["request"], case["expect"]
    style, lyrics, guidance = request.pop("style"), request.pop("lyrics"), request.pop("cfg_scale", None)
    golden_pipe.tuned = tuned
    options = {"guidance_scale": guidance, "num_inference_steps": case["ode_steps"], "verbatim": True}
    song = golden_pipe(style, lyrics, **options, **request).songs[0]
    assert expect == {
        "abc": song.abc,
        "abc_ids": song.abc_ids,
        "music_prompt": song.prompt_ids,
        "codec": song.codes.tolist(),
        "truncated": {phase: phase in song.truncated for phase in PHASES},
        "samples": song.audio.shape[1],
    }
    assert_golden(case, latents=song.latents, audio=song.audio.T[:: case["audio_stride"]])
    assert set(song.execution.values()) == {"tuned" if tuned else "plain"}

    inputs = golden_pipe.tokenizer.encode_song(style, lyrics, request.pop("cot", "full"), request.pop("abc", None))
    out = golden_pipe.model.generate(
        **inputs, **request, guidance_scale=guidance, tuned=tuned, return_dict_in_generate=True
    )
    assert (out.abc_ids[0], out.codes[0], out.truncated[0]) == (song.abc_ids, expect["codec"], song.truncated)
    assert out.sequences[0, : len(song.prompt_ids)].tolist() == song.prompt_ids
    assert song.prompt_ids[-2] == ABC_END
