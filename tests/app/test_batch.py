import csv
import hashlib
import io
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
import torch
from PIL import Image
from support import LYRICS, ROOT, SHORT, STYLE, assert_refused, assert_same_song
from tinytag import TinyTag

from yue2_hf import Song
from yue2_hf.app.batch import rows as batch_rows
from yue2_hf.app.batch import run as batch_run
from yue2_hf.app.batch import worker as batch_worker
from yue2_hf.app.batch.output import STAGING, SUMMARY, open_output
from yue2_hf.app.batch.rows import read_rows
from yue2_hf.app.batch.sheets import with_json_types
from yue2_hf.app.options import Settings
from yue2_hf.app.resuming import load_to_resume
from yue2_hf.common.files import folder_name
from yue2_hf.workflows.song_task import SongTask

BRIEF = {"cot": "off", "semantic_sampling": {"max_tokens": 2}}


def row(name, **fields):
    return {"id": name, "style": STYLE, "lyrics": LYRICS} | (fields or BRIEF)


def as_bytes(one):
    return one if isinstance(one, bytes) else json.dumps(one).encode()


@pytest.fixture
def batch(cli, pipe, tmp_path, monkeypatch):
    """Runs rows into tmp_path/out on `pipe`: (exit code, stderr, the summary's records)."""
    monkeypatch.setattr(batch_worker, "load_pipeline", lambda args: pipe)

    def run(rows, *flags):
        (tmp_path / "rows.jsonl").write_bytes(b"\n".join(map(as_bytes, rows)))
        code, _, err = cli("batch", tmp_path / "rows.jsonl", "-o", tmp_path / "out", "--steps", 1, *flags)
        summary = tmp_path / "out" / SUMMARY
        return code, err, [json.loads(line) for line in summary.read_text().splitlines()] if summary.exists() else []

    return run


def statuses(result):
    return [record["status"] for record in result[2]]


def test_songs_equal_the_pipelines(cli, pipe, tmp_path):
    rows = [row("a", verbatim=True, **SHORT), row("b.flac", seed=5, cfg_scale=1.5, **SHORT)]
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=2), encoding="utf-16")
    flags = ["--model", "TINY", "--dtype", "float32", "--steps", 1, "--slots", 2]
    assert cli("batch", tmp_path / "rows.json", "-o", tmp_path, *flags)[:2] == (0, f"{tmp_path}\n")
    for name, settings in (("a", {"seed": 831001}), ("b.flac", {"seed": 5, "guidance_scale": 1.5})):
        alone = pipe(STYLE, lyrics=LYRICS, num_inference_steps=1, **settings, **SHORT).songs[0]
        assert_same_song(Song.load(tmp_path / name), alone)


def test_a_song_keeps_the_record_of_its_scheduler(batch, pipe, tmp_path):
    pipe.enable_fast()
    assert statuses(batch([row("a")], "--fast")) == ["made"]
    weights = Song.load(tmp_path / "out/a").weights
    assert weights["scheduler"] == "FlowMatchAdamsBashforthScheduler" and weights["flags"]["fast"]
    assert json.loads((tmp_path / "out/a/config.json").read_text())["generation"]["ode_method"] == "adams-bashforth"


