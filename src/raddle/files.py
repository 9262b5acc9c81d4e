"""Every file that Raddle keeps is written here."""

import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(dev|proc/[^/]+)/fd/\d+")  # it may lead to a log that a shell has opened


def cache_directory() -> Path:
    """The folder for binaries and tuning results: `$RADDLE_CACHE`, or else `raddle` in the user's cache."""
    if chosen := os.environ.get("RADDLE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raddle"


def write_whole(path: Path, data: bytes) -> None:
    """Writes a file so that other processes, a kill and a full disk all find either the old one or the new."""
    try:
        if _DESCRIPTOR.fullmatch(os.path.abspath(path)) or (path.exists() and not path.is_file()):
            with path.open("ab") as stream:  # a stream, a device or a pipe, which must not be replaced
                stream.write(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the draft's name


def _replace(path: Path, data: bytes) -> None:
    """Writes a draft beside the file, with its permissions, and then renames the draft."""
    draft = path.with_name(f".raddle-{secrets.token_hex(8)}.draft")
    try:
        with draft.open("xb") as stream:
            with contextlib.suppress(FileNotFoundError):
                os.close(os.open(path, os.O_WRONLY))  # renaming would ignore that it is protected
                shutil.copymode(path, draft)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
