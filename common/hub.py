"""Finds a model's files in a folder or on the Hugging Face Hub, and says what to do when the Hub refuses."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants, errors, get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub.file_download import REGEX_COMMIT_HASH

from .errors import RequestError, one_line
from .files import read_json

ACCESS_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
LOCATION_OPTIONS = ("revision", "subfolder")
# Used when no revision is asked for. With a commit, a cached load makes no request, and a new commit upstream does
# not download the weights again where the cache has no symbolic links (Windows).
PINNED_REVISIONS = {
    "m-a-p/YuE2-3B": "8f24312f187763b9854adeec87e437e2b03bbff1",
    "m-a-p/YuE2-Vae": "152733a19ad43aa67e367f9b5503ef8075bb5126",
    "m-a-p/YuE2-Vae-legacy": "b54118f0fc462f08999d1ec07e88817f4ee3f770",
}
# Optional files that those commits do not have. A cache that another program filled has no note of that.
RELEASES_LACK = ("adapter_config.json", "model_index.json", "tokenizer_config.json", "vae/config.json")
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"

# Keyword arguments of `hf_hub_download`: those named in ACCESS_OPTIONS and LOCATION_OPTIONS.
HubOptions = dict[str, Any]


class NotCachedError(FileNotFoundError):
    """Without the Hub, nothing tells whether a repository has this file."""


def describe_refusal(error: errors.HfHubHTTPError, repo: str) -> str:
    status = error.response.status_code
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated: accept its terms at {constants.ENDPOINT}/{repo}, then {LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f'{repo} has no such revision; revision="main" (--revision main) is its newest'
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no repository {repo}; check the name, and if it is private, {LOG_IN}"
    if status == 429:
        return f"too many requests; wait five minutes and try again, or {LOG_IN} for a higher limit"
    if status in (401, 403):
        return f"access to {repo} is refused; {LOG_IN}, with a token that may read it"
    return "try again later"


@contextmanager
def explain_refusals(repo: str) -> Iterator[None]:
    """Around a call of the Hub's client: its failure becomes an `OSError` that says what to do."""
    try:
        yield
    except errors.HFValidationError as error:
        raise OSError(f"{repo} is neither a folder nor the name of a Hub repository") from error
    except Exception as error:  # The Hub's HTTP client, and so the class of its errors, varies by version.
        # hf_hub_download reports a 403 or a 429 as a lost connection, with the answer as its cause.
        answer = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if isinstance(answer, errors.HfHubHTTPError):
            raise OSError(
                f"the Hub answered {answer.response.status_code}: {describe_refusal(answer, repo)}"
            ) from error
        if isinstance(error, errors.LocalEntryNotFoundError):
            raise NotCachedError(f"a file of {repo} is not in the cache, and the Hub is out of reach") from error
        raise OSError(f"cannot download from {repo}: {one_line(error)}") from error


class Place(NamedTuple):
    """A folder or a Hub repository, with the options to read from it."""

    source: str
    hub: HubOptions

    @classmethod
    def of(cls, source: str | os.PathLike[str], options: Mapping[str, object]) -> "Place":
        """`options` may hold others than the Hub's, which are left out."""
        if not isinstance(source, str | os.PathLike):
            raise RequestError(f"weights are named by a folder or a Hub id, not by {source!r:.60}")
        name = os.fspath(source)
        hub = {key: options[key] for key in ACCESS_OPTIONS if options.get(key) is not None}
        hub |= {key: options[key] for key in LOCATION_OPTIONS if options.get(key)}
        if name in PINNED_REVISIONS:
            hub.setdefault("revision", PINNED_REVISIONS[name])
        return cls(name, hub)

    @property
    def is_folder(self) -> bool:
        return Path(self.source).is_dir()

    @property
    def is_offline(self) -> bool:
        return bool(self.hub.get("local_files_only")) or constants.is_offline_mode()

    @property
    def is_pinned(self) -> bool:
        return bool(self._revision and REGEX_COMMIT_HASH.match(self._revision))

    @property
    def _revision(self) -> str | None:
        revision = self.hub.get("revision")
        return getattr(revision, "resolved", revision)  # transformers passes a branch that it has looked up.

    @property
    def access(self) -> HubOptions:
        """The options that also hold for other repositories."""
        return {key: value for key, value in self.hub.items() if key in ACCESS_OPTIONS}

    def inside(self, subfolder: str) -> "Place":
        subfolder = self._path_of(subfolder)
        if self.is_folder:
            return Place(str(Path(self.source, subfolder)), self.access)
        return Place(self.source, self.hub | {"subfolder": subfolder})

    def weights(self, repo: str | os.PathLike[str] | None = None, revision: str | None = None) -> "Place":
        """Where the weights are: in `repo`, else in the `weights_repo` that config.json names, else here."""
        pointer = read_json(path) if (path := self.find("config.json")) else {}
        if repo is None:
            repo, revision = pointer.get("weights_repo"), revision or pointer.get("weights_revision")
        if repo is None and revision is None:
            return self
        return Place.of(repo or self.source, self.access | {"revision": revision})

    def find(self, name: str) -> Path | None:
        """A file, downloaded if need be, or None if there is none. Raises `NotCachedError` if that is unknown."""
        path = self._path_of(name)
        found = Path(self.source, path) if self.is_folder else self._download(path)
        return found if found is not None and found.is_file() else None

    def require(self, name: str) -> Path:
        """A file, downloaded if need be. The error tells a missing file from a refusal or a lost connection."""
        if (found := self.find(name)) is None:
            raise FileNotFoundError(f"{self.source} has no {self._path_of(name)}")
        return found

    def get_loader_path(self) -> str:
        """The name to give to transformers: the cached folder, if the Hub cannot or need not be asked.

        With a Hub id, the Hub's client fetches data for its User-Agent once a day, in spite of `local_files_only`.
        """
        # transformers also loads an adapter that lies beside the weights, and has to download that itself.
        if self.is_folder or not (self.is_offline or (self.is_pinned and not self.find("adapter_config.json"))):
            return self.source
        return str(self.require("config.json").parents[len(Path(self._path_of("config.json")).parts) - 1])

    def _path_of(self, name: str) -> str:
        return f"{self.hub['subfolder']}/{name}" if self.hub.get("subfolder") else name

    def _download(self, path: str) -> Path | None:
        if self.is_offline or (self.is_pinned and not self.hub.get("force_download")):
            with suppress(NotCachedError):
                return self._read_cache(path)
        if not self.is_offline:
            with suppress(NotCachedError), explain_refusals(self.source):
                try:
                    return Path(hf_hub_download(self.source, path, revision=self.hub.get("revision"), **self.access))
                except errors.RemoteEntryNotFoundError:
                    return None
        if path in RELEASES_LACK and (self.source, self._revision) in PINNED_REVISIONS.items():
            return None
        return self._read_cache(path)

    def _read_cache(self, path: str) -> Path | None:
        """The cache notes which files a commit lacks, and `hf download` leaves a list of those that it has."""
        cache = self.hub.get("cache_dir")
        with explain_refusals(self.source):
            cached = try_to_load_from_cache(self.source, path, cache, self._revision)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        with suppress(errors.CachedRepoTreeNotFoundError):
            listed = get_cached_repo_tree(self.source, revision=self._revision, cache_dir=cache)
            if all(file.path != path for file in listed):
                return None
        reason = "downloads are switched off" if self.is_offline else "the Hub is out of reach"
        raise NotCachedError(
            f"{path} of {self.source} is not in the cache, and {reason}; run this once with the Hub in reach"
        )
