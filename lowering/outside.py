"""What the lowering of an op from outside the package is given."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import sympy
import torch

from fx_quant._base.torch_api.inductor import V, ir
from fx_quant.lowering import operands, template


class Kernel:
    """Launches the template that an op was registered with. docs/fusions.md shows how to use it."""

    def __init__(self, name: str, path: Path, device: torch.device) -> None:
        self._name, self._path, self._device = name, path, device

    def launch(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, tuple[Sequence[Any], torch.dtype]],
        *,
        programs: Any,
        warps: int = 4,
        stages: int = 3,
        settings: Mapping[str, Any] | None = None,
    ) -> Any:
        """Run `programs` programs, and return the output, or a tuple if there are several.

        The keys of `inputs` and `outputs` name the kernel's pointers, each to a contiguous tensor. An input
        that is None is left out. `settings` become the template's variables.
        """
        written = {
            name: template.allocate(ir.FixedLayout(self._device, dtype, sympy.sympify(list(shape))))
            for name, (shape, dtype) in outputs.items()
        }
        if shared := inputs.keys() & written.keys():
            raise ValueError(f"{self._name} has both an input and an output named {min(shared)!r}.")
        if programs != 0:
            given = {name: template.contiguous(each) for name, each in inputs.items() if each is not None}
            loader = jinja2.FileSystemLoader(self._path.parent)
            body = template.environment.overlay(loader=loader, cache_size=0).get_template(self._path.name)
            variables = {**(settings or {}), "op_name": self._name, "op_body": body}
            unused = ir.FixedLayout(self._device, torch.uint8, [sympy.S.One])  # Inductor wants a result.
            options: dict[str, Any] = {"warps": warps, "stages": stages, "also_writes": written}
            template.run("outside", variables, given, unused, programs=programs, **options)
        first, *others = written.values()
        return (first, *others) if others else first

    @staticmethod
    def static(size: Any) -> int:
        """`size` as an int. The graph is compiled again for a call in which it differs."""
        return V.graph.sizevars.guard_int(size)

    @staticmethod
    def ceil_div(size: Any, step: int) -> Any:
        """How many blocks of `step` cover `size`, which may be symbolic."""
        return operands.ceil_div(size, step)
