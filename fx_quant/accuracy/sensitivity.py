"""Each layer's share of the KL, from one backward pass instead of a forward pass per layer.

To second order, an error d in a layer's output costs E[(g . d)^2] / 2, where g is the gradient of the log
probability of a class drawn from the model's own prediction. Rows' errors are taken as independent. For
the squared error of an output that is no logits, g is the gradient along a random direction.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fx_quant.accuracy.calls import AnyCall
from fx_quant.accuracy.probe import Probe
from fx_quant.accuracy.samples import Sample, main_output
from fx_quant.config.calibration import Calibration
from fx_quant.recipes import Recipe


class Sensitivities:
    """`costs[parameter, recipe]` is in proportion to the KL that the layer would add under that recipe."""

    def __init__(
        self,
        probe: Probe,
        calibration: Callable[[str, Recipe], Calibration],
        candidates: Callable[[Recipe], Sequence[Recipe]],
        *,
        of_logits: bool,
    ) -> None:
        self.costs: dict[tuple[str, Recipe], float] = defaultdict(float)
        self._probe, self._calibration, self._candidates = probe, calibration, candidates
        self._of_logits = of_logits
        self._generator = torch.Generator().manual_seed(0)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def add(self, sample: Sample) -> None:
        # Gradients are taken for this alone, so the model's own `.grad`s stay as they are.
        anchor = torch.zeros((), requires_grad=True)

        def watched(call: AnyCall) -> Tensor:
            output = call.exact() + anchor
            if output.requires_grad:
                output.register_hook(functools.partial(self._weigh, replace(call, x=call.x.detach())))
            return output

        if any(weight.is_inference() for weight in self._probe.model.parameters()):
            raise ValueError("A budget ranks layers by gradients, so build the model outside inference mode.")
        logits = sample.rows(main_output(self._probe.run(sample, watched, grad=True)))
        if not logits.requires_grad:
            raise ValueError("A budget ranks layers by gradients, and the model's forward turns them off.")
        torch.autograd.grad(logits, anchor, self._direction(logits.detach()), allow_unused=True)

    def _direction(self, logits: Tensor) -> Tensor:
        """A random vector with that gradient's covariance, but without the heavy tails of rare classes."""
        signs = torch.randint(2, logits.shape, generator=self._generator, dtype=torch.int8).to(logits.device)
        if not self._of_logits:
            return 2.0 * signs - 1
        probabilities = logits.softmax(-1)
        spread = probabilities.sqrt().mul_(2 * signs - 1)
        return spread.sub_(probabilities.mul_(spread.sum(-1, keepdim=True)))

    def _weigh(self, call: AnyCall, gradient: Tensor) -> None:
        parameter, exact = call.owner.parameter, call.exact().float()
        for recipe in (call.recipe, *self._candidates(call.recipe)):
            error = call.quantized(recipe, self._calibration(parameter, recipe)).float() - exact
            self.costs[parameter, recipe] += (error * gradient).sum(-1).square().sum().item()
