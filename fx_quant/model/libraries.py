"""What a model's library needs beyond plain torch. `fx_quant.integrations` fills this in for each."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from fx_quant.model import encoder_layers

Table = dict[str, Any]

NOT_STORED = "{}='8bit' is not kept with compressed weights. Give the same config when you compile the model."
# Marks on a module: it was part of a model when that was compressed; that config gave a field "8bit".
CONSIDERED = "_fx_quant_considered"
WANTS_8_BITS = {field: f"_fx_quant_wants_8bit_{field}" for field in ("attention", "kv_cache")}
WANTS_EXACT_PREFILL = "_fx_quant_wants_exact_prefill"
# What is assigned as a module is hooked or unhooked.
HOOKING_ATTRIBUTES = frozenset(["forward", "_diffusers_hook"])


class Library:
    """The default behaviour, for a module that comes from no known library."""

    packages: tuple[str, ...] = ()  # A model's class or one of its bases comes from these.
    marker = "config.json"  # A file that a folder of the library's may have in the place of a config.
    has_standard_layouts = False  # Whether its own loader reads the hub's quantized layouts.
    index_attribute = ""  # Where a block's modules keep its place in the model.

    def after_compile(self, module: nn.Module) -> None:
        """Called when `fx_quant.compile` has moved the module to a subclass."""

    def entry_points(self, module: nn.Module) -> list[nn.Module]:
        """The submodules that the module's own methods call without going through its `forward`."""
        return []

    def compiled_members(self, plain: type[nn.Module]) -> dict[str, Any]:
        """What the class of a module gains when `fx_quant.compile` compiles it in place."""
        return {}

    def hides_work(self, module: nn.Module) -> bool:
        """Whether a call of the module, as it is set up now, would keep work from the passes."""
        return encoder_layers.is_untraceable(module)

    def expose_work(self, module: nn.Module) -> None:
        """Set the module up so that it does not, now or later."""
        encoder_layers.make_traceable(module)

    def call_kind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Hashable:
        """Tells apart the calls of a compiled module that carry state, and could not share a graph."""
        return None

    def hidden_inputs(self) -> Hashable:
        """What a region's graph depends on, and Dynamo does not guard."""
        return None

    def before_tracing(self, model: nn.Module) -> None:
        """Called when a region of `model` is about to be traced."""

    def stand_in(self, module: nn.Module, kwargs: Mapping[str, Any]) -> Callable[..., Any] | None:
        """What makes this call of a compiled module, from its plain `forward`, `args` and `kwargs`."""
        return None

    def rounding_cache(self, model: nn.Module) -> tuple[dict[str, Any], Callable[[], int]]:
        """Arguments with which a call attends to an 8-bit KV cache, and what then counts its layers."""
        return {}, lambda: 0

    def focus(self, state: Any, index: int, undo: ExitStack) -> list[Tensor]:
        """If a block's argument has a part for each block, make the block's own look alike for all.

        Returns that part's tensors.
        """
        return []

    def obstacle(self, module: nn.Module) -> str | None:
        """The reason that the module's own weights cannot reach a graph, as the module is set up now."""
        return None

    def roles(self, module: nn.Module) -> dict[str, str]:
        """The submodules that `select="auto"` leaves alone for what they are part of, by relative name."""
        return {}

    def is_whole_model(self, module: nn.Module) -> bool:
        """Whether the module's layers are named as they would be with nothing around it."""
        return False

    def saves_without_scales(self, module: nn.Module) -> bool:
        """Whether the library's own `save_pretrained` would write the module's state dict as its weights."""
        return False

    def trains_copies(self, module: nn.Module) -> bool:
        """Whether the module's `update` copies a layer, to train it in the original's place."""
        return False

    def after_compress(self, module: nn.Module) -> None:
        """Called for each module of a model that has been compressed or loaded."""

    def mask_argument(self, model: nn.Module) -> str:
        """The keyword argument that says which rows of the output are padding."""
        return "attention_mask"

    def settings(self, model: nn.Module) -> dict[str, Table]:
        """The JSON files that describe the model, by name."""
        return {}

    def restored(self, model: nn.Module, read: Callable[[str], Table | None]) -> dict[str, Any]:
        """The attributes that the model takes from those files. `read` gives None for a missing one."""
        return {}

    def hub_names(self, model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors as the library would save them, which may rename, split or join them."""
        return tensors

    def misreading(self, model: nn.Module, packed: Any) -> tuple[str, str] | None:
        """A weight that a reader of the `Packed` files would get wrong, and a clause that says how."""
        return None

    def rebuilt(self, model: nn.Module, contents: Any) -> nn.Module | None:
        """A model like `model`, from contents that have the hub's names, if the library converts those."""
        return None

    def loader(self, model_class: type) -> Callable[..., tuple[Any, Any]]:
        """What loads the class: from it, a source, a config and options, to a model and its loading info."""
        raise TypeError(
            f"{model_class.__name__} is not a model class of transformers, diffusers or "
            "sentence-transformers. For any other model, use fx_quant.compress or fx_quant.load."
        )

    def initializer(self, module: nn.Module) -> Callable[[nn.Module], object] | None:
        """The function with which `module` initializes its submodules."""
        return None


class Offloader:
    """A library that loads a module's tensors when the module is called, which a `Storage` never is."""

    attributes: tuple[str, ...] = ()  # In which it keeps its hooks on a module.

    def adopt(self, layer: nn.Module) -> None:
        """Called whenever a layer with compressed weights, or one of those, may have been hooked."""

    def hides_values(self, module: nn.Module) -> bool:
        """Whether the module's tensors hold uninitialized memory between calls."""
        return False

    def fetcher(self, storage: Any) -> tuple[Callable[[str], Tensor], torch.device] | None:
        """What reads an offloaded tensor by name, and the device that it reads to."""
        return None


# `fx_quant.integrations` fills these.
LIBRARIES: list[Library] = []
OFFLOADERS: list[Offloader] = []


def offloaders_of(*modules: nn.Module) -> list[Offloader]:
    """Those that have a hook on any of the modules."""
    return [each for each in OFFLOADERS if any(name in vars(m) for name in each.attributes for m in modules)]


def check_holds_values(model: nn.Module) -> None:
    if any(each.hides_values(module) for module in model.modules() for each in offloaders_of(module)):
        raise ValueError("The model's weights are offloaded to a disk. Compress and save it before that.")


def library_of(model: nn.Module | type) -> Library:
    return _library_of(model if isinstance(model, type) else type(model))


@functools.cache
def _library_of(kind: type) -> Library:
    packages = {each.__module__.partition(".")[0] for each in kind.__mro__}
    return next((each for each in LIBRARIES if packages.intersection(each.packages)), Library())


def callers(method: str, kind: type = nn.Module) -> Iterator[Any]:
    """The objects whose method of that name is on the stack. It serves where a library has no hook."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == method and isinstance(caller := frame.f_locals.get("self"), kind):
            yield caller


def hides_work(model: nn.Module) -> bool:
    return any(library_of(module).hides_work(module) for module in model.modules())


def expose_work(model: nn.Module) -> None:
    for module in model.modules():
        library_of(module).expose_work(module)
