"""Reading files with errors that name the file, and replacing files only once all are written."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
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


@contextlib.contextmanager
def replacing(folder: Path, names: Sequence[str], prefix: str) -> Iterator[Path]:
    """Gives a folder to write these files in. They then move to `folder` in order, or else none does."""
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as drafts, contextlib.ExitStack() as undo:
        yield Path(drafts)
        for name in names:  # Otherwise a power cut could keep a rename and lose the content.
            with Path(drafts, name).open("rb+") as file:
                os.fsync(file.fileno())
        for path in (folder / name for name in names[:-1]):
            restore = functools.partial(path.write_bytes, path.read_bytes()) if path.exists() else path.unlink
            Path(drafts, path.name).replace(path)
            undo.callback(restore)
        Path(drafts, names[-1]).replace(folder / names[-1])
        undo.pop_all()


def write_whole(path: Path, content: bytes) -> None:
    destination = path.resolve()
    with replacing(destination.parent, [destination.name], f".{destination.name}.") as drafts:
        (drafts / destination.name).write_bytes(content)


def digest(paths: Iterable[Path]) -> str:
    """A hash of the files' contents, which does not depend on their paths."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
