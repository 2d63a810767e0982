"""Make Inductor generate CUDA code for a CPU graph, by answering its questions as a GPU would."""

import contextlib
import importlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._guards import detect_fake_mode
from torch._inductor import codecache, compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from fx_quant._base.gpus import Gpu

_CUDA = torch.device("cuda", 0)

SETTINGS = {
    "fx_graph_cache": False,
    "fx_graph_remote_cache": False,
    "joint_graph_constant_folding": False,
    "compile_threads": 1,
}

BoxedCall = Callable[[list[Any]], Any]


def compile_for(
    gpu: Gpu, gm: GraphModule, inputs: Sequence[Any], load: Callable[[str], BoxedCall], **options: Any
) -> Any:
    """Inductor's last stage, on `gm` moved to `gpu`. `load` is given the source, and stands in for it."""
    constants = _lift_constants(gm)
    # As static inputs, they are not looked for among a call's arguments.
    lifted = range(len(inputs), len(inputs) + len(constants))
    options["static_input_idxs"] = [*options.get("static_input_idxs", ()), *lifted]
    mode: Any = detect_fake_mode(inputs) or torch._guards.TracingContext.get().fake_mode

    def load_module(graph: GraphLowering, code: Any) -> Any:
        graph.cache_key, graph.cache_path = codecache.write(code.value, "py")
        graph.cache_linemap = []
        loaded = load(code.value)

        def call(args: list[Any]) -> Any:
            args += constants  # In place: the code empties this list, to free each input after its last use.
            return loaded(args)

        return types.SimpleNamespace(call=call, __file__=graph.cache_path)

    with _pretending(gpu), mock.patch.object(GraphLowering, "_compile_to_module_lines", load_module):
        with mode:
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


@contextlib.contextmanager
def _pretending(gpu: Gpu) -> Iterator[None]:
    major, minor = divmod(gpu.capability, 10)
    limits: dict[str, Any] = {
        "major": major,
        "multi_processor_count": gpu.sms,
        "regs_per_multiprocessor": 65536,
        "max_threads_per_multi_processor": 2048,
        "max_threads_per_block": 1024,
        "warp_size": 32,
    }
    properties = types.SimpleNamespace(
        **limits,
        name=f"simulated {gpu.name}",
        gcnArchName="",
        minor=minor,
        total_memory=80 * 2**30,
        L2_cache_size=50 * 2**20,
        shared_memory_per_block_optin=gpu.shared_memory,
    )
    answers: list[tuple[Any, str, Any]] = [
        (torch.cuda, "get_device_properties", properties),
        (CudaInterface, "get_device_properties", properties),
        (CudaInterface, "is_bf16_supported", True),
        (DeviceProperties, "create", DeviceProperties(type="cuda", index=0, cc=gpu.capability, **limits)),
        ("torch._inductor.scheduler", "has_triton", True),
        ("torch.utils._triton", "triton_hash_with_backend", gpu.name),
        ("torch._inductor.runtime.triton_helpers", "set_driver_to_gpu", None),
        ("fx_quant.lowering.library", "accepts", True),
    ]
    with contextlib.ExitStack() as patches:
        for owner, name, answer in answers:
            owner = importlib.import_module(owner) if isinstance(owner, str) else owner
            patches.enter_context(mock.patch.object(owner, name, mock.Mock(return_value=answer)))
        yield
