"""Two real processes over gloo, against one process."""

import copy
import os
import warnings

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fx_quant
from fx_quant import Config, Rule
from fx_quant.runtime.backend import Backend
from fx_quant.runtime.cache import entries as weight_cache
from tests.support import EagerBackend, TracingBackend, compressed, error, reasons, rewritten, tiny_lm

pytestmark = pytest.mark.slow

FP8_ERROR = 0.07  # Two layers of it.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 129), nn.Linear(129, 64)
        nn.init.normal_(self.down.bias, std=0.2)  # Large enough to show if it were added twice.

    def forward(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return sum(block(x) for block in self.blocks)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_trains_alike(compiled, model, single, x, mine):
    """`mine` picks this rank's part of the batch."""
    result, exact = compiled(x[mine]), single(x)
    assert 0.005 < error(result, exact[mine]) < FP8_ERROR
    for output in (result, exact):
        output.square().mean().backward()
    for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
        assert error(whole(ours.grad), theirs.grad) < 1.5 * FP8_ERROR
    with torch.no_grad():
        for _ in range(2):
            assert 0.005 < error(compiled(x[mine]), single(x)[mine]) < FP8_ERROR
            for parameter in (*model.parameters(), *single.parameters()):
                parameter.neg_()


def ddp(model, single, x, rank):
    backend = TracingBackend(Config(select="all", rules=[Rule("blocks.1.down", None)]))
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.03)  # Dynamo splits at each bucket.
    assert_trains_alike(torch.compile(wrapped, backend=backend), model, single, x, rank)
    assert list(reasons(backend.report())) == ["blocks.1.down"] and len(rewritten(backend.report())) == 3


def fsdp(model, single, x, rank):
    backend, mesh = TracingBackend(), init_device_mesh("cpu", (2,))
    for block in model.blocks:
        block.compile(backend=backend)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert_trains_alike(model, model, single, x, rank)
    assert rewritten(backend.report()) == [f"blocks.{i}.{name}" for i in (0, 1) for name in ("up", "down")]
    assert not weight_cache.entries_of(model), "a cached copy of a gathered weight would undo the sharding"


def tensor_parallel(model, single, x, rank):
    backend, mesh = TracingBackend(), init_device_mesh("cpu", (2,))
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    for block in model.blocks:
        parallelize_module(block, mesh, plan)
    assert_trains_alike(torch.compile(model, backend=backend), model, single, x, slice(None))
    assert len(rewritten(backend.report())) == 4 and weight_cache.entries_of(model)
    for block in model.blocks:
        assert block.up.weight.grad.placements == block.up.weight.placements == (Shard(0),)
        assert block.down.weight.grad.placements == block.down.weight.placements == (Shard(1),)

    block, hidden = model.blocks[0], DTensor.from_local(x, mesh, [Replicate()])

    def bare(hidden):
        hidden = F.linear(hidden, block.up.weight, block.up.bias)
        return hidden, F.linear(hidden, block.down.weight)

    with torch.no_grad():
        for ours, theirs in zip(torch.compile(bare, backend=backend)(hidden), bare(hidden), strict=True):
            assert ours.placements == theirs.placements
            assert 0.005 < error(ours.full_tensor(), theirs.full_tensor()) < FP8_ERROR


def with_lora(model):
    lora = peft.LoraConfig(r=4, target_modules=["up", "down"], init_lora_weights=False)
    return peft.get_peft_model(fx_quant.compress(model), lora)


def assert_lora_trains_alike(run, backend, model, single, x, rank):
    """Against one process that is quantized too, so the tolerance is far below FP8's error."""
    alone = EagerBackend(None)
    compiled = torch.compile(single, backend=alone)
    pairs = [
        pair for pair in zip(model.parameters(), single.parameters(), strict=True) if pair[1].requires_grad
    ]
    assert len(pairs) == 8
    for _ in range(2):
        result, expected = run(x[rank]), compiled(x)
        assert error(result, expected[rank]) < 1e-3 < error(result, single(x[rank]))
        for output in (result, expected):
            output.square().mean().backward()
        for ours, theirs in pairs:
            assert error(whole(ours.grad), theirs.grad) < 5e-3
            with torch.no_grad():
                for parameter in (ours, theirs):
                    parameter.mul_(-1.5).grad = None
    layers = [name.removesuffix(".weight") for name in compressed(single)]
    assert len(layers) == 4 and rewritten(backend.report()) == rewritten(alone.report()) == layers
    assert rewritten(fx_quant.report(model)) == layers and reasons(backend.report()) == reasons(
        alone.report()
    )


