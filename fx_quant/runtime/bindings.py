"""A rewritten graph, tied to the weights of one model."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from fx_quant._base.torch_api.modules import own_tensor
from fx_quant.model import reporting
from fx_quant.model.choice import choose
from fx_quant.model.naming import Names, Owner
from fx_quant.model.storage import Storage
from fx_quant.passes import default_passes
from fx_quant.runtime.cache import entries, watch
from fx_quant.runtime.cache.inputs import CachedInputs
from fx_quant.runtime.cache.on_gpu import Verdict
from fx_quant.runtime.hoisting import Hoisted
from fx_quant.runtime.inductor import Compiled
from fx_quant.runtime.ledger import Ledger, Outcome
from fx_quant.runtime.rewrite import Settings


@dataclass(frozen=True)
class Signature:
    """All that the passes can know about a call's weights, beyond what Dynamo guards."""

    weights: list[object]  # None for one that no module is known to hold.
    is_compressed: bool  # Whether their model has compressed weights, which then say what is rewritten.
    prefix: str = field(compare=False)  # What all their names start with, such as "model.layers.3.".


@dataclass(eq=False)
class Plan:
    """What the passes made of a graph. It serves all weights that have the same signature."""

    compiled: Compiled
    hoisted: Hoisted
    given: tuple[Tensor, ...]
    outcome: Outcome
    # The arguments that are layers' weights or are cached. All others are state, and may be any tensors.
    weights: list[int]
    signature: Signature


def signature_of(
    positions: Sequence[int], args: Sequence[Any], names: Names, settings: Settings
) -> Signature:
    config, owners = settings.config, [names.owners(args[position]) for position in positions]
    prefix = _prefix_of(positions, args, names)
    # A user's pass may read a name, and so do calibration and a rule for an attention.
    reads_names = list(settings.passes) != default_passes() or bool(config.means or config.balances)
    reads_names |= config.attention != "exact" and bool(config.rules)
    orders: dict[str | None, int] = {}  # The passes see only which layers share one.

    def described(owner: Owner) -> object:
        storage, choice = names.storages.get(owner.parameter), choose(config, owner)
        name = owner.parameter if reads_names else owner.parameter[len(prefix) :]
        held = storage and storage.calibration and (weakref.ref(storage), storage.loads)  # The plan holds it.
        order = storage and storage.is_reordered and orders.setdefault(storage.order_digest, len(orders) + 1)
        stored = storage and (storage.packing, storage.packing.notes, held, order)
        return name, replace(owner, name=""), owner.is_adapter, choice, stored

    return Signature([list(map(described, each)) or None for each in owners], bool(names.storages), prefix)


def _prefix_of(positions: Sequence[int], args: Sequence[Any], names: Names) -> str:
    owners = (owner for position in positions for owner in names.owners(args[position]))
    paths = zip(*(owner.parameter.split(".")[:-1] for owner in owners), strict=False)
    return "".join(f"{parts[0]}." for parts in itertools.takewhile(lambda each: len(set(each)) == 1, paths))


class Binding:
    def __init__(
        self,
        plan: Plan,
        args: Sequence[Any],
        names: Names,
        ledger: Ledger,
        when_dead: Callable[["Binding"], None],
    ) -> None:
        """`when_dead` is called once no call can bring these weights again."""
        self.plan, self._ledger, self.key = plan, ledger, 0
        prefix = _prefix_of(plan.weights, args, names)
        self.outcome, self._is_entered = plan.outcome.moved(plan.signature.prefix, prefix, names, args), False
        slots = {i: slot for i in plan.weights if (slot := names.slots.get(id(args[i])))}
        self._slots = [(position, slot.module, slot.name) for position, slot in slots.items()]
        # A weight that no module is known to hold can only be told by its memory.
        self._loose = [
            (i, watch.memory_of(args[i]), args[i].storage_offset()) for i in plan.weights if i not in slots
        ]
        modules = {id(slot.module()): slot.module() for slot in slots.values()}.values()
        self._calibrated = [
            (weakref.ref(m), m.loads)
            for m in modules
            if isinstance(m, Storage) and (m.calibration or m.is_reordered)
        ]
        self._cached = CachedInputs(
            plan.hoisted, [*args, *plan.given], {i: slots.get(i) for i in plan.weights}, ledger.announce
        )
        self._kept = watch.picker(plan.hoisted.kept)
        this = weakref.ref(self)

        def module_died(reference: object) -> None:
            if (binding := this()) is not None:
                when_dead(binding)

        self._watchers = [weakref.ref(module, module_died) for module in modules]
        for _, memory, _ in self._loose:
            memory.when_freed[self] = when_dead

    def fits(self, args: Sequence[Any]) -> bool:
        for position, reference, name in self._slots:
            module = reference()
            if module is None or own_tensor(module, name) is not args[position]:
                return False
        return (
            all(
                watch.memory_of(args[position]) is memory and args[position].storage_offset() == offset
                for position, memory, offset in self._loose
            )
            and not self.is_outdated
        )

    @property
    def is_outdated(self) -> bool:
        """Whether a state dict has brought new calibration, which the plan holds."""
        return any(getattr(reference(), "loads", None) != loads for reference, loads in self._calibrated)

    def inputs(self, args: tuple[Any, ...]) -> tuple[list[Any], Verdict | None] | None:
        """What the compiled graph and `after_call` take, or None if `args` has other weights."""
        arguments = args + self.plan.given
        with entries.lock:
            is_current = self._cached.is_current(arguments) and not self.is_outdated
            if not (is_current or self.fits(args)):
                return None
            if not self._is_entered:  # Not while compiling, where an error would come wrapped.
                self._ledger.enter(self.outcome)
                self._is_entered = True
            cached, verdict = self._cached.inputs(arguments, is_current=is_current)
            self.outcome.run.time = next(reporting.clock)
            return [*cached, *self._kept(args)], verdict

    def after_call(self, args: tuple[Any, ...], verdict: Verdict | None) -> bool:
        return self._cached.after_call(args, verdict)
