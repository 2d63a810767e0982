"""Reading files with errors that name the file, and writing files atomically."""

import contextlib
import hashlib
import os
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


def flush(path: Path) -> None:
    """Without this, a power cut could keep a rename and lose the content."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_whole(path: Path, content: bytes) -> None:
    destination = path.resolve()
    draft = draft_of(destination)
    try:
        draft.write_bytes(content)
        flush(draft)
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)


def digest(paths: Iterable[Path]) -> str:
    """A hash of the files' contents, which does not depend on their paths."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
