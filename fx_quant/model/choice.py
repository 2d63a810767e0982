"""What a config says of one layer, before anything is known of the graph around it."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from fx_quant._base import checks
from fx_quant.config import Config, Rule
from fx_quant.config.calibration import FIELDS, Calibration
from fx_quant.model.naming import ATTENTION, TOWER, Owner
from fx_quant.recipes import Recipe
from fx_quant.recipes.tables import resolve_recipe

# Finding the nearest names is slow, so only the first few rules that match nothing get them.
_RULES_WITH_HINTS = 10
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Choice:
    recipe: Recipe | None
    reason: str = ""  # Why there is no recipe.
    rule: Rule | None = None
    is_optional: bool = False  # Whether select="auto" may still leave the layer out.


def choose(config: Config, owner: Owner) -> Choice:
    names = owner.rule_names
    rule = next((rule for rule in config.rules if any(map(rule.matches, names))), None)
    recipe = resolve_recipe(rule.recipe if rule else config.recipe)
    is_optional = rule is None and config.select == "auto" and not owner.is_compressed
    if recipe is None:
        return Choice(None, f"the rule {rule.pattern!r} says so" if rule else "no rule names it", rule)
    if is_optional and owner.role:
        why = "which servers expect unquantized" if owner.role == TOWER else "where FP8 costs much accuracy"
        return Choice(None, f"it is {owner.role}, {why}")
    if is_optional and owner.is_low_rank:
        return Choice(None, "it is part of an adapter, which is too narrow to gain")
    return Choice(recipe, "", rule, is_optional)


def calibration_for(config: Config, owner: Owner, recipe: Recipe) -> Calibration:
    """The config's tensors for this layer. They all act on an input that is quantized."""
    found = {name: (getattr(config, field) or {}).get(owner.parameter) for name, field in FIELDS.items()}
    return {name: vector for name, vector in found.items() if vector is not None and recipe.forward.left}


def unmatched(config: Config, owners: Sequence[Owner], advice: str = "") -> list[str]:
    """A warning message for each rule or calibration vector that matches no layer."""
    names = list(dict.fromkeys(name for owner in owners for name in owner.rule_names))
    if config.attention != "exact":  # Only a graph shows which modules have one.
        modules = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
        names += [each for name in sorted({"", *modules}) for each in Owner(name, ATTENTION).rule_names]
    messages = []
    for index, rule in enumerate(rule for rule in config.rules if not any(map(rule.matches, names))):
        hint = ""
        if index < _RULES_WITH_HINTS:
            nearest = difflib.get_close_matches(rule.pattern[:_LONGEST_NAME], names, cutoff=0)
            hint = f"; the nearest are {', '.join(map(repr, nearest))}"
        messages.append(
            f"the rule {rule.pattern!r} matches no layer. A pattern must match a whole name{hint}.{advice}"
        )
    parameters = {owner.parameter for owner in owners}
    for field in FIELDS.values():
        if strangers := [name for name in getattr(config, field) or () if name not in parameters]:
            messages.append(
                f"the config has {field} for {len(strangers)} weights that this model lacks, such as "
                f"{strangers[0]!r}.{checks.suggestion(strangers[0], parameters)}{advice}"
            )
    return messages
