"""Describes the public interface as JSON, and finds where one description breaks another."""

import argparse
import inspect
import logging.handlers
import runpy
from unittest import mock

import torch
from torch import nn

import fx_quant
import fx_quant.passes
import fx_quant.testing

MODULES = (fx_quant, fx_quant.passes, fx_quant.recipes, fx_quant.testing)
OPS = (
    "activation_fp8",
    "dequantize",
    "layernorm_fp8",
    "quantize",
    "quantize_both",
    "quantize_transposed",
    "rmsnorm_fp8",
    "scaled_mm",
)
# Users only receive these: building one takes an internal object.
RECEIVED = ("GeneratedCode", "Linear", "PassContext")
PROTOCOLS = ("__call__", "__iter__")


def describe():
    objects, loggers = _use_the_library()
    return {
        "names": {
            f"{module.__name__}.{name}": member(getattr(module, name))
            for module in MODULES
            for name in module.__all__
        },
        "objects": {label: _attributes(each) for label, each in objects.items()},
        "ops": {name: str(getattr(torch.ops.fx_quant, name).default._schema) for name in OPS},
        "default_passes": [each.__name__ for each in fx_quant.default_passes()],
        "loggers": loggers,
        "commands": commands(_parser()),
    }


def member(value):
    if isinstance(value, type) and issubclass(value, Exception):
        bases = [base.__name__ for base in value.__mro__ if base.__module__ == "builtins"]
        return {"kind": "exception", "bases": bases}
    if inspect.isclass(value) and value.__name__ in RECEIVED:
        return {"kind": "class", "parameters": []}
    if inspect.isclass(value) or inspect.isroutine(value):
        parameters = inspect.signature(value).parameters.values()
        return {
            "kind": "class" if inspect.isclass(value) else "function",
            "parameters": [_parameter(each) for each in parameters if not each.name.startswith("_")],
        }
    # A field and a property are the same to whoever reads them.
    return {"kind": "module" if inspect.ismodule(value) else "value"}


def commands(parser):
    (subparsers,) = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
    return {name: _command(each) for name, each in subparsers.choices.items()}


def _parameter(parameter):
    default = {} if parameter.default is parameter.empty else {"default": repr(parameter.default)}
    return {"name": parameter.name, "kind": parameter.kind.name.lower(), **default}


def _attributes(instance):
    names = [name for name in dir(instance) if not name.startswith("_") or name in PROTOCOLS]
    return {name: member(getattr(instance, name)) for name in names}


def _use_the_library():
    """An instance of each class that users get back, and the loggers that spoke meanwhile."""
    model, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(4, 64)
    config = fx_quant.Config(select="all", rules=[fx_quant.Rule("0", "fp8_rowwise")])
    objects = {}

    def look(gm, ctx):
        objects.update(PassContext=ctx, Linear=ctx.linears(gm)[0])

    backend = fx_quant.backend(config, passes=[look, *fx_quant.default_passes()])
    logger, handler = logging.getLogger("fx_quant"), logging.handlers.BufferingHandler(10_000)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with torch.no_grad():
            torch.compile(model, backend=backend)(x)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    comparison, code = fx_quant.compare(model, [x], config), fx_quant.testing.generated_code(model, x)
    objects |= {
        "backend": backend,
        "Report": backend.report(),
        "Report.layers[]": backend.report().layers[0],
        "Quantized": fx_quant.quantize(x, fx_quant.Spec("e4m3")),
        "Comparison": comparison,
        "Comparison.layers[]": comparison.layers[0],
        "GeneratedCode": code,
        "Launch": code.launches[0],
        "Binary": code.compile()[0],
        "Config": config,
        "Rule": config.rules[0],
        "Recipe": config.recipe,
        "Product": config.recipe.forward,
        "Spec": config.recipe.forward.right,
    }
    return objects, sorted({record.name for record in handler.buffer})


class _Caught(BaseException):
    pass


def _parser():
    """Caught as ``python -m fx_quant`` starts to parse, so that it may be built anywhere."""

    def catch(parser, *args, **kwargs):
        raise _Caught(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch):
            runpy.run_module("fx_quant", run_name="__main__")
    except _Caught as caught:
        return caught.args[0]
    raise AssertionError("The command parsed no arguments.")


def _command(parser):
    def argument(action):
        return {
            "default": repr(action.default),
            "required": action.required,
            "nargs": action.nargs,
            "choices": None if action.choices is None else list(action.choices),
        }

    return {
        "positionals": [
            {"name": each.dest, **argument(each)} for each in parser._actions if not each.option_strings
        ],
        "flags": {flag: argument(each) for each in parser._actions for flag in each.option_strings},
    }


def breaks(section, old, new):
    """A sentence for each way in which `new` is more than compatible growth of `old`."""
    return list(_CHECKS[section](section, old, new))


def _each(check):
    def check_each(path, old, new):
        for name in old:
            if name in new:
                yield from check(f"{path}: {name}", old[name], new[name])
            else:
                yield f"{path}: {name} is gone"

    return check_each


def _in_order(path, old, new):
    if [each for each in new if each in old] != old:
        yield f"{path} had {old}, and has {new}"


def _member(path, old, new):
    if old["kind"] != new["kind"]:
        yield f"{path} was a {old['kind']}, and is a {new['kind']}"
    elif "bases" in old:
        yield from _in_order(path, old["bases"], new["bases"])
    elif "parameters" in old:
        yield from _parameters(path, old["parameters"], new["parameters"])


def _parameters(path, old, new):
    yield from _in_order(path, old, new)
    known = {each["name"] for each in old}
    for index, each in enumerate(new):
        if each["name"] in known or each["kind"].startswith("var_"):
            continue
        if "default" not in each:
            yield f"{path} requires the new parameter {each['name']}"
        displaced = [later for later in new[index:] if later["name"] in known and _is_positional(later)]
        if _is_positional(each) and displaced:
            yield f"{path} has the new parameter {each['name']} before {displaced[0]['name']}"


def _is_positional(parameter):
    return "positional" in parameter["kind"]


def _schema(path, old, new):
    (old_head, old_results), (new_head, new_results) = (each.rsplit(") -> ", 1) for each in (old, new))
    added = torch._C.parse_schema(new).arguments[len(torch._C.parse_schema(old).arguments) :]
    is_extended = f"{new_head},".startswith(f"{old_head},") and all(a.has_default_value() for a in added)
    if not is_extended or old_results != new_results:
        yield f"{path} was {old}, and is {new}"


def _argument(path, old, new):
    keeps_choices = new["choices"] is None or (old["choices"] and set(old["choices"]) <= set(new["choices"]))
    if not keeps_choices or old | {"choices": None} != new | {"choices": None}:
        yield f"{path} was {old}, and is {new}"


def _arguments(path, old, new):
    yield from _each(_argument)(path, old["flags"], new["flags"])
    count = len(old["positionals"])
    if len(new["positionals"]) < count:
        yield f"{path} lost a positional argument"
    for before, after in zip(old["positionals"], new["positionals"], strict=False):
        yield from _argument(path, before, after)
    added = {flag: each for flag, each in new["flags"].items() if flag not in old["flags"]}
    added |= {each["name"]: each for each in new["positionals"][count:]}
    yield from (f"{path} requires the new argument {name}" for name in added if added[name]["required"])


_CHECKS = {
    "names": _each(_member),
    "objects": _each(_each(_member)),
    "ops": _each(_schema),
    "default_passes": _in_order,
    "loggers": _in_order,
    "commands": _each(_arguments),
}
