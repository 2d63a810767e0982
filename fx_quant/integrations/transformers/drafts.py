"""A draft model, compiled and quantized as the model whose tokens it guesses."""

import copy
import threading
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any

from fx_quant._base.torch_api.modules import is_compiled_by_torch, tensor_tables
from fx_quant.config import Config
from fx_quant.model.naming import Names
from fx_quant.runtime import in_place
from fx_quant.runtime.backend import Backend

_lock = threading.Lock()
# For each draft model: what its twin was made from, and the twin.
_twins: weakref.WeakKeyDictionary[Any, tuple[object, Any]] = weakref.WeakKeyDictionary()


def compiled_like(target: Any, draft: Any) -> Any:
    """A twin that shares the draft's weights, so that the caller's own draft model keeps its precision."""
    compiler = in_place.compiler_of(target)
    if in_place.compiler_of(draft) or is_compiled_by_torch(draft) or draft.device != target.device:
        return draft
    assert compiler is not None
    origin = weakref.ref(compiler), [(weakref.ref(each), each.training) for each in draft.modules()]
    with _lock:
        if draft not in _twins or _twins[draft][0] != origin:
            shared = (draft.config, *(table for each in draft.modules() for table in tensor_tables(each)))
            twin = copy.deepcopy(draft, {id(each): each for each in shared})
            config = _config_for(twin, target, compiler.backend)
            in_place.compile(twin, config, progress=compiler.shows_progress, **compiler.options)
            _twins[draft] = origin, twin
        twin = _twins[draft][1]
    twin.generation_config = getattr(draft, "generation_config", None)
    return twin


def _config_for(draft: Any, target: Any, backend: Backend) -> Config | None:
    """The target's config, without what names the target's own layers."""
    names, config = Names(draft), backend.config
    if names.storages:
        return None
    stored = Counter(each.packing.recipe for each in Names(target).storages.values())
    if stored and backend.settings.follows_storage:
        return replace(config, recipe=stored.most_common(1)[0][0])
    layers = [name for owner, _ in names.matrices for name in owner.rule_names]
    rules = [rule for rule in config.rules if any(map(rule.matches, layers))]
    return replace(config, rules=rules, means=None, balances=None)
