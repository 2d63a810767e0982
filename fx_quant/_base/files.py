"""Reading files with errors that name the file, and writing files atomically."""

import contextlib
import hashlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError


def beside(path: str | os.PathLike[str], name: object) -> Path:
    """The file that `path` refers to by `name`, which must not lead out of its folder."""
    if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
        raise ValueError(f"{name!r} is not the name of a file in the same folder.")
    return Path(path).with_name(name)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ValueError(f"{path} is missing.") from None
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file ({error}).") from None


def draft_of(path: Path) -> Path:
    """Where to write first, so that a failed write does not cost the file that was there."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


def drafted_name(path: Path) -> str:
    """The name of the file that `path` is a draft of, or "" if it is no draft."""
    draft = re.fullmatch(r"\.(.+)\.[0-9a-f]{32}", path.name)
    return draft[1] if draft else ""


def remove_draft(path: Path) -> None:
    # In a shared folder it may be another user's, which is no reason to fail.
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Makes writers to `folder` take turns, so that any draft that one finds is of a writer that was killed.

    The folder itself is locked, as a lock file would stay behind. Windows and some network file systems
    cannot do that, and go without.
    """
    with contextlib.ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not be enough if the process has forked meanwhile.
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def flush(path: Path) -> None:
    """Without this, a power cut could keep a rename and lose the content."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_whole(path: Path, content: bytes) -> None:
    destination = path.resolve()
    draft = draft_of(destination)
    with exclusive(destination.parent):
        try:
            draft.write_bytes(content)
            flush(draft)
            draft.replace(destination)
        finally:
            draft.unlink(missing_ok=True)
        for leftover in list(destination.parent.glob(".*")):
            if drafted_name(leftover) == destination.name:
                remove_draft(leftover)


def digest(paths: Iterable[Path]) -> str:
    """A hash of the files' contents, which does not depend on their paths."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
