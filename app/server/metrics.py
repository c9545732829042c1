"""The server's figures, for Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ...workflows.events import Done, Ended, Event, Failed, StageDone, Tokens

# From a short clip on a GPU to a long song on a CPU.
SECONDS = (0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560)


class Metrics:
    """Counts the songs of both routes since the start. Each server has a registry of its own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.songs = Counter("yue2_songs", "Songs that have ended.", ["status"], registry=registry)
        self.truncated = Counter("yue2_truncated_songs", "Completed songs that were cut.", registry=registry)
        self.tokens = Counter("yue2_tokens", "Tokens drawn.", ["stage"], registry=registry)
        self.audio = Counter("yue2_audio_seconds", "The length of the completed songs.", registry=registry)
        self.stages = Histogram("yue2_stage_seconds", "A stage's time.", ["stage"], registry=registry, buckets=SECONDS)
        self.queue = Gauge("yue2_queue_songs", "Songs in the engine.", ["state"], registry=registry)
        self.unfetched = Gauge(
            "yue2_unfetched_bytes", "The size of the jobs that cannot be removed.", registry=registry
        )
        self.up = Gauge("yue2_engine_up", "0 after a fault of the device.", registry=registry)
        for status in ("completed", "failed", "cancelled"):
            self.songs.labels(status)  # A rate needs the zero before the first one.

    def count(self, event: Event) -> None:
        if isinstance(event, Tokens):
            self.tokens.labels(event.stage).inc(len(event.tokens))
        elif isinstance(event, StageDone) and event.stage in event.song.timings:
            self.stages.labels(event.stage).observe(event.song.timings[event.stage])
        elif isinstance(event, Done):
            self.songs.labels("completed").inc()
            self.truncated.inc(bool(event.song.truncated))
            self.audio.inc(0 if event.song.audio is None else event.song.audio.shape[1] / event.song.sampling_rate)
        elif isinstance(event, Ended):
            self.songs.labels("failed" if isinstance(event, Failed) else "cancelled").inc()
