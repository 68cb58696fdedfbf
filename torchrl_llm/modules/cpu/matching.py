"""Finds the modules of a model that a fused kernel can stand in for, and makes their new `forward`.

Names only suggest candidates. A candidate is run on made-up numbers from tiny to huge, without its weights,
and is replaced if its result and gradient are the kernel's. So a norm that subtracts the mean, or a gate with
a clamp, keeps its own code. So does a call with arguments that the trial did not have.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .choice import Choice
from .layers import ACTIVATIONS, gated, rms_norm, rotated
from .library import is_plain
from .linear import linear_forward, may_replace, replacing

Forward = Callable[..., Any]

_GATES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_ROTARY = "apply_rotary_pos_emb"

# For each module that has been tried: what it was made of then, and the function for its `forward`, if any.
_tried: "weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], Forward | None]]" = weakref.WeakKeyDictionary()


def fast_forwards(
    root: nn.Module, choice: Choice, head: nn.Module | None
) -> Iterator[tuple[nn.Module, Forward]]:
    """Yield each module that can run faster, with its new `forward`, unless it has been given its own."""
    rebound = functools.cache(_with_fused_rotary)
    for module in eager_modules(root):
        if "forward" in vars(module) or module is head:
            continue
        if type(module) is nn.Linear:
            yield module, _bound(linear_forward, module, choice)
        elif choice.is_fused and (forward := rebound(type(module).forward) or _fused(module)):
            yield module, _bound(forward, module)


def _bound(function: Forward, *first: Any) -> Forward:
    """Unlike a partial, this can be traced, should compiled code call the module."""
    return lambda *args, **kwargs: function(*first, *args, **kwargs)


def eager_modules(root: nn.Module) -> Iterator[nn.Module]:
    """Those outside compiled code, which has its own fusions."""
    modules = list(root.modules())
    compiled = [one for one in modules if _is_compiled(one)]
    inside = {one for module in compiled for one in module.modules()}
    return (module for module in modules if module not in inside)


def _is_compiled(module: nn.Module) -> bool:
    return bool(module._compiled_call_impl) or hasattr(
        vars(module).get("forward"), "_torchdynamo_orig_callable"
    )


def _fused(module: nn.Module) -> Forward | None:
    children = module._modules
    if not children and list(module._parameters) == ["weight"]:
        find, parts = _as_norm, []
    elif (names := next((one for one in _GATES if one[0] in children), None)) and not _holds_tensors(
        module, False
    ):
        find, parts = (
            functools.partial(_as_gate, names),
            [one for name, one in children.items() if name not in names],
        )
    else:
        return None
    # The activation is no longer called, so nothing may hang on it.
    if any(
        one is None or _has_hooks(one) or "forward" in vars(one) or _holds_tensors(one, True) for one in parts
    ):
        return None
    made_of = [type(module).forward, *parts]
    if module not in _tried or _tried[module][0] != made_of:
        _tried[module] = made_of, _trial(find, module)
    return _tried[module][1]


def _holds_tensors(module: nn.Module, recurse: bool) -> bool:
    """A trial would see only their present values."""
    return bool([*module.parameters(recurse), *module.buffers(recurse)])


def _has_hooks(module: nn.Module) -> bool:
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return any(hooks)


def _trial(find: Callable[[Any], Any], candidate: Any) -> Any:
    # The hooks keep a trial out of the count of a checkpointed layer's saved tensors.
    apart = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False), apart:
        try:
            with replacing():
                return find(candidate)
        except Exception:  # An unknown architecture may raise anything.
            return None


def _numbers(seed: int, *shape: int) -> Tensor:
    """The slices of the dimension before the last range in size from 1e-4 to 1e4."""
    with torch.device("cpu"):
        numbers = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
        return (numbers * torch.logspace(-4, 4, shape[-2], dtype=torch.float32)[:, None]).requires_grad_()


def _agree(own: Tensor, ours: Tensor, inputs: Sequence[Tensor]) -> bool:
    """Whether the results and their gradients are equal but for rounding, in each row."""
    if own.shape != ours.shape or own.dtype != ours.dtype:
        return False
    grad = _numbers(9, *own.shape).detach().sign()
    both = [(one, *torch.autograd.grad(one, inputs, grad, retain_graph=True)) for one in (own, ours)]
    return all(((a - b).norm(dim=-1) <= 2e-5 * a.norm(dim=-1)).all() for a, b in zip(*both, strict=True))


def _round_alike(own: Tensor, ours: Tensor) -> bool:
    """For inputs in bf16, where one more rounding changes a good share of the results."""
    return own.dtype == ours.dtype and bool(own.isclose(ours, rtol=1e-5, atol=0).float().mean() > 0.98)


def _stand_in(module: nn.Module, **children: Any) -> Any:
    twin = copy.copy(module)
    vars(twin).update(_parameters=dict(module._parameters), _modules=module._modules | children)
    return twin


def _epsilon(norm: nn.Module) -> float:
    return float(vars(norm)["variance_epsilon" if "variance_epsilon" in vars(norm) else "eps"])


def _as_norm(norm: nn.Module) -> Forward | None:
    epsilon, twin, (width,) = _epsilon(norm), _stand_in(norm), norm.weight.shape  # type: ignore[misc]
    states, weight = _numbers(0, 2, 9, width), _numbers(1, 3, width)[1].detach().requires_grad_()
    twin._parameters["weight"] = weight
    own = twin.forward(states)
    for offset in (0.0, 1.0):
        if _agree(own, rms_norm(states, weight, offset, epsilon), (states, weight)):
            # Norms differ in where they round, so bf16 is fused only for those that round as we do.
            dtypes = [(torch.float32, torch.float32)]
            for dtype in (torch.float32, torch.bfloat16):
                twin._parameters["weight"], rounded = weight.to(dtype), states.bfloat16()
                own, ours = twin.forward(rounded), rms_norm(rounded, twin.weight, offset, epsilon)
                if _round_alike(own, ours):
                    dtypes.append((torch.bfloat16, dtype))
            return functools.partial(_norm_forward, offset, dtypes)
    return None


def _norm_forward(offset: float, dtypes: list[Any], norm: Any, *args: Any, **kwargs: Any) -> Any:
    weight = norm.weight
    is_plain_call = len(args) == 1 and not kwargs and _can_fuse(args[0], weight)
    if is_plain_call and (args[0].dtype, weight.dtype) in dtypes and args[0].shape[-1:] == weight.shape:
        return rms_norm(args[0], weight, offset, _epsilon(norm))
    return type(norm).forward(norm, *args, **kwargs)


def _can_fuse(*tensors: Any) -> bool:
    return may_replace() and all(map(is_plain, tensors))


def _as_gate(names: tuple[str, ...], mlp: nn.Module) -> Forward | None:
    states, gate, up = (_numbers(seed, 2, 17, 32) for seed in range(3))
    # These keep what each projection is given, and what is done with its result, in the final result.
    projections = (lambda given: gate + given, lambda given: up - given, lambda given: given.flip(-1))
    twin = _stand_in(mlp, **dict(zip(names, projections, strict=True)))
    own = twin.forward(states)
    forwards = (functools.partial(_gate_forward, names, activation) for activation in ACTIVATIONS)
    return next((one for one in forwards if _agree(own, one(twin, states), (states, gate, up))), None)


def _gate_forward(names: tuple[str, ...], activation: str, mlp: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and _can_fuse(states := args[0]):
        gate_layer, up_layer, down_layer = (mlp._modules[name] for name in names)
        gate, up = gate_layer(states), up_layer(states)
        if _can_fuse(gate, up) and gate.shape == up.shape and gate.dtype == up.dtype:
            return down_layer(gated(gate, up, activation))
    return type(mlp).forward(mlp, *args, **kwargs)


def _with_fused_rotary(forward: Any) -> Forward | None:
    """A copy of a `forward`, decorators included, that finds our rotation under the name of its own."""
    if not isinstance(forward, FunctionType):
        return None
    names, cells = forward.__globals__, forward.__closure__ or ()
    if (inner := getattr(forward, "__wrapped__", None)) is not None:
        if (rebound := _with_fused_rotary(inner)) is None:
            return None
        cells = tuple(CellType(rebound) if cell == CellType(inner) else cell for cell in cells)
    elif _ROTARY in forward.__code__.co_names and (dtypes := _rotary_dtypes(names.get(_ROTARY))):
        names = names | {_ROTARY: functools.partial(_rotary, names[_ROTARY], dtypes)}
    else:
        return None
    twin = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, cells)
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


@functools.cache
def _rotary_dtypes(function: Any) -> list[Any] | None:
    """The dtypes of states and tables for which the function is our rotation."""
    return _trial(_as_rotation, function)


def _as_rotation(function: Forward) -> list[Any] | None:
    states = _numbers(0, 2, 4, 5, 24), _numbers(1, 2, 2, 5, 24)
    tables = [_numbers(seed, 2, 5, 24).detach().sin() for seed in (2, 3)]
    results = zip(function(*states, *tables), states, strict=True)
    if not all(_agree(own, rotated(given, *tables), [given]) for own, given in results):
        return None
    dtypes = [(torch.float32, torch.float32)]
    for dtype in (torch.float32, torch.bfloat16):
        query, cos, sin = states[0].bfloat16(), *(one.to(dtype) for one in tables)
        if _round_alike(function(query, query, cos, sin)[0], rotated(query, cos, sin)):
            dtypes.append((torch.bfloat16, dtype))
    return dtypes


def _rotary(own: Forward, dtypes: list[Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and _can_fuse(*args):
        query, key, cos, sin = args
        if cos.shape == sin.shape and cos.dtype == sin.dtype and not (cos.requires_grad or sin.requires_grad):
            fits = (
                one.ndim == 4
                and cos.shape in ((1, *one.shape[2:]), (len(one), *one.shape[2:]))
                and (one.dtype, cos.dtype) in dtypes
                for one in (query, key)
            )
            if all(fits) and cos.shape[2] % 2 == 0:
                return rotated(query, cos, sin), rotated(key, cos, sin)
    return own(*args, **kwargs)
