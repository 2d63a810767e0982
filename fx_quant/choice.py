"""What a config says of one layer, before anything is known of the graph around it."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fx_quant import checks
from fx_quant.config import Config, Rule, resolve_recipe
from fx_quant.naming import Owner
from fx_quant.recipes import Recipe


@dataclass(frozen=True)
class Choice:
    recipe: Recipe | None
    reason: str = ""  # Why there is no recipe.
    rule: Rule | None = None
    is_optional: bool = False  # Whether select="auto" may still leave the layer out.


def choose(config: Config, owner: Owner) -> Choice:
    rule = next((rule for rule in config.rules if any(map(rule.matches, owner.rule_names))), None)
    recipe = resolve_recipe(rule.recipe if rule else config.recipe)
    is_optional = rule is None and config.select == "auto" and not owner.is_compressed
    if recipe is None:
        return Choice(None, f"the rule {rule.pattern!r} says so" if rule else "no rule names it", rule)
    if is_optional and owner.role:
        return Choice(None, f"it is {owner.role}, where FP8 costs much accuracy")
    return Choice(recipe, "", rule, is_optional)


def mean_for(config: Config, owner: Owner, recipe: Recipe) -> Tensor | None:
    """What to subtract from the layer's input. Only an input that is quantized is centred."""
    return config.means.get(owner.parameter) if config.means and recipe.forward.left else None


def unmatched(config: Config, owners: Sequence[Owner], advice: str = "") -> list[str]:
    """A complaint for each part of the config that names no layer."""
    names = list(dict.fromkeys(name for owner in owners for name in owner.rule_names))
    messages = []
    for rule in config.rules:
        if not any(map(rule.matches, names)):
            nearest = ", ".join(map(repr, difflib.get_close_matches(rule.pattern, names, cutoff=0)))
            messages.append(
                f"the rule {rule.pattern!r} matches no layer. A pattern must match a whole name; the nearest "
                f"are {nearest}.{advice}"
            )
    parameters = {owner.parameter for owner in owners}
    if strangers := [name for name in config.means or () if name not in parameters]:
        messages.append(
            f"the config has means for {len(strangers)} weights that this model lacks, such as "
            f"{strangers[0]!r}.{checks.suggestion(strangers[0], parameters)}{advice}"
        )
    return messages