def test_bad_rows_fail_alone_with_their_lines(batch, pipe, tmp_path, monkeypatch):
    real = SongTask.synthesize
    monkeypatch.setattr(SongTask, "synthesize", lambda task: 1 / 0 if task.song.request.id == "z" else real(task))
    (tmp_path / "out/mine").mkdir(parents=True)
    (tmp_path / "out/mine/notes.txt").write_text("keep")
    bad = [
        (b'{"id": "cut', "not valid JSON"),
        (b'{"id": "old", "style": "caf\xe9", "lyrics": ""}', "not UTF-8"),
        (b"[1]", "JSON object"),
        (row("key", colour=1), "colour"),
        (row("KEY"), "line 6 already has"),
        (row("FIRST"), "line 1 already has"),
        (row("../up"), "id must be"),
        (row(None), "no id"),
        (row("lost", abc_path="lost.abc"), "lost.abc"),
        (row("long", lyrics="1 " * pipe.model.config.max_position_embeddings), "cannot fit"),
        (row("z"), "division by zero"),
        (row("mine"), "not a song folder"),
    ]
    code, err, records = batch([row("first"), b"", *(one for one, _ in bad), row("last")], "--overwrite")
    assert code == 1 and "12 of 14 rows failed" in err.splitlines()[-1]
    assert err.count("Traceback") == 1 and "\nZeroDivisionError" in err  # Only the bug has one.
    assert [record["status"] for record in records] == ["made", *["failed"] * len(bad), "made"]
    for line, (record, (_, words)) in enumerate(zip(records[1:], bad, strict=False), 3):
        assert record["line"] == line and words in record["error"] and f"yue2-hf: line {line}" in err
    assert {path.name for path in (tmp_path / "out").glob("[!._]*")} == {"first", "last", "mine"}


def test_only_the_same_row_on_the_same_weights_is_done(batch, pipe, tmp_path):
    rows = [row("a"), row("b"), row("c")]
    assert statuses(batch(rows)) == ["made"] * 3
    samples = Song.load(tmp_path / "out/a").audio.T
    with soundfile.SoundFile(tmp_path / "out/a/audio.flac", "w", 48000, 2, "PCM_24") as tagged:
        tagged.artist = "The Kettles"
        tagged.write(samples)
    drawn = [Song.load(tmp_path / "out" / name).request.seed for name in "abc"]
    rows[0]["seed"], rows[1]["seed"] = drawn[0], 2
    (tmp_path / "out/c/audio.flac").write_bytes(b"")
    code, err, _ = result = batch(rows)
    assert (code, statuses(result)) == (1, ["kept", "failed", "failed"])
    assert "another request" in err and "changed audio.flac" in err
    assert Song.load(tmp_path / "out/b").request.seed == drawn[1] and len(set(drawn)) == 3
    assert statuses(batch(rows, "--overwrite")) == ["kept", "made", "made"]
    assert "another request" in batch(rows[:1], "--steps", 2)[1]
    for part in (pipe.model, pipe.vae):
        weight = list(part.parameters())[-1]
        before = weight.detach().clone()
        with torch.no_grad():
            weight += 0.01
            assert "other weights" in batch(rows[:1])[1]
            weight.copy_(before)
    pipe.enable_sequential_cpu_offload(device="cpu")
    assert statuses(batch(rows)) == ["kept"] * 3


def store_as_version_1(folder, changed):
    """`changed` has the fields of the song's request that are not their defaults, which is what that release hashed."""
    config, result = (json.loads((folder / name).read_bytes()) for name in ("config.json", "result.json"))
    config = {name: value for name, value in config.items() if name != "verbatim" and value is not False}
    (folder / "config.json").write_bytes(data := json.dumps(config).encode())
    result["artifacts"]["config.json"]["sha256"] = hashlib.sha256(data).hexdigest()
    mark = result["origin"]["batch"]
    del mark["row"], mark["tags"], result["tags"]
    music = config["generation"]["semantic"]
    text = json.dumps(changed | {"semantic_sampling": music, "num_inference_steps": 1}, sort_keys=True)
    mark["request"] = hashlib.sha256(text.encode()).hexdigest()
    (folder / "result.json").write_text(json.dumps(result))


