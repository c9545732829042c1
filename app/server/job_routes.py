"""The routes of jobs. Plain functions run in a thread pool, so that neither parsing nor the disk holds up others."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.responses import StreamingResponse

from ...common.errors import collect_warnings
from ...song.release import Release
from .bodies import (
    COVER_SCHEMA,
    EDIT_SCHEMAS,
    JOB_SCHEMA,
    PICTURE_TYPES,
    SING_SCHEMA,
    Body,
    document_body,
    read_picture,
    read_upload,
)
from .errors import report_warning
from .formats import AUDIO, SCORE_FORMATS, check_format, check_release, encode_score, encode_song, make_headers
from .jobs import Jobs, hash_request
from .queries import AUDIO_QUERY, LIST_QUERY, SCORE_QUERY, document_query, read_query
from .replies import Deleted, JobList, JobReply, Replies
from .results import load_planned_song, load_song, read_lyrics, read_score

BLOCK_BYTES = 2**18
AS_TEXT = {"X-Content-Type-Options": "nosniff"}
IdempotencyKey = Annotated[
    str | None, Header(description="a second request with the same key gets the first one's job")
]


def send_result(data: bytes, headers: dict[str, str], on_sent: Callable[[], None]) -> Response:
    """Sent in blocks, so that a download that breaks off does not count as fetched."""

    def blocks() -> Iterator[bytes]:
        for start in range(0, len(data), BLOCK_BYTES):
            if start + BLOCK_BYTES >= len(data):
                on_sent()  # Before the last block, since a client that has all of it may leave at once.
            yield data[start : start + BLOCK_BYTES]

    return StreamingResponse(blocks(), headers=headers | {"Content-Length": str(len(data))})


def add_submitting_routes(router: APIRouter, jobs: Jobs) -> None:
    """Each makes a new job. Once accepted, that is finished even if the server restarts."""
    operations = jobs.operations

    def submit_edit(operation: str, source: str, body: bytes, key: str | None) -> JobReply:
        hashes = hash_request(key, f"{operation} {source} ".encode() + body)
        return jobs.submit(lambda: operations.read_edit(operation, body, *load_song(jobs, source, "vae")), hashes)

    @router.post("/jobs", status_code=202, openapi_extra=document_body(JOB_SCHEMA))
    def create_job(body: Body, idempotency_key: IdempotencyKey = None) -> JobReply:
        """Queue a song. Once accepted, it is finished even if the server restarts."""
        return jobs.submit(partial(operations.read_song, body), hash_request(idempotency_key, body))

    @router.post("/jobs/cover", status_code=202, openapi_extra=document_body(COVER_SCHEMA, "multipart/form-data"))
    def create_cover(
        upload: Annotated[tuple[bytes, bytes], Depends(read_upload)], idempotency_key: IdempotencyKey = None
    ) -> JobReply:
        """Queue a song whose score is heard in a recording: a hummed melody, or a whole mix."""
        body, recording = upload
        hashes = hash_request(idempotency_key, b"cover " + hashlib.sha256(recording).digest() + body)
        return jobs.submit(partial(operations.read_cover, body, recording), hashes)

    @router.post("/jobs/{job_id}/sing", status_code=202, openapi_extra=document_body(SING_SCHEMA))
    def sing_job(job_id: str, body: Body, idempotency_key: IdempotencyKey = None) -> JobReply:
        """Queue a job that sings a completed job's score."""
        hashes = hash_request(idempotency_key, f"sing {job_id} ".encode() + body)
        return jobs.submit(lambda: operations.read_sing(body, *load_song(jobs, job_id, "abc")), hashes)

    @router.post("/jobs/{job_id}/retake", status_code=202, openapi_extra=document_body(EDIT_SCHEMAS["retake"]))
    def retake_job(job_id: str, body: Body, idempotency_key: IdempotencyKey = None) -> JobReply:
        """Queue a job that sings part of a completed job's song again, and keeps the rest."""
        return submit_edit("retake", job_id, body, idempotency_key)

    @router.post("/jobs/{job_id}/extend", status_code=202, openapi_extra=document_body(EDIT_SCHEMAS["extend"]))
    def extend_job(job_id: str, body: Body, idempotency_key: IdempotencyKey = None) -> JobReply:
        """Queue a job that makes a completed job's song longer."""
        return submit_edit("extend", job_id, body, idempotency_key)


