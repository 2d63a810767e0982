"""`export`: the rewritten model as an `ExportedProgram`.

torch.export calls no backend. So Dynamo traces the model, the backend's own rewrite runs on that graph, and a
module that holds the result and its quantized weights is what gets exported.
"""

import copy
import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fx_quant._base import checks
from fx_quant._base.fallbacks import Announcer
from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.exporting import guards_of, tree_flatten, tree_unflatten
from fx_quant._base.torch_api.tensors import tree_leaves, tree_map_only
from fx_quant.config import Config
from fx_quant.graph import subgraphs
from fx_quant.graph.effects import Effects
from fx_quant.graph.nodes import value
from fx_quant.lowering.registration import register_lowerings
from fx_quant.model import libraries
from fx_quant.model.naming import Names, unwrap
from fx_quant.model.reporting import report
from fx_quant.runtime.backend import Backend
from fx_quant.runtime.in_place import compiler_of, is_inside_compiled
from fx_quant.runtime.ledger import outcome_of
from fx_quant.runtime.rewrite import rewrite

# Gives one argument of the graph, from the flattened inputs of a call.
Argument = Callable[[Sequence[Any]], Any]

register_lowerings()  # A saved program may be packaged by a process that exports and compiles nothing.


def export(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    config: Config | None = None,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """Like `torch.export.export`, for inference, with the layers rewritten and their weights quantized.

    With no `config`, the model runs as it was compiled, or as it was compressed.
    """
    checks.instance("model", model, nn.Module, "an nn.Module")
    checks.instance("args", args, tuple, "a tuple of the model's positional inputs")
    settings = _own_settings(model) if config is None else {"config": config}
    model, signature = unwrap(model), inspect.signature(unwrap(model).forward)
    # Copies, since the model may write to its inputs, and one tensor may be given twice.
    args, kwargs = _copied((args, dict(kwargs or {})))
    with torch.inference_mode(False), torch.no_grad():
        shapes = torch.export.export(
            _Shell(signature, lambda *_: None), args, kwargs, dynamic_shapes=dynamic_shapes
        )
        shell = _Tracer(model, **settings).shell(signature, _marked(_copied((args, kwargs)), shapes))
        program = torch.export.export(shell, args, kwargs, dynamic_shapes=dynamic_shapes)
    register_lowerings()
    return program


def _own_settings(model: nn.Module) -> dict[str, Any]:
    """The config and the passes that the model was compiled with, if it was."""
    compiler = compiler_of(unwrap(model))
    for backend in (dynamo.backend_of(model), compiler and compiler.backend):
        if isinstance(backend, Backend):
            return {key: backend.__getstate__()[key] for key in ("config", "passes")}
    if not Names(model).storages:
        recipes = {layer.recipe for layer in report(model).layers if layer.rewritten}
        if is_inside_compiled(model) or recipes - {Config().recipe}:
            Announcer(strict=False)(
                "export uses the default config, and not the one that this module was compiled with as a "
                "part of another, or through a wrapper. Pass config=."
            )
    return {}


class _Shell(nn.Module):
    """Has the model's signature, which `dynamic_shapes` refers to."""

    def __init__(self, signature: inspect.Signature, run: Callable[..., Any]) -> None:
        super().__init__()

        def forward(*args: Any, **kwargs: Any) -> Any:
            return run(self, tree_leaves((args, kwargs)))

        vars(forward)["__signature__"] = signature
        self.forward = forward  # type: ignore[method-assign]


class _Tracer(Backend):
    """Keeps the one graph of a call. It runs on a copy of the model, which shares only its weights."""

    def __init__(self, model: nn.Module, config: Config | None = None, passes: Any = None) -> None:
        super().__init__(config, passes, None, is_trial=True)
        storages = Names(model).storages.values()
        shared = [*model.parameters(), *(part for each in storages for part in each.buffers())]
        self._model = copy.deepcopy(model, {id(each): each for each in shared})
        libraries.expose_work(self._model)
        self._arguments: Sequence[Any] = ()

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
        self._graph = subgraphs.copy_graph(gm)
        inputs, effects = self._graph.graph.find_nodes(op="placeholder"), Effects(self._graph.graph)
        self._examples, written = list(map(value, inputs)), list(map(effects.is_written, inputs))

        def run(*arguments: Any) -> Any:
            self._arguments, self._results = arguments, gm.forward(*map(_spared, arguments, written))
            return self._results

        return run

    def shell(self, signature: inspect.Signature, call: tuple[Any, Any]) -> _Shell:
        inputs, names = tree_leaves(call), Names(self._model)
        output = self._trace(call, names)
        held = [
            i for i, each in enumerate(self._arguments) if isinstance(each, Tensor) and names.owners(each)
        ]
        rewritten = rewrite(self._graph, self._arguments, held, names, self.settings)
        self.ledger.enter(outcome_of(rewritten, self.config, names, self._arguments, covers_model=True))
        prepared = rewritten.prepared(self._arguments)
        buffers = {f"prepared_{index}": tensor for index, tensor in enumerate(prepared)}
        sources = {i: self._source(i, inputs) for i in range(len(self._arguments))}
        places: list[str | Argument] = [*buffers]
        for position in rewritten.hoisted.kept:
            places.append(sources[position] or self._name(position, names))
            if sources[position] is None:
                buffers[self._name(position, names)] = self._arguments[position].detach()
        fits = guards_of([each if sources[i] else None for i, each in enumerate(self._examples)])
        outputs, structure = tree_flatten(output)
        pickers = [self._picker(each, inputs) for each in outputs]

        def run(shell: _Shell, given: Sequence[Any]) -> Any:
            is_same = all(
                isinstance(old, Tensor) or new == old for new, old in zip(given, inputs, strict=True)
            )
            if not is_same or not fits([source and source(given) for source in sources.values()]):
                raise ValueError("These inputs take another path through the model than the examples do.")
            results = rewritten.gm.forward(
                *(getattr(shell, p) if isinstance(p, str) else p(given) for p in places)
            )
            return tree_unflatten([pick([*results, *given]) for pick in pickers], structure)

        shell = _Shell(signature, run)
        shared = {each.untyped_storage().data_ptr() for each in self._arguments if isinstance(each, Tensor)}
        for name, tensor in buffers.items():
            shell.register_buffer(name, _alone(tensor, shared))
        return shell

    def _trace(self, call: tuple[Any, Any], names: Names) -> Any:
        before = {slot: slot.tensor() for slot in names.slots.values()}
        tensors = [each for each in tree_leaves(call) if isinstance(each, Tensor)]
        compiled = torch.compile(dynamo.isolated_copy(_call), backend=self, fullgraph=True, dynamic=False)
        output, _ = compiled(self._model, *call, tensors)
        if not self._arguments:
            raise ValueError("The call computes nothing that could be exported.")
        if assigned := [slot.name for slot, tensor in before.items() if slot.tensor() is not tensor]:
            raise ValueError(f"The model assigns a new tensor to {assigned[0]}. Update it in place instead.")
        return output

    def _source(self, position: int, inputs: Sequence[Any]) -> Argument | None:
        """None for a tensor that does not come from the call."""
        argument, example = self._arguments[position], self._examples[position]
        if isinstance(argument, Tensor):
            return next((operator.itemgetter(i) for i, each in enumerate(inputs) if each is argument), None)
        for other, tensor in enumerate(self._examples):
            for axis, size in enumerate(tensor.shape if isinstance(tensor, Tensor) else ()):
                if str(size) == str(example) and (source := self._source(other, inputs)):
                    return functools.partial(_size, source, axis)
        raise ValueError("The model uses a number that varies, and is no size of an input.")

    def _picker(self, output: Any, inputs: Sequence[Any]) -> Argument:
        for index, each in enumerate([*self._results, *inputs]):
            if each is output:
                return operator.itemgetter(index)
        if output is None or isinstance(output, bool | int | float | str):
            return lambda results: output
        raise TypeError(
            f"The model returns a {type(output).__name__} that the call does not compute as a tensor, so it "
            "cannot be exported. For a language model's cache, pass use_cache=False."
        )

    def _name(self, position: int, names: Names) -> str:
        owners = names.owners(self._arguments[position])
        return f"{owners[0].parameter if owners else 'constant'}_{position}".replace(".", "_")


def _call(self: nn.Module, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    """Every tensor enters the graph, so that one whose size alone is read keeps its guards."""
    return self(*args, **kwargs), [each.new_empty(0) for each in tensors]


def _size(source: Argument, axis: int, given: Sequence[Any]) -> Any:
    return source(given).shape[axis]


def _spared(argument: Any, is_written: bool) -> Any:
    """So that the model keeps its state, and the program starts from that, whatever the call writes."""
    return argument.clone() if is_written and isinstance(argument, Tensor) else argument


def _copied(inputs: Any) -> Any:
    return tree_map_only(
        Tensor, lambda each: each.detach().clone(memory_format=torch.contiguous_format), inputs
    )


def _marked(call: Any, shapes: ExportedProgram) -> Any:
    """With the axes that vary in `shapes`, a program with the same inputs, marked for Dynamo."""
    for tensor, node in zip(tree_leaves(call), shapes.graph.find_nodes(op="placeholder"), strict=True):
        if isinstance(tensor, Tensor):
            sizes = node.meta["val"].shape
            dynamo.mark_varying(
                tensor, tuple(axis for axis, size in enumerate(sizes) if not isinstance(size, int))
            )
    return call


def _alone(tensor: Tensor, shared: set[int]) -> Tensor:
    """A view would take all of its base into the package, and `shared` memory would follow the model."""
    memory = tensor.untyped_storage()
    return tensor if memory.nbytes() == tensor.nbytes and memory.data_ptr() not in shared else tensor.clone()
