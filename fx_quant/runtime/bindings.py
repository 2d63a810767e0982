"""A rewritten graph, tied to the weights of one model."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fx_quant._base.torch_api.modules import own_tensor
from fx_quant.model import reporting
from fx_quant.model.naming import Names
from fx_quant.model.storage import Storage
from fx_quant.runtime.cache import entries, watch
from fx_quant.runtime.cache.on_gpu import Verdict
from fx_quant.runtime.cache.prepared import Prepared
from fx_quant.runtime.hoisting import Hoisted
from fx_quant.runtime.inductor import Compiled
from fx_quant.runtime.ledger import Ledger, Outcome


@dataclass(eq=False)
class Plan:
    """What the passes made of a graph. It depends on where weights are held, not on which they are."""

    compiled: Compiled
    hoisted: Hoisted
    given: tuple[Tensor, ...]
    outcome: Outcome
    # The arguments that are layers' weights or are cached. All others are state, and may be any tensors.
    weights: list[int]
    signature: list[object]
    is_entered: bool = False


def signature_of(positions: Sequence[int], args: Sequence[Any], names: Names) -> list[object]:
    """All that the passes can know about these weights, beyond what Dynamo guards."""
    slots = [names.slots.get(id(args[position])) for position in positions]
    return [
        slot and (slot.module, slot.name, names.owners(args[position]), getattr(slot.module(), "loads", None))
        for position, slot in zip(positions, slots, strict=True)
    ]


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
        slots = {i: slot for i in plan.weights if (slot := names.slots.get(id(args[i])))}
        self._slots = [(position, slot.module, slot.name) for position, slot in slots.items()]
        # A weight that no module is known to hold can only be told by its memory.
        self._loose = [
            (i, watch.memory_of(args[i]), args[i].storage_offset()) for i in plan.weights if i not in slots
        ]
        modules = {id(slot.module()): slot.module() for slot in slots.values()}.values()
        self._calibrated = [
            (weakref.ref(m), m.loads) for m in modules if isinstance(m, Storage) and m.calibration
        ]
        self._prepared = Prepared(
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
        plan, arguments = self.plan, args + self.plan.given
        with entries.lock:
            is_current = self._prepared.is_current(arguments) and not self.is_outdated
            if not (is_current or self.fits(args)):
                return None
            if not plan.is_entered:  # Not while compiling, where an error would come wrapped.
                self._ledger.enter(plan.outcome)
                plan.is_entered = True
            cached, verdict = self._prepared.inputs(arguments, is_current=is_current)
            plan.outcome.run.time = next(reporting.clock)
            return [*cached, *self._kept(args)], verdict

    def after_call(self, args: tuple[Any, ...], verdict: Verdict | None) -> bool:
        return self._prepared.after_call(args, verdict)
