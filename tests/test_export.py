"""`export`, and the packages that AOTInductor makes of its result."""

import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim

import fx_quant
from fx_quant import Config, FallbackError, FallbackWarning, compress, export
from fx_quant.testing import generated_code
from tests.support import (
    ALL,
    SAME_BUT_FOR_ROUNDING,
    EagerBackend,
    Module,
    allowing_bare_ops,
    assert_is_fp8,
    error,
    everywhere,
    mlp,
    one_linear,
    reference,
    rewrite,
    rewritten,
    tiny_lm,
)

BATCH = (({0: Dim("batch", max=4096)},),)  # For `Module`, whose forward takes *inputs.


def matrices(program):
    held = [*program.state_dict.values(), *program.constants.values()]
    return [each for each in held if each.dim() > 1 and min(each.shape) > 8]


@pytest.mark.parametrize(
    ("recipe", "is_compressed"),
    [("fp8_rowwise", False), ("fp8_rowwise", True), ("int8", False), ("nf4", True)],
)
@pytest.mark.version_dependent
def test_it_holds_only_quantized_weights_and_takes_any_batch(recipe, is_compressed, tmp_path):
    model, config = mlp(), everywhere(recipe)
    model, config = (compress(model, config), None) if is_compressed else (model, config)
    torch.export.save(
        export(model, (torch.randn(4, 32),), config=config, dynamic_shapes=BATCH), tmp_path / "m.pt2"
    )
    program = torch.export.load(tmp_path / "m.pt2")
    assert [each.itemsize for each in matrices(program)] == [1, 1]
    for x in (torch.randn(1, 32), torch.randn(9, 32)):
        assert error(program.module()(x), rewrite(model, x, config=config)[0]) < 1e-6


def test_it_launches_what_the_backend_does():
    model, x = mlp(), torch.randn(40, 32)
    with allowing_bare_ops(None):
        code = generated_code(export(model, (x,)).module(), x, passes=[])
        assert code.snapshot(bodies=False) == generated_code(model, x).snapshot(bodies=False)
        assert_is_fp8(code.run(), model, x)


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.BertModel(transformers.BertConfig(vocab_size=96, **sizes)).eval()


def llama():
    return tiny_lm(num_hidden_layers=1)


def text(batch, length, device="cpu"):
    mask = (torch.arange(length) < length - torch.arange(batch)[:, None]).long()
    return {"input_ids": torch.randint(96, (batch, length)).to(device), "attention_mask": mask.to(device)}


SIZES = {name: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in ("input_ids", "attention_mask")}


@pytest.mark.parametrize("build", [bert, lambda: tiny_lm(num_hidden_layers=1, tie_word_embeddings=False)])
@pytest.mark.version_dependent
def test_a_stock_model_with_keyword_inputs(build):
    model = build()
    fx_quant.compile(model, ALL)
    program, inputs = export(model, (), text(2, 9), dynamic_shapes=SIZES), text(3, 12)
    actual = program.module()(**inputs)
    with torch.compiler.set_stance("force_eager"):
        expected = reference(lambda: model(**inputs))
    assert type(actual) is type(expected) and error(actual[0], expected[0]) < SAME_BUT_FOR_ROUNDING
    tables = sum(isinstance(each, nn.Embedding) and len(each.weight) > 8 for each in model.modules())
    assert sum(each.itemsize > 1 for each in matrices(program)) == tables


@pytest.mark.version_dependent
def test_a_branch_on_a_size_is_never_taken_for_the_other():
    model = Module(lambda m, x: m.fc(x) * (2 if len(x) > 6 else 3), fc=nn.Linear(32, 8))
    with pytest.raises(torch._dynamo.exc.UserError, match="Constraints violated"):
        export(model, (torch.randn(4, 32),), dynamic_shapes=BATCH)
    program = export(model, (torch.randn(4, 32),), dynamic_shapes=(({0: Dim.DYNAMIC},),)).module()
    assert_is_fp8(program(x := torch.randn(6, 32)), model, x)
    with pytest.raises((AssertionError, RuntimeError)):
        program(torch.randn(7, 32))


