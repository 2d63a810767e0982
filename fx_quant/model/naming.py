"""Which layer a weight belongs to, found from the very tensors that a call passes in."""

import functools
import inspect
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType

from torch import Tensor, nn

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.modules import (
    compiled_inner,
    is_fsdp_managed,
    own_buffers,
    own_parameters,
    own_tensor,
)
from fx_quant.model.libraries import CONSIDERED, library_of
from fx_quant.model.storage import Storage, storages_of

# What `select="auto"` leaves alone.
HEAD, ROUTER, TOWER, POOLED = "an output head", "a MoE router", "in a tower or projector", "after the pooling"
ATTENTION = "attention"  # It stands where a weight's attribute does, in the name of a module's attention.

# Wrappers put these in a name, though the user's model has no such module.
_WRAPPER_PARTS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_HEAD_NAMES = {
    "classifier",
    "embed_out",
    "head",
    "lm_head",
    "output",
    "output_projection",
    "proj_out",
    "qa_outputs",
    "score",
}
# In a library's model, these may also be several layers that see one row of each sequence.
_DEEP_HEAD_NAMES = {"classification_head", "classifier", "pre_classifier", "score"}


@dataclass(frozen=True)
class Owner:
    """A module that holds a weight."""

    name: str
    attribute: str = "weight"
    role: str | None = None
    is_linear: bool = True  # As far as the module's type tells, before it has run.
    is_gathered: bool = False  # FSDP fills the weight for each call, and frees it afterwards.
    is_compressed: bool = False
    is_late: bool = False  # It was put into a model that had been compressed already.

    @property
    def is_adapter(self) -> bool:
        return self.is_low_rank or ".modules_to_save" in f".{self.name}"

    @property
    def is_low_rank(self) -> bool:
        return ".lora_" in f".{self.name}"

    @property
    def parameter(self) -> str:
        return f"{self.name}.{self.attribute}".lstrip(".")

    @property
    def rule_names(self) -> tuple[str, ...]:
        """The names that rules are matched against. A module may hold several weights, each with a name."""
        return (self.name,) if self.attribute == "weight" else (self.name, self.parameter)


class Slot:
    """Where a module holds a tensor. It stays the same when the tensor is replaced, and keeps nothing alive.

    Nothing in fx_quant refers to a weight weakly, since `torch.utils.swap_tensors` refuses such tensors.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.key = weakref.ref(module), name, (id(module), name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and (self.module, self.name) == (other.module, other.name)

    def __hash__(self) -> int:
        return hash(self.key)

    def tensor(self) -> Tensor | None:
        module = self.module()
        return None if module is None else own_tensor(module, self.name)


class Names:
    """The owners of every parameter and buffer of a model. A tied weight has several."""

    def __init__(self, model: nn.Module) -> None:
        self._owners: dict[int, list[Owner]] = defaultdict(list)
        self.slots: dict[int, Slot] = {}  # By the tensor's id.
        self.matrices: list[tuple[Owner, Tensor]] = []
        self.storages: dict[str, Storage] = {}  # By the name of the parameter that each has replaced.
        self.modules = modules = modules_by_name(model)
        tables = {
            id(own_parameters(m).get("weight")) for m in modules.values() if isinstance(m, nn.Embedding)
        }
        considered = {name for name, module in modules.items() if CONSIDERED in vars(module)}
        self.role_of = role_of = _Roles(modules)
        for path, module in modules.items():
            name, _, parametrized = f".{path}".partition(".parametrizations.")
            name = name.removeprefix(".")
            is_late = bool(considered) and name not in considered and not considered.isdisjoint(_above(name))
            for attribute, storage in storages_of(module).items():
                owner = Owner(name, attribute, role_of(name), is_compressed=True)
                for part in ("data", "scale"):
                    self._owners[id(getattr(storage, part))].append(owner)
                    self.slots.setdefault(id(getattr(storage, part)), Slot(storage, part))
                self.matrices.append((owner, storage.data))
                self.storages[owner.parameter] = storage
            for attribute, tensor in [*own_parameters(module).items(), *own_buffers(module).items()]:
                if tensor is None or nn.parameter.is_lazy(tensor):
                    continue
                role = HEAD if id(tensor) in tables else role_of(name)
                traits = _is_linear(modules[name], attribute, tensor), is_fsdp_managed(module)
                owner = Owner(name, parametrized or attribute, role, *traits, is_late=is_late)
                self._owners[id(tensor)].append(owner)
                self.slots.setdefault(id(tensor), Slot(module, attribute))
                if tensor.dim() >= 2:
                    self.matrices.append((owner, tensor))

    @functools.cached_property
    def weights(self) -> int:
        """How many parameters the model has, or had before it was compressed."""
        held = {
            id(p): p
            for module in self.modules.values()
            for p in own_parameters(module).values()
            if not (p is None or nn.parameter.is_lazy(p))
        }
        stored = (math.prod(storage.packing.shape) for storage in set(self.storages.values()))
        return sum(parameter.numel() for parameter in held.values()) + sum(stored)

    def owners(self, tensor: Tensor) -> tuple[Owner, ...]:
        return tuple(self._owners.get(id(tensor), ()))

    def still_holds(self, tensor: Tensor) -> bool:
        """Offloading frees tensors, and new ones get their ids."""
        return id(tensor) in self.slots and self.slots[id(tensor)].tensor() is tensor

    def shape(self, owner: Owner, weight: Tensor) -> tuple[int, ...]:
        """The shape that a weight has, or had before it was compressed."""
        return self.storages[owner.parameter].packing.shape if owner.is_compressed else tuple(weight.shape)

    def obstacle(self, owner: Owner) -> str | None:
        """The reason that a weight cannot reach a graph, if its module's library knows of one."""
        module = self.modules[owner.name]
        return library_of(module).obstacle(module)

    def is_transposed(self, owner: Owner) -> bool | None:
        """Whether a layer's weight ends in [K, N]. None if its module does not tell."""
        module = self.modules[owner.name]
        if not _holds_experts(module):
            return _is_conv1d(module)
        return getattr(module, "is_transposed", type(module).__name__ == "Llama4TextExperts" or None)


