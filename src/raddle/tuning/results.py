"""The file in which a search keeps what it has tried, so that it can go on after an interruption."""

import fcntl
import json
import os
import warnings
from pathlib import Path
from typing import Any

from raddle.files import cache_directory, write_whole

VERSION = 1


class Results:
    """One search's part of the file: an outcome for each candidate, by the digest of its plan.

    Without a path the file is the cache's, which is begun again if it is damaged, and done without if it is unusable.
    """

    def __init__(self, path: Path | None, key: str, about: dict[str, str]) -> None:
        if path and not path.resolve().parent.is_dir():
            raise ValueError(f"there is no folder {path.parent} to keep {path.name} in")
        self.path, self.cached = (path or cache_directory() / f"tuning-{VERSION}.json").absolute(), path is None
        self.key, self.about, self.saved = key, about, True
        self.outcomes: dict[str, dict[str, Any]] = {}
        self._save()  # which reads it too, so that a bad path is known before any work is done

    def _read(self) -> dict[str, Any]:
        if not self.path.is_file() or not (text := self.path.read_bytes()).strip():
            return {}
        refusal = f"{self.path} is not a file of tuning results, and is left as it is"
        try:
            if (version := (data := json.loads(text))["version"]) == VERSION:
                return {key: _checked(search) for key, search in data["searches"].items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            if self.cached:
                return {}
            raise ValueError(f"{refusal}: {type(error).__name__}: {error}") from error
        raise ValueError(f"{refusal}: it has version {version!r}, and this release reads version {VERSION}")

    def add(self, candidate: str, outcome: dict[str, Any]) -> None:
        self.outcomes[candidate] = outcome
        self._save()

    def _save(self) -> None:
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
        """Under a lock on the folder, so that other searches lose nothing either."""
        if self.cached:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(self.path.resolve().parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            searches = self._read()
            self.outcomes = searches.get(self.key, {}).get("candidates", {}) | self.outcomes
            searches[self.key] = self.about | {"candidates": self.outcomes}
            write_whole(self.path, f"{json.dumps({'version': VERSION, 'searches': searches}, indent=1)}\n".encode())
        finally:
            os.close(folder)


def _checked(search: Any) -> Any:
    for digest, outcome in search["candidates"].items():
        times = outcome["modelled_ms"], outcome.get("measured_ms", 0)
        if not isinstance(outcome["options"], str) or not all(isinstance(x, int | float) for x in times):
            raise ValueError(f"the options of candidate {digest} must be text, and its times numbers")
    return search
