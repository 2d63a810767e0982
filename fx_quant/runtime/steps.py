"""The evidence on which a step is replayed."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from fx_quant._base.torch_api.tensors import is_marked
from fx_quant.runtime import replay
from fx_quant.runtime.cache import watch
from fx_quant.runtime.python_state import PythonState, shared_generators
from fx_quant.runtime.replay import Deviation, Replays, Trace

_MOST_TRIES = 4  # A model's first steps may set things up.
_MOST_PROOFS = 32


@dataclass(frozen=True)
class Proof:
    """`repeat` does what the step does, for as long as `state` holds."""

    repeat: Callable[[], Any]
    state: PythonState
    read: frozenset[int]  # The addresses of the tensors that the step reads and does not make.


class Step:
    """A call on tensors that stay in place. It is first watched, then captured, and from then on replayed."""

    def __init__(
        self, run: Callable[[Trace | None], Any], replays: Replays, model: Any = None, cache: Any = None
    ) -> None:
        """`run` depends on the Python state of `model`, and must change neither that nor `cache`'s."""
        self._run, self._replays, self._model, self._cache = run, replays, model, cache
        self.proof: Proof | None = None
        self.obstacle: str | None = None  # Why it is never replayed.
        self._tries, self._doubt = 0, "Python state that a step can reach keeps changing"

    def __call__(self) -> Any:
        if self.proof is not None:
            return self.proof.repeat()
        return (
            self._run(None)
            if self.obstacle or not replay.can_capture(self._replays.device)
            else self._watch()
        )

    def check(self) -> None:
        """After other code has run, which may have changed the model."""
        if self.proof is not None and not self.proof.state.holds(self.proof.read):
            self.proof = None

    def _watch(self) -> Any:
        trace, states = Trace(self._replays.device), (PythonState(self._model), PythonState(self._cache))
        generators, result = shared_generators(), self._run(trace)
        has_drawn = states[0].has_own_code and generators != shared_generators()
        self._tries += 1
        for weight in filter(is_marked, trace.held.values()):  # Such as a quantized head's embedding.
            watch.let_captures_read(weight)
        if trace.obstacle:
            self.obstacle = trace.obstacle
        elif self._tries > _MOST_TRIES or states[0].has_iterators:
            self.obstacle = self._doubt
        elif not has_drawn and all(state.holds() for state in states):
            # Now, since some steps come only once in a request. A capture does no work.
            try:
                self.proof = Proof(self._replays.of(self._run, trace), states[0], frozenset(trace.held))
            except Deviation as error:
                self._doubt = str(error)
        return result


class Proofs:
    """Lets a later request replay a step at once. A proof's name holds all that the step depends on."""

    def __init__(self) -> None:
        self._proofs: dict[Hashable, Proof] = {}

    def recall(self, name: Hashable, step: Step) -> None:
        step.proof = self._proofs.get(name)
        step.check()
        if name in self._proofs and step.proof is None:
            self._proofs.clear()  # They hold what the model has dropped.

    def keep(self, name: Hashable, proof: Proof, in_place: Callable[[], Sequence[int]]) -> None:
        """`in_place` gives the addresses that `name` vouches for, besides those of the model's tensors."""
        if self._proofs.get(name) is proof or proof.state.has_own_code:
            return
        if proof.read <= {0, *proof.state.addresses, *in_place()}:
            if len(self._proofs) == _MOST_PROOFS:
                self._proofs.clear()
            self._proofs[name] = proof
