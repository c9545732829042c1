import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from support import LYRICS, STYLE, assert_same_song

from yue2_hf import Song
from yue2_hf.song.request import Request
from yue2_hf.workflows import streaming
from yue2_hf.workflows.events import Cancelled, Chunk, Done, Ended, Failed, Progress, StageDone, Tokens, Warned
from yue2_hf.workflows.song_engine import QueueFullError, SongEngine
from yue2_hf.workflows.song_task import SongTask


def request(frames=3, steps=1, **fields):
    samplings = {"abc_sampling": {"max_tokens": 2}, "semantic_sampling": {"max_tokens": frames}}
    return Request(STYLE, LYRICS, num_inference_steps=steps, **samplings, **fields)


def with_codes(pipe, frames, steps):
    planned = pipe.plan(Song(request(steps=steps, cot="off")))
    return replace(planned, codes=np.arange(frames, dtype=np.int32))


def task_failing_in(pipe, song, method):
    task = SongTask(pipe, song)
    if method:
        setattr(task, method, lambda *arguments: 1 / 0)
    return task


def test_any_order_of_adding_cancelling_and_failing(pipe):
    requests = [request(seed=1), request(2, 2, seed=2, cfg_scale=1.5), request(4, seed=3, cot="off")]
    alone = {one.seed: pipe(Song(one)).songs[0] for one in requests}
    endings = set()

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.engine, self.held, self.events = SongEngine(pipe, rows=3, capacity=4), [], {}

        @rule(one=st.sampled_from(requests), fault=st.sampled_from([None, None, "music", "with_codes", "decode"]))
        def add(self, one, fault):
            task, state = task_failing_in(pipe, Song(one), fault), self.engine.state()
            if state["running"] + state["waiting"] == 4:
                with pytest.raises(QueueFullError):
                    self.engine.add(task)
            else:
                self.engine.add(task)
                self.held.append(task)
                self.events[task] = []

        @precondition(lambda self: self.held)
        @rule(index=st.integers(0, 3))
        def cancel(self, index):
            self.held[index % len(self.held)].cancel()

        @precondition(lambda self: self.held)
        @rule(steps=st.integers(1, 4))
        def step(self, steps):
            for task, event in (pair for _ in range(steps) for pair in self.engine.step()):
                assert task in self.held
                self.events[task].append(event)
                if isinstance(event, Ended):
                    self.held.remove(task)
                    self.check_ending(task, event)

        def check_ending(self, task, event):
            expected = alone[event.song.request.seed]
            endings.add(type(event))
            stages = [one.stage for one in self.events[task] if isinstance(one, StageDone)]
            assert stages + task.remaining == ["abc", "semantic", "acoustic", "vae"]
            assert task.status == type(event).__name__.lower()
            if isinstance(event, Done):
                assert_same_song(event.song, expected)
                drawn = [one for one in self.events[task] if isinstance(one, Tokens) and one.stage == "semantic"]
                assert [code for one in drawn for code in one.tokens] == expected.codes.tolist()
            elif isinstance(event, Failed):
                assert isinstance(event.error, ZeroDivisionError)
            else:
                assert task.cancelled

        @invariant()
        def counts_and_order_hold(self):
            statuses = [task.status for task in self.held if task.status == "running" or not task.cancelled]
            assert statuses == sorted(statuses)  # No song starts before an earlier one.
            counts = {status: statuses.count(status) for status in ("running", "waiting")}
            assert self.engine.state() == counts | {"capacity": 4} and self.engine.busy == bool(self.held)

        def teardown(self):
            self.step(100)
            assert not self.held
            self.engine.close()

    options = settings(max_examples=12, stateful_step_count=14, deadline=None, derandomize=True, database=None)
    run_state_machine_as_test(Machine, settings=options)
    assert endings == {Done, Failed, Cancelled}


def test_a_short_request_does_not_wait_for_a_long_flow(pipe):
    long, short = SongTask(pipe, with_codes(pipe, 60, 200)), SongTask(pipe, Song(request()))
    with SongEngine(pipe, rows=2) as engine:
        engine.add(long)
        assert [(event.stage, event.done, event.total) for _, event in engine.step()] == [("acoustic", 1, 200)]
        engine.add(short)
        while not short.finished:
            engine.step()
        assert short.status == "done" and 3 < long.done < 20
    assert long.status == "cancelled"


def test_a_finished_stage_is_reported_before_the_next_one_begins(pipe):
    with SongEngine(pipe, rows=1) as engine:
        engine.add(SongTask(pipe, Song(request())))
        while engine.busy:
            assert len({event.stage for _, event in engine.step() if isinstance(event, Progress | StageDone)}) == 1


def test_few_acoustic_prefixes_exist_at_once(pipe, monkeypatch):
    tasks = [SongTask(pipe, with_codes(pipe, *size)) for size in ((90, 5), (80, 3), (70, 3), (2, 1))]
    context = len(tasks[0].song.prompt_ids) + 2 * 90 + 3
    monkeypatch.setattr(pipe.model.config, "max_position_embeddings", context)
    with SongEngine(pipe, rows=2) as engine:
        ended = []
        for its_task, event in engine.run(tasks):
            solving = [task for task in tasks if task.stage == "acoustic" and task.done]
            assert len([task for task in solving if task is not tasks[3]]) <= 1
            ended += [its_task] if isinstance(event, Done) else []
    assert ended[0] is tasks[3] and len(ended) == 4


def test_run_reports_a_song_that_cannot_fit_and_warnings_as_events(pipe, caplog):
    tasks = [SongTask(pipe, Song(Request(STYLE, "la " * 30000))), SongTask(pipe, Song(request()), last="semantic")]
    with SongEngine.for_tasks(pipe, tasks) as engine:
        with pytest.raises(ValueError, match="cannot fit"):
            engine.add(tasks[0])
        events = [event for _, event in engine.run(tasks)]
    assert isinstance(events[0], Failed) and isinstance(events[-1], Done) and events[-1].song.latents is None
    assert any("music was truncated" in one.message for one in events if isinstance(one, Warned)) and not caplog.text


def test_a_stream_beside_another_song_is_the_stream_alone(pipe, monkeypatch):
    for name, frames in {"FIRST_WINDOW": 20, "WINDOW": 8, "FRAMES_AHEAD": 2}.items():
        monkeypatch.setattr(streaming, name, frames)
    *chunks, alone = pipe.stream(Song(request(34, 2)))
    tasks = [streaming.StreamTask(pipe, Song(request(34, 2))), SongTask(pipe, Song(request(30, seed=2)))]
    with SongEngine.for_tasks(pipe, tasks) as engine:
        heard = [event.audio for _, event in engine.run(tasks) if isinstance(event, Chunk)]
    assert [one.shape for one in heard] == [one.shape for one in chunks] and len(heard) == 3
    assert_same_song(tasks[0].song, alone)


def test_a_thread_serves_until_it_is_stopped(pipe):
    engine, events, begun = SongEngine(pipe, rows=1), [], threading.Event()
    running, waiting = (SongTask(pipe, Song(request(9000))) for _ in range(2))
    running.song = replace(running.song, request=replace(running.song.request, semantic_sampling={"min_tokens": 9000}))

    def serve():
        while engine.wait():
            events.extend(event for _, event in engine.step())
            if any(isinstance(one, Progress) for one in events):
                begun.set()

    thread = threading.Thread(target=serve)
    thread.start()
    engine.add(running)
    engine.add(waiting)
    assert begun.wait(60)
    engine.stop()
    thread.join()
    assert isinstance(events[-1], Cancelled) and (running.status, waiting.status) == ("cancelled", "waiting")