def modules_by_name(model: nn.Module) -> dict[str, nn.Module]:
    """The user's modules, under each of their names."""
    named = unwrap(model).named_modules(remove_duplicate=False)
    return {_clean(name): module for name, module in named if not isinstance(module, Storage)}


def unwrap(model: nn.Module) -> nn.Module:
    """The user's model inside the wrappers of torch.compile and of data parallelism."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    inner = compiled_inner(model)
    return model if inner is None else unwrap(inner)


def closest(owners: Sequence[Owner], path: str) -> Owner:
    """Among the owners of a tied weight, the one whose name ends most like `path`."""

    def likeness(owner: Owner) -> tuple[int, bool]:
        pairs = zip(reversed(owner.name.split(".")), reversed(_clean(path).split(".")), strict=False)
        matches = [ours == theirs for ours, theirs in pairs]
        return [*matches, False].index(False), owner.is_linear

    return max(owners, key=likeness)


def running_modules() -> list[nn.Module]:
    """The modules whose methods are on the Python stack, outermost first."""
    found = [frame.f_locals.get("self") for frame in _frames() if _is_module_method(frame)]
    return [module for module in reversed(found) if isinstance(module, nn.Module)]


def modules_named_by(code: CodeType) -> list[nn.Module]:
    """The modules that the function `code` refers to, as in ``compile(lambda x: model(x))``."""
    for frame in itertools.chain(dynamo.frames_being_traced(), _frames()):
        # Dynamo runs a rewritten copy of the code, which keeps its file and first line.
        if (frame.f_code.co_filename, frame.f_code.co_firstlineno) == (code.co_filename, code.co_firstlineno):
            found = [*frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
            found += [value.__self__ for value in found if inspect.ismethod(value)]
            return [module for module in found if isinstance(module, nn.Module)]
    return []


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_module_method(frame: FrameType) -> bool:
    # Reading a frame's locals keeps them alive, even past a `del`, so only likely frames are read.
    code = frame.f_code
    if code.co_varnames[:1] != ("self",):
        return False
    owner = frame.f_globals.get(code.co_qualname.partition(".")[0])
    return code.co_name in ("forward", "generate") or (
        isinstance(owner, type) and issubclass(owner, nn.Module)
    )


def _above(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def _clean(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def _is_linear(module: nn.Module, attribute: str, tensor: Tensor) -> bool:
    if "scale" in attribute or "zero_point" in attribute:  # Another library has quantized the layer.
        return False
    known = isinstance(module, nn.Linear | nn.MultiheadAttention) or _is_conv1d(module)
    return (known and tensor.dim() == 2) or (_holds_experts(module) and tensor.dim() == 3)


def _holds_experts(module: nn.Module) -> bool:
    # transformers gives its experts this attribute.
    return type(module).__name__.endswith("Experts") or isinstance(vars(module).get("is_transposed"), bool)


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # Hugging Face's name for a linear with a transposed weight.


class _Roles:
    """Finds a layer's role from its name."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._modules = modules
        self._models: set[str] = set()
        self._given: dict[str, str] = {}
        for name, module in modules.items():
            library = library_of(module)
            self._models |= {name} if library.is_whole_model(module) else set()
            self._given |= {
                f"{name}.{part}".lstrip("."): role for part, role in library.roles(module).items()
            }

    def __call__(self, name: str) -> str | None:
        name = name.removesuffix(".base_layer")
        parts, around = name.split("."), [*_above(name), name]
        if self._is_head(name, around):
            return HEAD
        if "router" in parts:
            return ROUTER
        for depth, part in enumerate(parts):
            if part.endswith("gate") and ".".join([*parts[:depth], "experts"]) in self._modules:
                return ROUTER
        return next((self._given[each] for each in around if each in self._given), None)

    def _is_head(self, name: str, around: list[str]) -> bool:
        """An index above the model that holds the layer, as in a `Sequential`, is not that of a block."""
        model = max(self._models.intersection(around), key=len, default=None)
        parts = name.removeprefix(model or "").lstrip(".").split(".")
        outer = list(itertools.takewhile(lambda part: not part.isdigit(), parts))
        is_deep = model is not None and not _DEEP_HEAD_NAMES.isdisjoint(outer)
        return is_deep or (outer == parts and parts[-1] in _HEAD_NAMES)
