"""The attention of a tower that runs eagerly."""

from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from fx_quant._base.torch_api import dynamo
from fx_quant._base.torch_api.operators import flash_attention


class WithoutPlans(TorchFunctionMode):
    """Runs eager attention on the flash kernel. cuDNN takes 60 ms to plan for each new size of image."""

    @dynamo.never_compile_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_attend if func is scaled_dot_product_attention else func)(*args, **kwargs or {})


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    given = query, key, value, attn_mask, dropout_p, is_causal
    is_plain = type(query) is Tensor and query.is_cuda and not torch.is_autocast_enabled("cuda")
    if is_plain and not query.shape[-1] % 8 and can_use_flash_attention(SDPAParams(*given, enable_gqa)):
        return flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    return scaled_dot_product_attention(*given, scale=scale, enable_gqa=enable_gqa)