def test_songs_from_before_verbatim_are_kept_by_the_same_rows(batch, tmp_path):
    rows = [
        row("a") | {"lyrics": "Capo 2\nG  D\nla la", "title": "Kettle"},
        row("b") | {"seamless": True, "seed": 4},
        row("c", abc="no score", semantic_sampling={"max_tokens": 2}),
    ]
    assert statuses(batch(rows, "--verbatim")) == ["made"] * 3
    for one in rows:
        store_as_version_1(tmp_path / "out" / one["id"], one)
    before = [path.read_bytes() for path in sorted(tmp_path.glob("out/*/result.json"))]
    assert statuses(batch(rows)) == statuses(batch(rows, "--overwrite", "--verbatim")) == ["kept"] * 3
    assert before == [path.read_bytes() for path in sorted(tmp_path.glob("out/*/result.json"))]
    rows[0]["style"], rows[1]["artist"] = "punk", "Zoë"
    assert statuses(batch(rows, "--overwrite")) == ["made", "kept", "kept"]
    new, tagged = (Song.load(tmp_path / "out" / name) for name in "ab")
    assert not new.request.verbatim and new.request.seed != 831001 and tagged.tags == {"artist": "Zoë"}
    assert statuses(batch(rows)) == ["kept"] * 3


def test_a_score_that_an_earlier_version_spelled_otherwise_is_the_same(batch, tmp_path):
    score = (ROOT / "examples/score.abc").read_text()
    old, new = (
        row("a", abc=abc, semantic_sampling={"max_tokens": 2}) for abc in (score, score.replace("Z4|", "Z2|Z2|"))
    )
    assert old != new and statuses(batch([old], "--verbatim")) == ["made"]
    store_as_version_1(tmp_path / "out/a", old)
    assert statuses(batch([new])) == ["kept"]
    assert load_to_resume(tmp_path / "out/a", {"abc": new["abc"]}, Settings())[0].abc == score
    assert statuses(batch([new | {"abc": score.replace("=88", "=89")}])) == ["failed"]


def test_a_row_is_the_same_however_its_lyrics_are_cleaned(batch, monkeypatch):
    assert statuses(batch([row("a")])) == ["made"]
    real = batch_run.make_request
    monkeypatch.setattr(batch_run, "make_request", lambda fields: replace(real(fields), lyrics="cleaned otherwise"))
    assert statuses(batch([row("a")])) == ["kept"]
    for change in ({"lyrics": "others"}, {"verbatim": True}, {"seamless": False}):
        assert statuses(batch([row("a") | change])) == ["failed"]


def test_only_abc_path_names_a_file(batch, tmp_path):
    score, short = str(ROOT / "examples/score.abc"), {"semantic_sampling": {"max_tokens": 2}}
    rows = [
        row("a", abc=score, **short),
        row("b", abc=score, verbatim=True, **short),
        row("c", abc_path=score, **short),
    ]
    assert statuses(batch(rows)) == ["failed", "made", "made"]
    assert [Song.load(tmp_path / "out" / name).abc for name in "bc"] == [score, Path(score).read_text()]


def test_rows_have_tags_which_change_without_another_song(batch, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "front.jpg")
    sheet = "id,style,lyrics,cot,semantic_sampling,verbatim,Artist,Album,Track,Cover art\n"
    sheet += 'a,folk,la,off,"{""max_tokens"": 2}",TRUE,Zoë,1989,3.0,front.jpg'
    assert statuses(batch([sheet.encode()])) == ["made"]
    song, tags = Song.load(tmp_path / "out/a"), TinyTag.get(tmp_path / "out/a/audio.flac", image=True)
    assert (tags.artist, tags.album, tags.track, song.request.verbatim) == ("Zoë", "1989", 3, True)
    assert tags.images.any.data == (tmp_path / "front.jpg").read_bytes()
    assert statuses(batch([sheet.replace("1989,3.0,front.jpg", "Harbour,,").encode()])) == ["kept"]
    assert (again := Song.load(tmp_path / "out/a")).tags == {"artist": "Zoë", "album": "Harbour"}
    assert (again.audio == song.audio).all()
    assert "lost.jpg: No such file" in batch([sheet.replace("front", "lost").encode()])[1]


