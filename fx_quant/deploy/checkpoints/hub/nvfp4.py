"""NVFP4's scales as files hold them: with one outer factor for a weight, where fx_quant has one a row."""

import json
from collections import defaultdict

import torch
from torch import Tensor

from fx_quant.deploy.checkpoints.files import Metadata, Tensors
from fx_quant.deploy.checkpoints.hub.readers import checked
from fx_quant.deploy.checkpoints.native import blaming_the_manifest
from fx_quant.model.storage import Storage
from fx_quant.numerics.references import FLOAT_DTYPES
from fx_quant.numerics.scales import in_two_levels, join_levels, real_scale, split_levels

SCALE, MULTIPLIER, DIVISOR = "weight_scale", "weight_scale_2", "weight_global_scale"
# In the metadata of our files: the two factors of each weight that another library quantized.
FACTORS = "fx_quant_nvfp4_factors"
_TILE = 16


def read(stem: str, parts: Tensors, shape: tuple[int, int], metadata: Metadata) -> Tensor:
    inner = checked(stem, parts, SCALE, [torch.float8_e4m3fn], shape[0], -(-shape[1] // _TILE))
    part = DIVISOR if "weight_packed" in parts else MULTIPLIER
    factor = checked(
        stem, {name: each.flatten() for name, each in parts.items() if name == part}, part, FLOAT_DTYPES, 1
    ).float()
    if not 0 < factor < torch.inf:
        raise ValueError(f"{stem}{part} is {factor.item()}, and must be positive and finite.")
    factors = [torch.ones(1), factor] if part == DIVISOR else [factor, torch.ones(1)]
    if FACTORS in metadata:
        with blaming_the_manifest("model"):
            own = json.loads(metadata[FACTORS]).get(f"{stem}weight")
            if own is None and _is_a_power_of_two(factor) and (inner.float() >= 0).all():
                return in_two_levels(inner.float() / factor)
            # Unless another tool has changed the file since.
            if own is not None and torch.div(*torch.tensor(own).flip(0)) == factor:
                factors = list(torch.tensor(own))
    return join_levels(inner, *factors)


def write(stored: dict[str, Storage]) -> tuple[dict[str, Tensors], Metadata, list[str]]:
    """The scales of each weight, and the names of those whose smallest scales had to be rounded.

    Weights of one module share their outer factor, as vLLM needs to fuse them.
    """
    written, factors, rounded, families = {}, {}, [], defaultdict(dict)  # type: ignore[var-annotated]
    for name, storage in stored.items():
        scale = storage.scale.cpu()
        inner, multiplier, divisor = split_levels(scale)
        inner = inner[:, : -(-storage.packing.width // _TILE)]
        real = real_scale(scale)[:, : inner.shape[1]]
        is_uniform = len(torch.cat([multiplier, divisor], 1).unique(dim=0)) == 1
        if is_uniform and not torch.equal(in_two_levels(real), scale):
            written[name] = {SCALE: inner, DIVISOR: divisor[0] / multiplier[0]}
            factors[name] = multiplier[0].item(), divisor[0].item()
        else:
            families[name.rsplit(".", 2)[0]][name] = real
    for family in families.values():
        divisor = 1 / split_levels(in_two_levels(torch.stack([each.max() for each in family.values()])))[1]
        for name, real in family.items():
            written[name] = {SCALE: (real * divisor).to(torch.float8_e4m3fn), DIVISOR: divisor}
            if not torch.equal(
                in_two_levels(written[name][SCALE].float() / divisor), stored[name].scale.cpu()
            ):
                rounded.append(name)
    return written, {FACTORS: json.dumps(factors)} if stored else {}, rounded


def _is_a_power_of_two(factor: Tensor) -> bool:
    return bool(factor.frexp()[0] == 0.5)
