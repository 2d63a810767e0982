"""The source code that generated kernels depend on, as a key for Inductor's caches."""

import functools
from pathlib import Path

from fx_quant import lowering, passes
from fx_quant._base import files
from fx_quant.ops.table import OPS


def cache_key() -> tuple[str, ...] | None:
    """None if the source of an op from outside the package is unknown, so that nothing may be cached."""
    key = [_package_digest()]
    for _, row in sorted(OPS.items(), key=lambda item: str(item[0])):
        if row.sources is None:
            return None
        if row.template is not None:
            # Templates are read at each compile, and one may import those beside it.
            templates = sorted({row.template, *row.template.parent.glob("*.jinja")})
            key += [*row.sources.values(), files.digest(filter(Path.is_file, templates))]
    return tuple(key)


def package_files() -> list[Path]:
    """In a checkout, two of the package's folders lie outside it."""
    folders = [Path(__file__).parents[1], *map(Path, (*passes.__path__, *lowering.__path__))]
    found = [file for folder in folders for suffix in ("py", "jinja") for file in folder.rglob(f"*.{suffix}")]
    return sorted({file.resolve() for file in found})


@functools.cache
def _package_digest() -> str:
    return files.digest(package_files())
