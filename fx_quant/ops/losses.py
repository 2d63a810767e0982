"""An output head and its cross-entropy as one op, which holds only a chunk of the logits at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fx_quant._base import gpus
from fx_quant.ops.arguments import check_shape

_LOGITS_AT_ONCE = 2**28
_MOST_CHUNKS = 8  # The weight's gradient is rounded once for each.
_LIFT = 256.0  # Keeps the gradient of an unlikely token within fp16's range.


def head_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    cap: float = 0.0,
) -> Tensor:
    """`F.cross_entropy` of ``scale * F.linear(x, weight, bias)``, or of `cap` times its tanh, in fp32."""
    if reduction not in ("mean", "sum") or not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"head_loss takes the mean or sum, and smoothing from 0 to 1; "
            f"got {reduction!r} and {label_smoothing}."
        )
    check_shape("target", target, x.shape[:-1])
    needs = [
        each is not None and each.requires_grad and torch.is_grad_enabled() for each in (x, weight, bias)
    ]
    options = ignore_index, reduction == "mean", label_smoothing, scale, cap, needs
    return _head_loss(x.reshape(-1, x.shape[-1]), weight, bias, target.reshape(-1), *options)[0]


@torch.library.custom_op("fx_quant::head_loss", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _head_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    is_mean: bool,
    smoothing: float,
    scale: float,
    cap: float,
    needs: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The loss, the gradients that it `needs`, and the factor that each of those still lacks."""
    loss, d_x, d_weight, d_bias, factors = _blanks(x, weight, bias, needs, torch.zeros)
    is_labelled = target != ignore_index
    # Finding the rows waits for the GPU, which a capture cannot do.
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    rows = torch.arange(len(x), device=x.device) if is_captured else is_labelled.nonzero()[:, 0]
    labels, lifts = target.where(is_labelled, 0), is_labelled * _LIFT
    chunks = min(math.ceil(len(rows) * len(weight) / _LOGITS_AT_ONCE), _MOST_CHUNKS)
    differentiate = _differentiator(x.device)
    with torch.autocast(x.device.type, enabled=False):
        for chunk in rows.chunk(chunks) if chunks else ():
            states = x[chunk]
            logits = F.linear(states, weight, bias)
            picked = logits.gather(1, labels[chunk, None])  # It also refuses a label that is out of range.
            loss += differentiate(logits, picked, labels[chunk], lifts[chunk], smoothing, scale, cap).sum()
            if needs[0]:
                d_x[chunk] = logits @ weight
            if needs[1]:
                d_weight.addmm_(logits.T, states, alpha=1 / len(rows))
            if needs[2]:
                d_bias += logits.sum(0, dtype=torch.float32)
            del logits
    count = is_labelled.sum() if is_mean else loss.new_ones(())
    factors += 1 / _LIFT / count.clamp_min(1)
    factors[1] *= len(rows)
    return loss / _LIFT / count, d_x, d_weight, d_bias, factors


def _blanks(x: Tensor, weight: Tensor, bias: Any, needs: list[bool], make: Any) -> tuple[Tensor, ...]:
    shapes = [each.shape if needed else (0,) for each, needed in zip((x, weight, bias), needs, strict=True)]
    dtypes = torch.float32, x.dtype, x.dtype, torch.float32, torch.float32
    pairs = zip([(), *shapes, (3,)], dtypes, strict=True)
    return tuple(make(shape, dtype=dtype, device=x.device) for shape, dtype in pairs)


def _differentiator(device: torch.device) -> Callable[..., Tensor]:
    if (gpu := gpus.gpu_of(device)) is None or gpus.obstacle(device, gpu):
        return differentiate_rows
    from fx_quant.ops import loss_kernel

    return loss_kernel.differentiate_rows


def differentiate_rows(
    logits: Tensor, picked: Tensor, labels: Tensor, lifts: Tensor, smoothing: float, scale: float, cap: float
) -> Tensor:
    """Each row's loss times its lift. The logits are overwritten with the gradients of those."""
    scores, score = (cap * (x.float() * scale).tanh() if cap else x.float() * scale for x in (logits, picked))
    losses = scores.logsumexp(1) - (1 - smoothing) * score[:, 0] - (smoothing and smoothing * scores.mean(1))
    grad = scores.softmax(1) - smoothing / scores.shape[1]
    grad.scatter_add_(1, labels[:, None], torch.full_like(score, smoothing - 1))
    logits.copy_(grad * lifts[:, None] * scale * (cap - scores.square() / cap if cap else 1))
    return losses * lifts


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.dtype = inputs[0].dtype
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, grad: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "fx_quant does not support double backward through a head that is fused with its loss."
        )
    *kept, factors = ctx.saved_tensors
    found = [
        # A factor with an axis keeps its fp32, and `out` spares a copy of the gradient in that.
        torch.mul(each, factors[i : i + 1] * grad, out=torch.empty_like(each, dtype=ctx.dtype))
        if grad is not None and ctx.needs_input_grad[i]
        else None
        for i, each in enumerate(kept)
    ]
    return *found, *[None] * 7


_head_loss.register_fake(lambda x, weight, bias, *others: _blanks(x, weight, bias, others[-1], torch.empty))
_head_loss.register_autograd(_backward, setup_context=_save)