@pytest.mark.parametrize("moves", [0, 5, 11, 12, 24])
def test_a_run_stopped_while_saving_is_finished_by_the_next(batch, tmp_path, monkeypatch, moves):
    rows, left = [row("a"), row("b")], iter(range(moves))

    def stopping(real):
        def move(path, target):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return real(path, target)

        return move

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *args, **options: None)  # A killed process tidies nothing.
        patch.setattr(Path, "replace", stopping(Path.replace))
        patch.setattr(Path, "rename", stopping(Path.rename))
        assert batch(rows)[0] == 130
    done = list((tmp_path / "out").glob("[!._]*"))
    assert len(done) == moves // 12 and all(Song.load(folder).has("vae") for folder in done)
    assert statuses(batch(rows)) == ["kept"] * len(done) + ["made"] * (2 - len(done))
    assert not (tmp_path / "out" / STAGING).exists()


def test_the_engine_is_topped_up_and_no_more(batch, monkeypatch):
    real, sizes = batch_worker.SongEngine.step, []

    def step(engine):
        sizes.append(engine.state()["running"] + engine.state()["waiting"])
        return real(engine)

    monkeypatch.setattr(batch_worker.SongEngine, "step", step)
    assert batch([row(f"s{index}") for index in range(6)], "--slots", 2)[0] == 0
    assert max(sizes) == 4 and sizes == sorted(sizes, reverse=True)


def test_warnings_name_their_row(batch):
    err = batch([row("a"), row("b", abc="not a score", verbatim=True, **SHORT)])[1]
    assert "line 1 (a): The music was truncated" in err and "line 2 (b): The score is outside" in err
    assert all(line.startswith("yue2-hf: line ") for line in err.splitlines()[:-1])


def test_refusals(batch, tmp_path):
    def refused(rows, *flags, words):
        code, err, _ = batch(rows, *flags)
        assert_refused((code, "", err), words)

    refused([b" "], words="no requests")
    refused([json.dumps(row("a"), indent=2).encode()], words="several lines")
    refused([b"id,style,lyric"], words="did you mean 'lyrics'")
    refused([row("a")], "--slots", 0, words="--slots")
    refused([row("a")], "--workers", 2, words="--ray")
    assert not (tmp_path / "out").exists()
    with open_output(tmp_path / "out", overwrite=False):
        refused([row("a")], words="another batch")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / SUMMARY).write_text("{}")
    refused([row("a")], words="not a batch's summary")


@pytest.mark.parametrize("seed", range(40))
def test_rows_are_read_however_they_are_saved(seed, tmp_path):
    rng = random.Random(seed)
    values = [{"a": ["".join(rng.choices('"\\,[]{}\n é歌🎵\u2028', k=9)), {}]} for _ in range(rng.randint(1, 5))]
    array, lines, text = seed % 2, [], "\n" * rng.randint(0, 9)
    text += "[" * array
    for value in values:
        lines.append(text.count("\n") + 1)
        text += json.dumps(value, ensure_ascii=False, indent=rng.choice([None, 1]) if array else None)
        text += ("]" if value is values[-1] else ",") * array + " \n" * rng.randint(1 - array, 2)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
    (tmp_path / "rows").write_text(text, encoding, newline=rng.choice(["\n", "\r\n", "\r"]))
    assert [(one.line, one.parse()) for one in read_rows(tmp_path / "rows")] == list(zip(lines, values, strict=True))


@pytest.mark.parametrize(
    ("data", "good"),
    [
        (b'[1,\n{"a": 1, "a": 2},\n3]', [True, False, True]),
        (b'[1,\n"caf\xe9",\n3]', [True, False, True]),
        (b"1\n" + b"2" * 99 + b"\n3", [True, False, True]),
        (b"[1," + b"2" * 99 + b",3]", [True, False, True]),
        ("1\n23".encode("utf-16")[:-1], [True, False]),
    ],
)
def test_damage_spoils_one_row(data, good, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_rows, "MAX_ROW_CHARACTERS", 20)
    (tmp_path / "rows").write_bytes(data)
    for one, is_good in zip(read_rows(tmp_path / "rows"), good, strict=True):
        if is_good:
            assert one.parse() in (1, 2, 3)
        else:
            with pytest.raises(ValueError, match="the row"):
                one.parse()


