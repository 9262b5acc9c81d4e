"""Every file that Raddle keeps is written here."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path


def write_whole(path: Path, data: bytes) -> None:
    """Other processes, a kill and a full disk all find the old file or the new."""
    try:
        if path.exists() and not path.is_file():  # a device or a pipe, which must not be replaced
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # not the draft's name


def _replace(path: Path, data: bytes) -> None:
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
