"""The source code that generated kernels depend on, as a key for Inductor's caches."""

import functools
from pathlib import Path

import jinja2.meta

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
            key += [*row.sources, files.digest(_with_imports(row.template))]  # It is read at each compile.
    return tuple(key)


def _with_imports(template: Path) -> list[Path]:
    found = [template] if template.is_file() else []
    for path in found:
        for name in jinja2.meta.find_referenced_templates(
            jinja2.Environment().parse(path.read_text("utf-8"))
        ):
            # A name that is only computed while rendering may be any template in the folder.
            paths = [template.parent / name] if name else sorted(template.parent.rglob("*.jinja"))
            found += [each for each in paths if each.is_file() and each not in found]
    return found


def package_files() -> list[Path]:
    """In a checkout, two of the package's folders lie outside it."""
    folders = [Path(__file__).parents[1], *map(Path, (*passes.__path__, *lowering.__path__))]
    found = [file for folder in folders for suffix in ("py", "jinja") for file in folder.rglob(f"*.{suffix}")]
    return sorted({file.resolve() for file in found})


@functools.cache
def _package_digest() -> str:
    return files.digest(package_files())
