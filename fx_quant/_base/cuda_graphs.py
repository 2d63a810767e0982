"""CUDA graphs through the driver, for what torch's own cannot do."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fx_quant._base.torch_api.tensors import current_stream_id


class Recorder:
    """Captures graphs that share scratch memory, while other threads go on using the GPU.

    During a capture by torch, no thread may draw random numbers. During one on an ordinary stream, none may
    synchronize the device. So this captures through the driver, on a stream of a context of its own.
    """

    def __init__(self, device: torch.device) -> None:
        driver = _driver()
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        (stream,) = _checked(driver.cuGreenCtxStreamCreate(_own_context(device.index), flags, 0))
        self._stream = torch.cuda.ExternalStream(int(stream), device)
        with torch.cuda.device(device):
            self._pool = torch.cuda.MemPool()

    def capture(self, call: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """A function that replays the work of `call` on the current stream, and what `call` returned."""
        driver, stream, device = _driver(), self._stream.cuda_stream, self._stream.device
        with torch.cuda.stream(self._stream), torch.cuda.use_mem_pool(self._pool, device):
            _checked(driver.cuStreamBeginCapture(stream, _relaxed()))
            try:
                result = call()
            finally:
                (graph,) = _checked(driver.cuStreamEndCapture(stream))
        (executable,) = _checked(driver.cuGraphInstantiate(graph, 0))
        _checked(driver.cuGraphDestroy(graph))

        def replay() -> None:
            _checked(driver.cuGraphLaunch(executable, current_stream_id(device)))

        weakref.finalize(replay, driver.cuGraphExecDestroy, executable).atexit = False
        return replay, result


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """While the current stream is being captured, do GPU work for real, and finish it."""
    driver = _driver()
    (earlier,) = _checked(driver.cuThreadExchangeStreamCaptureMode(_relaxed()))
    try:
        with torch.cuda.stream(torch.cuda.default_stream()):
            yield
            torch.cuda.default_stream().synchronize()
    finally:
        _checked(driver.cuThreadExchangeStreamCaptureMode(earlier))


def captured_addresses() -> set[int] | None:
    """Every address that the capture in progress has given to the GPU so far, or None if that is unknown."""
    driver = _driver()
    try:
        graph = _checked(driver.cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream))[2]
        _, count = _checked(driver.cuGraphGetNodes(graph, 0))
        nodes = _checked(driver.cuGraphGetNodes(graph, count))[0] if count else []
        return {address for node in nodes for address in _addresses_in(node)}
    except RuntimeError:
        return None


def _addresses_in(node: Any) -> Iterator[int]:
    driver = _driver()
    (kind,), kinds = _checked(driver.cuGraphNodeGetType(node)), driver.CUgraphNodeType
    if kind == kinds.CU_GRAPH_NODE_TYPE_MEMCPY:
        yield int(_checked(driver.cuGraphMemcpyNodeGetParams(node))[0].dstDevice)
    elif kind == kinds.CU_GRAPH_NODE_TYPE_MEMSET:
        yield int(_checked(driver.cuGraphMemsetNodeGetParams(node))[0].dst)
    elif kind == kinds.CU_GRAPH_NODE_TYPE_KERNEL:
        (launch,) = _checked(driver.cuGraphKernelNodeGetParams(node))
        if not launch.kernelParams:
            raise RuntimeError("The kernel's arguments are packed.")
        arguments, index = ctypes.cast(int(launch.kernelParams), ctypes.POINTER(ctypes.c_void_p)), 0
        # An argument may be a struct, so each of its words is taken for an address.
        while not (found := driver.cuFuncGetParamInfo(launch.func, index))[0]:
            yield from (ctypes.c_uint64 * (found[2] // 8)).from_address(arguments[index])
            index += 1
        if not index:
            raise RuntimeError("The kernel's arguments are unknown.")
    elif kind != kinds.CU_GRAPH_NODE_TYPE_EMPTY:
        raise RuntimeError(f"A node is a {kind}.")


@functools.cache
def _own_context(index: int) -> Any:
    """A green context with all the GPU's SMs. It shares memory and kernels with torch's."""
    driver = _driver()
    (device,) = _checked(driver.cuDeviceGet(index))
    (sms,) = _checked(driver.cuDeviceGetDevResource(device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    (resources,) = _checked(driver.cuDevResourceGenerateDesc([sms], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    return _checked(driver.cuGreenCtxCreate(resources, device, flags))[0]


def _relaxed() -> Any:
    return _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise RuntimeError(f"The CUDA driver reports {returned[0].name}.")
    return returned[1:]


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver  # It is not installed on a Mac.

    return driver
