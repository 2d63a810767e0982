"""FX passes. A pass is any callable ``(gm, ctx) -> None``; docs/passes.md shows how to write one."""

from fx_quant.graph import Linear
from fx_quant.graph.context import Pass, PassContext
from fx_quant.passes.adapters import speed_up_adapters
from fx_quant.passes.attention import expand_attention
from fx_quant.passes.attention_8bit import quantize_attention
from fx_quant.passes.experts import quantize_experts
from fx_quant.passes.fuse_activations import fuse_activations
from fx_quant.passes.fuse_concatenations import fuse_concatenations
from fx_quant.passes.fuse_gates import fuse_gates
from fx_quant.passes.fuse_losses import fuse_losses
from fx_quant.passes.fuse_norms import fuse_norms
from fx_quant.passes.fuse_rotary import fuse_rotary
from fx_quant.passes.identities import drop_identities
from fx_quant.passes.linears import canonicalize_linears
from fx_quant.passes.masked_attention import speed_up_masks
from fx_quant.passes.merge import merge_siblings
from fx_quant.passes.patches import unfold_patches
from fx_quant.passes.quantize import quantize_linears
from fx_quant.passes.regions import inline_regions
from fx_quant.passes.shards import localize_shards
from fx_quant.passes.share_inputs import share_inputs
from fx_quant.passes.tables import store_rotary_tables

__all__ = [
    "Linear",
    "Pass",
    "PassContext",
    "canonicalize_linears",
    "default_passes",
    "drop_identities",
    "expand_attention",
    "fuse_activations",
    "fuse_concatenations",
    "fuse_gates",
    "fuse_losses",
    "fuse_norms",
    "fuse_rotary",
    "inline_regions",
    "localize_shards",
    "merge_siblings",
    "quantize_attention",
    "quantize_experts",
    "quantize_linears",
    "share_inputs",
    "speed_up_adapters",
    "speed_up_masks",
    "store_rotary_tables",
    "unfold_patches",
]


def default_passes() -> list[Pass]:
    """A fresh list of the passes that the backend runs by default, in order."""
    return [
        inline_regions,
        expand_attention,
        drop_identities,
        quantize_attention,
        speed_up_masks,
        canonicalize_linears,
        localize_shards,
        share_inputs,
        quantize_linears,
        quantize_experts,
        fuse_losses,
        speed_up_adapters,
        merge_siblings,
        fuse_norms,
        fuse_gates,
        fuse_activations,
        fuse_concatenations,
        fuse_rotary,
        store_rotary_tables,
        unfold_patches,
    ]
