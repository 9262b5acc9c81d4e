"""The file in which a search keeps what it has tried, so that it can go on after an interruption.

{"version": 1, "searches": {KEY: {"kernel": ..., "arguments": ..., "device": ..., "candidates": {DIGEST: OUTCOME}}}}
"""

import fcntl
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from raddle.files import cache_directory, write_whole

VERSION = 1

# It has a candidate's "options" as text and its "modelled_ms"; and its "measured_ms", or why it was "rejected".
Outcome = dict[str, Any]


class Results:
    """One search's part of the file: an outcome for each candidate, by the digest of its plan.

    Without a path the file is the cache's, which is begun again if it is damaged, and done without if it is unusable.
    """

    def __init__(self, path: Path | None, key: str, about: dict[str, str]) -> None:
        """Reads the outcomes that the file has under this key. `about` is written beside them, for people to read."""
        if path and not path.resolve().parent.is_dir():
            raise ValueError(f"there is no folder {path.parent} to keep {path.name} in")
        self.cached = path is None  # whether the file is the cache's
        self.path = (path or cache_directory() / f"tuning-{VERSION}.json").absolute()
        self.key, self.about = key, about
        self.saved = True  # whether the last attempt to write the file succeeded
        self.outcomes: dict[str, Outcome] = {}
        self._save()  # which reads it too, so that a bad path is known before any work is done

    def add(self, digest: str, outcome: Outcome) -> None:
        """Notes a candidate's outcome, and saves it at once."""
        self.outcomes[digest] = outcome
        self._save()

    def _save(self) -> None:
        """Merges the outcomes with the file's. If the cache's file cannot be used, it only warns, and only once."""
        try:
            self._merge()
            self.saved = True
        except OSError as error:
            if not self.cached:
                raise
            if self.saved:
                reason = f"tuning results cannot be kept in {self.path.parent} ({error.strerror}); set RADDLE_CACHE"
                warnings.warn(reason, RuntimeWarning, stacklevel=1)
            self.saved = False

    def _merge(self) -> None:
        """Reads the file, takes the outcomes that it has for this search, and writes it again with all of them."""
        if self.cached:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with _locked(self.path.resolve().parent):  # so that other searches lose nothing either
            searches = self._read()
            self.outcomes = searches.get(self.key, {}).get("candidates", {}) | self.outcomes
            searches[self.key] = self.about | {"candidates": self.outcomes}
            text = json.dumps({"version": VERSION, "searches": searches}, indent=1)
            write_whole(self.path, f"{text}\n".encode())

    def _read(self) -> dict[str, Any]:
        """Returns every search in the file, by its key. A file that is missing or empty has none."""
        text = self.path.read_bytes() if self.path.is_file() else b""
        if not text.strip():
            return {}
        refusal = f"{self.path} is not a file of tuning results, and is left as it is"
        try:
            data = json.loads(text)
            version = data["version"]
            if version == VERSION:
                return {key: _checked(search) for key, search in data["searches"].items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            if self.cached:
                return {}
            raise ValueError(f"{refusal}: {type(error).__name__}: {error}") from error
        raise ValueError(f"{refusal}: it has version {version!r}, and this release reads version {VERSION}")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds a lock on a folder, against other threads and processes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _checked(search: Any) -> Any:
    """Returns a search that was read from a file, if each of its outcomes has what it must."""
    for digest, outcome in search["candidates"].items():
        times = outcome["modelled_ms"], outcome.get("measured_ms", 0)
        if not isinstance(outcome["options"], str) or not all(isinstance(time, int | float) for time in times):
            raise ValueError(f"the options of candidate {digest} must be text, and its times numbers")
    return search
