"""The kinds of quantized checkpoint on the hub."""

from collections.abc import Callable
from typing import Any

from fx_quant.deploy.checkpoints.hub import bitsandbytes, gpt_oss, gptq, layers, schemes
from fx_quant.deploy.checkpoints.hub.readers import Reader, Table, expect

# By `quant_method`. Each takes the settings, and refuses any that fx_quant would misread.
KINDS: dict[str, Callable[[Table], Reader]] = {
    schemes.FP8: lambda settings: layers.Layers(schemes.of_fp8(settings)),
    schemes.COMPRESSED_TENSORS: lambda settings: layers.Layers(schemes.of_compressed_tensors(settings)),
    "modelopt": lambda settings: layers.Layers(schemes.of_model_optimizer(settings)),
    "fbgemm_fp8": lambda settings: layers.Layers(schemes.of_fbgemm(settings)),
    "awq": gptq.awq,
    "gptq": gptq.gptq,
    "auto-round": gptq.auto_round,
    "bitsandbytes": bitsandbytes.Blocks,
    gpt_oss.MXFP4: gpt_oss.Stacks,
}


def reader_for(settings: Any) -> Reader:
    expect(settings, quant_method=list(KINDS))
    return KINDS[settings["quant_method"]](settings)
