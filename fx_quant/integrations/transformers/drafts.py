"""A draft model, compiled and quantized as the model whose tokens it guesses."""

import threading
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any

from fx_quant._base.torch_api.modules import CHILDREN, is_compiled_by_torch
from fx_quant.config import Config
from fx_quant.integrations.transformers import workspaces
from fx_quant.model.naming import Names
from fx_quant.runtime import in_place
from fx_quant.runtime.backend import Backend
from fx_quant.runtime.cache import watch

_TWIN = "_fx_quant_twin"
_lock = threading.Lock()


class _Twin:
    """Modules of its own, which share the draft's weights, hooks and other attributes."""

    def __init__(self, draft: Any, origin: object) -> None:
        self.origin, copies = origin, {each: object.__new__(type(each)) for each in draft.modules()}
        self.model, self._modules = copies[draft], [(each, dict[str, Any]()) for each in copies.values()]
        self.follow(draft)
        for module, copy in copies.items():
            vars(copy)[CHILDREN] = {name: copies.get(each) for name, each in vars(module)[CHILDREN].items()}

    def follow(self, draft: Any) -> None:
        """Take over the attributes that have changed, and keep those that compiling has set."""
        for module, (copy, seen) in zip(draft.modules(), self._modules, strict=True):
            now = {name: each for name, each in vars(module).items() if name not in (CHILDREN, _TWIN)}
            for name in seen.keys() - now.keys():
                del seen[name], vars(copy)[name]
            changed = {name: each for name, each in now.items() if name not in seen or seen[name] is not each}
            seen.update(changed)
            vars(copy).update(changed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return bool, ()  # A copy or a pickle of the draft has no twin.


def compiled_like(target: Any, draft: Any) -> Any:
    """A twin, so that the caller's own draft model keeps its precision."""
    compiler, modules = in_place.compiler_of(target), list(draft.modules())
    assert compiler is not None
    # A forward that was assigned, as for offloading, would call the draft's own layers.
    is_wrapped = any("forward" in vars(each) or is_compiled_by_torch(each) for each in modules)
    if is_wrapped or any(map(in_place.compiler_of, modules)) or draft.device != target.device:
        return draft
    origin = weakref.ref(compiler), [(weakref.ref(each), type(each)) for each in modules]
    with _lock:
        if not (twin := vars(draft).get(_TWIN)) or twin.origin != origin:
            twin = _Twin(draft, origin)
            config = _config_for(twin.model, target, compiler.backend)
            in_place.compile(twin.model, config, progress=compiler.shows_progress, **compiler.options)
            vars(draft)[_TWIN] = twin
        twin.follow(draft)
    # The draft's `to()` knows nothing of the twin's KV cache.
    watch.memory_of(next(draft.parameters())).when_freed[twin] = _free_workspaces
    return twin.model


def _free_workspaces(twin: _Twin) -> None:
    for module in twin.model.modules():
        workspaces.free(module)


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
