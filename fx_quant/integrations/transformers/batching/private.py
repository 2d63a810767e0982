"""What differs between versions of transformers' continuous batching, or is private to it.

Older versions keep a tensor of keys and one of values for each layer of a group. Newer ones keep all in one
tensor, whose sectors they share out among the groups.
"""

import copy
import inspect
import math
import secrets
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import cache as caches
from transformers.generation.continuous_batching import continuous_api

_HAS_SECTORS = hasattr(caches, "CachePool")
FAILS_CHILDREN = _HAS_SECTORS  # Whether the further sequences of a request fail with it.


class _Cache(caches.PagedAttentionCache):
    has_paused = False

    def restore_memory(self) -> bool:
        """Newer versions call this after each pause, in which the weights and the memory may have changed."""
        self.has_paused = True
        return super().restore_memory()


def page_size(settings: Any) -> int:
    return settings.page_size if _HAS_SECTORS else settings.block_size


def has_a_size(settings: Any) -> bool:
    return settings.num_blocks is not None or getattr(settings, "num_sectors", None) is not None


def with_pages(settings: Any, pages: int, rings: Sequence[bool]) -> Any:
    """`settings` for a cache that holds this many pages of single layers."""
    settings, counts = copy.copy(settings), {rings.count(each) for each in rings}
    settings.num_blocks = max(pages // (len(rings) if _HAS_SECTORS else math.gcd(*counts)), 1)
    return settings


def free_memory() -> int:
    _, total, reserved, allocated = (
        continuous_api if _HAS_SECTORS else caches
    ).get_device_and_memory_breakdown()
    return total - max(reserved, allocated)


def paged_cache(manager: Any, settings: Any, row: int, rings: Sequence[bool], ring: int) -> Any:
    """A cache of bytes, as if each layer had one head that is `row` wide, and needed no mask."""
    config = types.SimpleNamespace(num_hidden_layers=len(rings), head_dim=row, sliding_window=ring or None)
    config.layer_types = ["sliding_attention" if each else "full_attention" for each in rings]
    config.num_key_value_heads = config.num_attention_heads = config.hidden_size = config.vocab_size = 1
    config._attn_implementation = "flash"
    options: dict[str, Any] = {"distributed_helper": manager.distributed_helper, "tp_plan": {}}
    if _HAS_SECTORS:
        shape = torch.Size([1, 1, 1, row]), torch.uint8, manager.model.device
        options = {"cached_tensor_meta": dict.fromkeys(range(len(rings)), (shape, shape))}
    return _Cache(config, settings, manager.model.device, dtype=torch.uint8, **options)  # type: ignore[arg-type]


def groups(cache: Any) -> list[tuple[dict[str, list[int]], int, bool]]:
    """For each: the requests' blocks, a block of no request, and whether it is a ring."""
    allocators = cache.cache_allocators.values() if _HAS_SECTORS else cache.group_cache_managers
    spare = 0 if _HAS_SECTORS else cache.num_blocks + 1
    return [(each.block_table, spare, hasattr(each, "sliding_window")) for each in allocators]


def blocks_of(cache: Any, layer: int) -> tuple[int, Tensor, Tensor]:
    """The layer's group, and the bytes for its keys and its values as [blocks, bytes]."""
    if not _HAS_SECTORS:
        group, index = cache.layer_index_to_group_indices[layer]
        keys, values = (
            each[index].view(cache.num_blocks + 2, -1) for each in (cache.key_cache, cache.value_cache)
        )
        return group, keys, values
    group = cache.layer_to_allocator[layer]
    pages = cache.cache_tensor.view(-1, group.pages_per_block, 2, group.bytes_per_page // 2)
    return group.index, *pages[:, group.layer_indices.index(layer)].unbind(1)


def capacity(cache: Any) -> int:
    """The tokens of the longest request that fits."""
    if _HAS_SECTORS:
        return cache.max_single_request_tokens
    rings = cache.num_sliding_attention_groups * cache.max_sliding_window_blocks_per_request
    if rings <= cache.num_blocks and not cache.num_full_attention_groups:
        return 2**62
    beside_rings = (cache.num_blocks - rings) // max(cache.num_full_attention_groups, 1)
    return max(cache.num_blocks // cache.num_groups, beside_rings) * cache.block_size


def most_tokens_read(cache: Any) -> int:
    """The scheduler keeps the earlier tokens of a step's requests below this."""
    return cache.max_tokens_read if _HAS_SECTORS else cache.num_pages


def forget_prefixes(cache: Any) -> None:
    """Each complete block gets a hash that no prompt has, so it is freed as usual and never found."""
    if _HAS_SECTORS:
        for ledger in (each.ledger for each in cache.cache_allocators.values()):
            ledger.block_to_hash = {block: secrets.randbits(64) for block in ledger.block_to_hash}
            ledger.hash_to_block = {name: block for block, name in ledger.block_to_hash.items()}
    else:
        blocks = cache._block_manager
        blocks._hash_to_id = {secrets.randbits(64): block for block in blocks._hash_to_id.values()}
        for name, block in blocks._hash_to_id.items():
            blocks._id_to_block[block].hash = name


def use_the_current_stream(offloader: Any) -> None:
    offloader._compute_stream = None


def is_pausing(manager: Any) -> bool:
    return _HAS_SECTORS and manager.background_thread_status.is_pause_requested(local=True)


def wake(manager: Any) -> None:
    (manager._wake_up_loop if _HAS_SECTORS else manager._has_new_requests).set()


def keeps_some_logits(model: Any) -> bool:
    return "logits_to_keep" in inspect.signature(model.forward).parameters