def ddp_with_lora(model, _, x, rank):
    model, backend = with_lora(model), TracingBackend(None)
    single = copy.deepcopy(model)
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024
    for buffer in model.buffers() if rank else ():  # As with parameters, the first rank's count.
        buffer.view(torch.uint8).zero_()
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.003)
    assert_lora_trains_alike(torch.compile(wrapped, backend=backend), backend, model, single, x, rank)


def fsdp_with_lora(model, _, x, rank):
    model, backend, mesh = with_lora(model), TracingBackend(None), init_device_mesh("cpu", (2,))
    single = copy.deepcopy(model)
    for block in model.blocks:
        block.compile(backend=backend)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert_lora_trains_alike(model, backend, model, single, x, rank)
    for ours, theirs in zip(model.buffers(), single.buffers(), strict=True):
        assert type(ours) is torch.Tensor and torch.equal(ours.float(), theirs.float())


def through_accelerate(rank, way, recipe):
    """A language model that is compiled by block, with a LoRA on a compressed base if there is a `recipe`."""

    def compiled():
        torch.manual_seed(0)
        model = tiny_lm(vocab_size=200).train()
        if recipe:
            lora = peft.LoraConfig(
                target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
            )
            model = peft.get_peft_model(fx_quant.compress(model, Config(recipe=recipe)), lora)
        fx_quant.compile(model, progress=False)
        return model, torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.3)

    accelerate.state.AcceleratorState._reset_state(True)
    accelerator, (single, alone) = accelerate.Accelerator(cpu=True), compiled()
    if way != "ddp":  # accelerate offers it only on accelerators, but nothing in it needs one.
        accelerator.state.distributed_type = accelerate.DistributedType.FSDP
        accelerator.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=way == "from rank 0",
        )
    model, optimizer = accelerator.prepare(*compiled())
    assert isinstance(model, nn.parallel.DistributedDataParallel if way == "ddp" else FSDPModule)
    tokens, losses = torch.randint(200, (2, 3, 12), generator=torch.Generator().manual_seed(1)), []
    for _ in range(3):
        outputs = model(tokens[rank], labels=tokens[rank])
        expected = [single(each, labels=each).loss for each in tokens]
        assert error(outputs.loss, expected[rank]) < 1e-3
        accelerator.backward(outputs.loss)
        (sum(expected) / 2).backward()
        for each in (optimizer, alone):
            each.step(), each.zero_grad()
        losses.append(outputs.loss.item())
    assert losses[2] < losses[0] - 0.03 and len(rewritten(fx_quant.report(model))) >= 14


def run(rank, store):
    warnings.simplefilter("error", fx_quant.FallbackWarning)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for scenario in (ddp, fsdp, tensor_parallel, ddp_with_lora, fsdp_with_lora):
        torch.compiler.reset()
        torch.manual_seed(0)
        model = Stack()
        scenario(model, copy.deepcopy(model), torch.randn(2, 48, 64), rank)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="localhost"
    )
    Backend.compile_graph = lambda self, gm, inputs, patches: gm.forward
    cases = [(way, recipe) for way in ("ddp", "fsdp") for recipe in (None, "fp8_rowwise")]
    for case in (*cases, ("from rank 0", "nf4")):
        torch.compiler.reset()
        through_accelerate(rank, *case)
    dist.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path, monkeypatch):
    """The scenarios share their processes, which take longer to start than a scenario does to run."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run, (tmp_path / "store",), nprocs=2)
