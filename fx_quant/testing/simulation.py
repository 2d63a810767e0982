"""Make Inductor generate CUDA code for a CPU graph, by answering its questions as a GPU would."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import triton
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from fx_quant._base.gpus import Gpu
from fx_quant._base.torch_api import simulated_gpu
from fx_quant._base.torch_api.inductor import compile_fx
from fx_quant._base.torch_api.simulated_gpu import BoxedCall
from fx_quant.lowering import library

_CUDA = torch.device("cuda", 0)

SETTINGS = {
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "joint_graph_constant_folding": False,
    "compile_threads": 1,
}


@contextlib.contextmanager
def capturing_kernels(gpu: Gpu) -> Iterator[None]:
    """Around a call of the model: a user's Triton kernel joins the graph, or its launch raises."""

    def refuse(kernel: Any, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"The Triton kernel {getattr(kernel, 'base_fn', kernel.fn).__name__} is launched "
            "outside the compiled graphs, where fx_quant.testing cannot see it. Launch it from code that "
            "torch.compile traces, or from a torch.library.triton_op."
        )

    with (
        simulated_gpu.tracing_kernels_for(gpu),
        mock.patch.object(triton.JITFunction, "run", refuse),
        mock.patch.object(triton.runtime.Autotuner, "run", refuse),
    ):
        yield


def compile_for(
    gpu: Gpu, gm: GraphModule, inputs: Sequence[Any], load: Callable[[str], BoxedCall], **options: Any
) -> Any:
    """Inductor's last stage, on `gm` moved to `gpu`. `load` is given the source, and stands in for it."""
    constants = _lift_constants(gm)
    # As static inputs, they are not looked for among a call's arguments.
    lifted = range(len(inputs), len(inputs) + len(constants))
    options["static_input_idxs"] = [*options.get("static_input_idxs", ()), *lifted]

    def load_with_constants(source: str) -> BoxedCall:
        loaded = load(source)

        def call(args: list[Any]) -> Any:
            args += constants  # In place: the code empties this list, to free each input after its last use.
            return loaded(args)

        return call

    with (
        simulated_gpu.generating_for(gpu),
        simulated_gpu.loading_with(load_with_constants),
        mock.patch.object(library, "accepts", mock.Mock(return_value=True)),
    ):
        with simulated_gpu.fake_mode_of(inputs):
            moved = [_moved(example) for example in (*inputs, *constants)]
            for part in gm.modules():
                _move_graph(part)  # type: ignore[arg-type]
        compiled: Any = compile_fx.compile_fx_inner(gm, moved, **options)
    return compiled


def _lift_constants(gm: GraphModule) -> list[Tensor]:
    """Turn tensor literals into inputs: Inductor would want their values on the GPU."""
    constants: list[Tensor] = []
    for node in gm.graph.find_nodes(op="get_attr"):
        constant = getattr(gm, node.target)
        if isinstance(constant, Tensor):
            last = gm.graph.find_nodes(op="placeholder")[-1]
            with gm.graph.inserting_after(last):
                node.replace_all_uses_with(
                    gm.graph.placeholder(f"literal{len(constants)}"), propagate_meta=True
                )
            gm.graph.erase_node(node)
            constants.append(constant)
    return constants


def _move_graph(gm: GraphModule) -> None:
    for node in gm.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), _moved)
        if "val" in node.meta:
            node.meta["val"] = map_aggregate(node.meta["val"], _moved)
    gm.recompile()


def _moved(value: Any) -> Any:
    if isinstance(value, torch.device):
        return _CUDA
    if not isinstance(value, Tensor):
        return value
    moved = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_CUDA)
    offset = value.storage_offset()
    if isinstance(offset, int) and offset:  # Inductor reads an input's alignment from this.
        length = moved.untyped_storage().nbytes() // value.itemsize + offset
        moved = moved.new_empty(length).as_strided(value.shape, value.stride(), offset)
    return moved
