"""The file in which a search keeps what it has tried, so that it can go on after an interruption."""

import fcntl
import json
import os
from pathlib import Path
from typing import Any

VERSION = 1


class Results:
    """One search's part of the file: an outcome for each candidate, by the digest of its plan."""

    def __init__(self, path: Path, key: str, about: dict[str, str]) -> None:
        self.path, self.key, self.about = path.resolve(), key, about
        if not self.path.parent.is_dir():
            raise ValueError(f"there is no folder {path.parent} to keep {path.name} in")
        self.outcomes: dict[str, dict[str, Any]] = self._read().get(key, {}).get("candidates", {})
        self._save()  # so that an unwritable path is known before any work is done

    def _read(self) -> dict[str, Any]:
        if not self.path.exists():
            return {}
        try:
            data = json.loads(self.path.read_text(encoding="utf-8-sig") or '{"version": 1, "searches": {}}')
            if data["version"] != VERSION:
                raise ValueError(f"it has version {data['version']!r}, and this release reads version {VERSION}")
            return {
                key: {**search, "candidates": dict(search["candidates"])} for key, search in data["searches"].items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self.path} is not a file of tuning results, and is left as it is: {error!r}") from error

    def add(self, candidate: str, outcome: dict[str, Any]) -> None:
        self.outcomes[candidate] = outcome
        self._save()

    def _save(self) -> None:
        """By renaming, under a lock on the folder, so that other searches lose nothing either."""
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            searches = self._read()
            candidates = searches.get(self.key, {}).get("candidates", {}) | self.outcomes
            searches[self.key] = self.about | {"candidates": candidates}
            draft = self.path.with_name(f".{self.path.name}.draft")
            draft.write_text(json.dumps({"version": VERSION, "searches": searches}, indent=1) + "\n", encoding="utf-8")
            draft.replace(self.path)
        finally:
            os.close(folder)