@pytest.mark.version_dependent
def test_an_input_whose_size_alone_is_read():
    model = Module(lambda m, x, y: m.fc(x) * (len(y) if len(y) > 4 else 0), fc=nn.Linear(32, 8))
    x, sizes = torch.randn(4, 32), ((None, {0: Dim.DYNAMIC}),)
    program = export(model, (x, torch.ones(6)), dynamic_shapes=sizes).module()
    assert_is_fp8(program(x, torch.ones(9)), model, x, torch.ones(9))
    with pytest.raises((AssertionError, RuntimeError)):
        program(x, torch.ones(3))


def test_state_is_the_programs_own_and_the_model_is_unchanged():
    model, x = (
        Module(lambda m, x, y: (m.fc(x) * m.count.add_(1), y, None), fc=nn.Linear(32, 8)),
        torch.randn(4, 32),
    )
    model.register_buffer("count", torch.zeros(()))
    program = export(model, (x, x)).module()
    first, same, nothing = program(x, x + 1)
    assert torch.equal(program(x, x)[0], 2 * first) and torch.equal(same, x + 1) and nothing is None
    assert model.count == 0 and error(first, reference(model.fc, x)) < SAME_BUT_FOR_ROUNDING


@pytest.mark.parametrize("kind", [nn.Buffer, lambda tensor: nn.Parameter(tensor, requires_grad=False)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
@pytest.mark.version_dependent
def test_state_of_any_kind_starts_as_it_was(kind, dtype):
    model, x = Module(lambda m, x: m.fc(x) * m.count.add_(1), fc=nn.Linear(32, 8)), torch.randn(4, 32)
    model.count = kind(torch.zeros(1, dtype=dtype))
    result = export(model, (x,)).module()(x)
    assert model.count == 0 and error(result, reference(model.fc, x)) < SAME_BUT_FOR_ROUNDING


def test_what_would_be_lost_is_refused():
    def counting(m, x):
        m.count = m.count + 1
        return m.fc(x)

    model = Module(counting, fc=nn.Linear(32, 8))
    model.register_buffer("count", torch.zeros(()))
    with pytest.raises(ValueError, match="assigns a new tensor to count"):
        export(model, (torch.randn(4, 32),))
    with pytest.raises(TypeError, match="use_cache=False"):
        export(tiny_lm(num_hidden_layers=1), (torch.ones(1, 4).long(),), {"use_cache": True})
    with pytest.raises(FallbackError, match="nothing was rewritten"):
        export(mlp(), (torch.randn(4, 32),), config=Config(recipe=None, strict=True))


@pytest.mark.slow
@pytest.mark.version_dependent
def test_a_package_on_a_cpu(tmp_path):
    model = compress(mlp())
    program = export(model, (torch.randn(4, 32),), dynamic_shapes=BATCH)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    x = torch.randn(7, 32)
    result = torch._inductor.aoti_load_package(path)(x)
    assert result.dtype == torch.float32 and error(result, rewrite(model, x, config=None)[0]) < 1e-5


_PACKAGING = """
import sys, torch, fx_quant
torch._inductor.aoti_compile_and_package(torch.export.load(sys.argv[1]), package_path=sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.version_dependent
def test_a_saved_program_is_packaged_by_another_process(tmp_path):
    model, x = compress(mlp().bfloat16()), torch.randn(4, 32).bfloat16()
    saved, package = str(tmp_path / "program.pt2"), str(tmp_path / "package.pt2")
    torch.export.save(export(model, (x,)), saved)
    subprocess.run([sys.executable, "-c", _PACKAGING, saved, package], check=True)
    result = torch._inductor.aoti_load_package(package)(x)
    assert result.dtype == torch.bfloat16 and error(result, rewrite(model, x, config=None)[0]) < 1e-5


_WITHOUT_US = """
import sys, torch
model, cases = torch._inductor.aoti_load_package(sys.argv[1]), torch.load(sys.argv[2])
assert all((model(**inputs) - expected).norm() < 0.02 * expected.norm() for inputs, expected in cases)
assert "fx_quant" not in sys.modules
"""


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("build", [bert, llama])
@torch.no_grad()
def test_a_package_runs_without_fx_quant(build, tmp_path):
    model, paths = (
        FirstOutput(build()).cuda().bfloat16(),
        [str(tmp_path / name) for name in ("m.pt2", "cases.pt")],
    )
    program = export(model, (), text(2, 9, "cuda"), config=ALL, dynamic_shapes=SIZES)
    torch._inductor.aoti_compile_and_package(program, package_path=paths[0])
    fx_quant.compile(model, ALL, dynamic=True)
    torch.save(
        [(inputs, model(**inputs)) for inputs in (text(3, 12, "cuda"), text(16, 40, "cuda"))], paths[1]
    )
    subprocess.run([sys.executable, "-c", _WITHOUT_US, *paths], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["int4", "mxfp4"])
@torch.no_grad()
def test_one_4_bit_package_serves_every_range_of_rows(recipe, tmp_path):
    config = everywhere(recipe)
    model, x = (
        compress(one_linear(2048, 512).cuda().bfloat16(), config),
        torch.randn(300, 2048).cuda().bfloat16(),
    )
    program = export(model, (x[:4].clone(),), config=config, dynamic_shapes=BATCH)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    package = torch._inductor.aoti_load_package(path)
    for rows in (2, 12, 40, 128, 129, 300):
        expected, backend = rewrite(model, x[:rows], config=config, dynamic=False)
        assert rewritten(backend.report()) == ["fc"] and error(package(x[:rows]), expected) < 0.01


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.version_dependent
def test_torchs_own_export_warns_after_compile(strict):
    model, x = mlp(), torch.randn(4, 32)
    expected = model(x)
    fx_quant.compile(model)
    with pytest.warns(FallbackWarning, match=r"Use fx_quant\.export"):
        assert torch.equal(torch.export.export(model, (x,), strict=strict).module()(x), expected)


@pytest.mark.parametrize("is_compressed", [False, True])
@torch.no_grad()
def test_the_program_keeps_all_its_weights_when_the_model_changes(is_compressed):
    model, other = (compress(mlp()) if is_compressed else mlp() for _ in range(2))
    program, x = export(model, (torch.randn(4, 32),)).module(), torch.randn(4, 32)
    before = program(x)
    model.load_state_dict(other.state_dict())
    assert torch.equal(program(x), before) and error(model(x), before) > 0.5


def test_it_follows_the_backend_of_a_wrapper():
    wrapper = torch.compile(mlp(), backend=fx_quant.backend(everywhere("int8")))
    assert [each.dtype for each in matrices(export(wrapper, (torch.randn(4, 32),)))] == [torch.int8] * 2


@pytest.mark.parametrize("in_place", [False, True])
def test_a_part_of_a_compiled_model_needs_a_config(in_place):
    model, x = nn.Sequential(mlp()), torch.randn(4, 32)
    if in_place:
        fx_quant.compile(model, everywhere("int8"))
    else:
        torch.compile(model, backend=EagerBackend(everywhere("int8")))(x)
    with pytest.warns(FallbackWarning, match="uses the default config"):
        export(model[0], (x,))


def test_8_bit_attention_takes_any_length():
    model, config = tiny_lm(num_hidden_layers=1, use_cache=False), Config(attention="8bit")
    program = export(model, (), text(2, 16), config=config, dynamic_shapes=SIZES)
    assert "attention_8bit" in str(program.graph)
    for inputs in (text(3, 300), text(2, 128)):
        expected = rewrite(lambda inputs=inputs: model(**inputs).logits, config=config)[0]
        assert error(program.module()(**inputs).logits, expected) < SAME_BUT_FOR_ROUNDING


@pytest.mark.version_dependent
def test_an_encoder_layer_takes_any_batch():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    program = export(model, (torch.randn(4, 6, 32),), config=ALL, dynamic_shapes=BATCH[0])
    assert [each.itemsize for each in matrices(program)] == [1] * 4
    assert_is_fp8(program.module()(x := torch.randn(7, 6, 32)), model, x)
