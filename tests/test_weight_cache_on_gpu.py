"""Updates that only a GPU hides, streams, and CUDA graphs of the user's own."""

import pytest
import torch
from torch import nn
from torch.optim.adamw import adamw
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fx_quant
from fx_quant.runtime.cache import entries
from tests.support import ALL, Module, assert_is_fp8
from tests.test_weight_cache import siblings

pytestmark = pytest.mark.gpu


def warmed(model, **options):
    compiled, x = (
        torch.compile(model, backend=fx_quant.backend(ALL), **options),
        torch.randn(4, 32, device="cuda"),
    )
    with torch.no_grad():
        for _ in range(3):
            compiled(x)
    return torch.no_grad()(compiled), x


def give_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)


def test_an_averaged_model_is_followed_at_once():
    model = siblings().cuda()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    (compiled, x), optimizer = warmed(average), torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(4):
        give_gradients(model)
        optimizer.step()
        average.update_parameters(model)
        assert_is_fp8(compiled(x), average, x)


def replayed_step(model):
    give_gradients(model)
    optimizer, graph = torch.optim.Adam(model.parameters(), lr=0.1, capturable=True), torch.cuda.CUDAGraph()
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    return lambda optimizer=optimizer: graph.replay()


def functional_adamw(model):
    weights = list(model.parameters())
    moments = [[torch.zeros_like(each) for each in weights] for _ in range(2)]
    steps = [torch.zeros((), device="cuda") for _ in weights]
    options = {"amsgrad": False, "beta1": 0.9, "beta2": 0.99, "lr": 0.1, "weight_decay": 0, "eps": 1e-8}
    return lambda: adamw(
        weights, [*map(torch.randn_like, weights)], *moments, [], steps, fused=True, maximize=False, **options
    )


def foreach_on_a_flat_buffer(model):
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    return lambda: torch._foreach_add_([flat], [torch.randn_like(flat)])


@pytest.mark.parametrize(
    ("prepare", "mode"),
    [
        (replayed_step, None),
        (functional_adamw, "reduce-overhead"),
        (foreach_on_a_flat_buffer, "reduce-overhead"),
    ],
)
def test_a_hidden_update_is_followed_by_the_next_call(prepare, mode):
    model = siblings().cuda()
    update = torch.no_grad()(prepare(model))
    compiled, x = warmed(model, mode=mode)
    for calls_between in (0, 0, 30):
        for _ in range(calls_between):
            compiled(x)
        torch.cuda._sleep(50_000_000)
        update()
        assert_is_fp8(compiled(x), model, x)


def test_a_hidden_update_does_not_make_a_call_act_twice():
    def forward(m, x, total):
        return total.add_(m.a(x)), torch.randn(4, device="cuda")

    model, x = Module(forward, a=nn.Linear(32, 32)).cuda(), torch.randn(4, 32, device="cuda")
    update, compiled = foreach_on_a_flat_buffer(model), torch.compile(model, backend=fx_quant.backend(ALL))
    draws = []
    with torch.no_grad():
        for step in range(5):
            if step == 4:
                update()
            torch.manual_seed(1)
            total, draw = compiled(x, torch.zeros_like(x))
            draws.append(draw)
    assert_is_fp8(total, model.a, x)
    assert torch.equal(draws[-1], draws[0])


def kernels_in(graph):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        graph.replay()
        torch.cuda.synchronize()
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profiler.events())


def test_a_replay_quantizes_only_what_the_graph_itself_changes():
    model = siblings().cuda()
    hidden_update = foreach_on_a_flat_buffer(model)
    (compiled, x), twin = warmed(model), torch.no_grad()(torch.compile(model))

    def captured(before=lambda: None, inside=lambda: None):
        graph = torch.cuda.CUDAGraph()
        before()
        with torch.cuda.graph(graph):
            inside()
            result = compiled(x.clone() * 1)
        for _ in range(2):
            graph.replay()
            assert_is_fp8(result, model, x)
        return kernels_in(graph)

    plain, weight = captured(), model.a.weight
    for before in (lambda: twin(x), weight.data_ptr, weight.data.neg_, hidden_update):
        assert captured(before) == plain
    assert captured(inside=weight.data.neg_) > plain + 1
    assert_is_fp8(compiled(x), model, x)


def test_a_call_waits_for_a_refresh_on_another_stream():
    model, side = siblings().cuda(), torch.cuda.Stream()
    compiled, x = warmed(model)
    model.a.weight.data.neg_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
        fx_quant.refresh(model)
    assert_is_fp8(compiled(x), model, x)


def test_calls_on_a_side_stream_do_not_requantize(monkeypatch):
    model, side = siblings().cuda(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        compiled, x = warmed(model)
        monkeypatch.setattr(entries.Entry, "_refresh", None)
        assert_is_fp8(compiled(x), model, x)


def test_a_users_own_graph_follows_a_refresh():
    def forward(m, tokens):
        return m.head(m.fc(m.table(tokens)))

    model = Module(
        forward, table=nn.Embedding(48, 32), fc=nn.Linear(32, 32), head=nn.Linear(32, 48, False)
    ).cuda()
    model.head.weight = model.table.weight
    compiled, tokens, graph = (
        torch.compile(model, backend=fx_quant.backend(ALL)),
        torch.arange(5).cuda(),
        torch.cuda.CUDAGraph(),
    )
    with torch.no_grad():
        compiled(tokens)
        with torch.cuda.graph(graph):
            result = compiled(tokens)
    for update in (lambda w: w.data.neg_(), lambda w: setattr(w, "data", -w.data)):
        update(model.fc.weight)
        fx_quant.refresh(model)
        graph.replay()
        assert_is_fp8(result, model, tokens)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_model_that_moves_to_the_cpu_leaves_nothing_on_the_gpu(is_compressed):
    model = Module(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(32, 2**16), b=nn.Linear(32, 2**16))
    model = fx_quant.compress(model) if is_compressed else model
    compiled, x = warmed(model.cuda())
    expected, held = compiled(x).cpu(), torch.cuda.memory_allocated()
    weights = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    model.cpu()
    assert held - torch.cuda.memory_allocated() >= weights + (0 if is_compressed else 2 * 32 * 2**16)
    model.cuda()
    assert torch.equal(compiled(x).cpu(), expected)