def test_rows_from_a_spreadsheet_run(batch, tmp_path):
    short = '"{""max_tokens"": 2}"'
    sheet = "Album\r\n\r\nID;Style;Lyrics;Seed;cot;Semantic sampling;Remarks\r\n"
    sheet += f'2;folk;"[Verse]\r\nla; la";7,0;off;{short};redo\r\n;;;;;;'
    result = batch([sheet.encode("utf-8-sig")])
    assert statuses(result) == ["made"] and result[1].count("not used: ['remarks']") == 1
    request = Song.load(tmp_path / "out/2").request
    assert (request.lyrics, request.seed, request.semantic_sampling.max_tokens) == ("[Verse]\nla; la", 7, 2)
    same = {"id": 2.0, "style": "folk", "lyrics": request.lyrics, "seed": "7", "key": "", "bpm": float("nan")}
    assert statuses(batch([same | BRIEF])) == ["kept"]


@pytest.mark.parametrize("seed", range(20))
def test_a_sheet_is_read_however_it_is_saved(seed, tmp_path):
    rng = random.Random(seed)
    rows = [
        {
            "id": str(number),
            "style": "folk, slow",
            "lyrics": "[" + "".join(rng.choices('",;|\t\n é歌\u2028', k=9)) + "]",
            "bpm": rng.randint(20, 400),
            "cfg_scale": 1.5,
            "instrumental": rng.random() < 0.5,
        }
        for number in range(rng.randint(1, 4))
    ]
    text, lines = io.StringIO(), []
    writer = csv.writer(text, delimiter=rng.choice(",;\t"), lineterminator="\n", quoting=rng.choice([0, 1]))
    writer.writerows([["Our album", ""], []][: rng.randint(0, 2)])
    writer.writerow(["", *(f" {name.upper()}" for name in rows[0])])
    for index, one in enumerate(rows):
        lines.append(text.getvalue().count("\n") + 1)
        typed = {
            "bpm": f"{one['bpm']}{rng.choice(['', '.0', ',00'])}",
            "cfg_scale": rng.choice(["1.5", "1,50", "1.5E+00"]),
        }
        writer.writerow([index, *(one | typed).values()])
    encoding, newline = rng.choice(["utf-8", "utf-8-sig", "utf-16"]), rng.choice(["\n", "\r\n", "\r"])
    (tmp_path / "rows.csv").write_text(text.getvalue(), encoding, newline=newline)
    read = [(one.line, with_json_types(one.parse())) for one in read_rows(tmp_path / "rows.csv")]
    assert read == list(zip(lines, rows, strict=True))


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", b"id,style,seed\na,folk,1.23457E+11", "rounded"),
        ("a.csv", b"id;style;seed\na;folk;831.001", "ambiguous"),
        ("a.csv", b"id,style\na,folk, slow", "cell 3 has no column"),
        ("a.csv", b'id,style\na,"folk', "not closed"),
        ("a.csv", b"id,style\na,caf\xe9", "CSV UTF-8"),
        ("a.csv", b"a,folk,la", "no header"),
        ("a.csv", b"id,style,Style", "twice"),
        ("a.jsonl", b'{"seed": 1.8e19}', "rounded"),
        ("a.json", b"\n[1,\n{oops}]", "not valid JSON.*line 3"),
        ("a.json", b"[1,\n2,", "not valid JSON"),
        ("a.xlsx", b"PK", "workbook"),
    ],
)
def test_what_a_sheet_has_spoiled_is_named(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=words):
        with_json_types(next(read_rows(tmp_path / name)).parse())


def test_every_id_is_a_usable_folder_name_on_windows():
    names = {"con": "con+", "NUL.v2": "NUL+.v2", "a.": "a.+", "aux.": "aux+.+", "console": "console", "a": "a"}
    assert {name: folder_name(name, "win32") for name in names} == names
    assert [folder_name(name, "linux") for name in names] == list(names)