def add_state_routes(router: APIRouter, jobs: Jobs) -> None:
    @router.get("/jobs", openapi_extra=document_query(LIST_QUERY))
    def list_jobs(request: Request) -> JobList:
        """A page of the jobs, the newest first."""
        return jobs.list_page(**read_query(request, LIST_QUERY))

    @router.get("/jobs/{job_id}")
    def get_job(job_id: str) -> JobReply:
        """The job's status and progress."""
        if (job := jobs.describe(job_id)).status == "failed":
            jobs.mark_fetched(job_id)
        return job

    @router.delete("/jobs/{job_id}")
    def delete_job(job_id: str) -> Deleted:
        """Remove a job that has ended, with its song."""
        jobs.delete(job_id)
        return Deleted(id=job_id)

    @router.post("/jobs/{job_id}/cancel")
    def cancel_job(job_id: str) -> JobReply:
        """Stop the job. One that has ended stays as it is."""
        return jobs.cancel(job_id)


def add_result_routes(router: APIRouter, jobs: Jobs) -> None:
    audio_query, path = document_query(AUDIO_QUERY), "/jobs/{job_id}/audio"
    with_picture = audio_query | document_body({"type": "string", "format": "binary"}, *PICTURE_TYPES)
    scores: Replies = {200: {"content": {kind: {} for _, kind in SCORE_FORMATS.values()}}}

    def send_audio(job_id: str, request: Request, picture: bytes | None) -> Response:
        options = read_query(request, AUDIO_QUERY)
        name = check_format(options.pop("response_format", "wav"))
        check_release(release := Release(**options, cover_art=picture), name)
        job = jobs.describe(job_id)
        with collect_warnings() as warnings:
            data = encode_song(load_song(jobs, job_id, "vae")[0], name, release)
        headers = make_headers(name, job.seed, job.truncated, [*job.warnings, *map(report_warning, warnings)])
        # Whoever has a clip does not have the song yet.
        return send_result(data, headers, lambda: None if release.clip else jobs.mark_fetched(job_id))

    @router.get(path, response_class=Response, responses=AUDIO, openapi_extra=audio_query)
    def get_audio(job_id: str, request: Request) -> Response:
        """A completed job's audio, as a file with tags."""
        return send_audio(job_id, request, None)

    @router.post(path, response_class=Response, responses=AUDIO, openapi_extra=with_picture)
    def get_audio_with_cover_art(
        job_id: str, request: Request, picture: Annotated[bytes, Depends(read_picture)]
    ) -> Response:
        """The same file, with the body as its cover art."""
        return send_audio(job_id, request, picture)

    @router.get(
        "/jobs/{job_id}/score", response_class=Response, responses=scores, openapi_extra=document_query(SCORE_QUERY)
    )
    def get_score(job_id: str, request: Request) -> Response:
        """The score, as soon as it is planned."""
        name = read_query(request, SCORE_QUERY).get("format", "abc")
        data = read_score(jobs, job_id) if name == "abc" else encode_score(load_planned_song(jobs, job_id), name)
        return Response(data, media_type=SCORE_FORMATS[name][1], headers=AS_TEXT)

    @router.get("/jobs/{job_id}/lyrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def get_lyrics(job_id: str) -> Response:
        """The words that the job sings. A cover has them once they are heard."""
        return Response(read_lyrics(jobs, job_id), media_type="text/plain", headers=AS_TEXT)
