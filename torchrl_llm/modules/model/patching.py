"""Changes how the user's model runs for the length of one pass, and puts everything back afterwards.

Sampling and scoring must see the same distribution, so both run the model inside `patched`: with dropout off,
with our attention if rows are packed, under autocast if `use_mixed_precision` was called, and on a CPU with
the kernels that were chosen for it.
"""

import functools
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from ..attention.interface import IMPLEMENTATION, is_fused
from ..cpu.choice import Choice, choice_of
from ..cpu.linear import replacing
from ..cpu.matching import fast_forwards
from ..lockstep import mesh_of
from ..vision.parts import vision_modules
from .unwrapping import MIXED, inner_model, is_mixed

Model = TypeVar("Model", bound=nn.Module)

_COMPILED = "_torchrl_llm_compiled"
_POLICY = "_torchrl_llm_gathering_policy"
_CASTING = "_torchrl_llm_casting"

Context = Callable[[], AbstractContextManager[None]]
repeat_context: ContextVar[Callable[[nn.Module], Context]] = ContextVar(
    "repeat_context", default=lambda _: nullcontext
)
"""Set by a pass. It is called as a checkpointed layer begins, for a context in which that can be repeated."""


def use_mixed_precision(model: Model) -> Model:
    """Have this package run the model under bf16 autocast from now on, with its output head in fp32.

    The weights keep their dtype, so fp32 weights serve as master weights. Copies of the model inherit the
    setting. The model's own `forward` and `generate` are not affected, unless `shard_model` shards it, before
    or after this call: its layers' matrices are then gathered in bf16, and they compute in that there too.

    Args:
        model: a causal language model from transformers, which may be wrapped by PEFT.

    Returns:
        The same model.

    Example:
        >>> import copy
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from torchrl_llm import compute_log_probs, use_mixed_precision
        >>> mixed = use_mixed_precision(copy.deepcopy(model))
        >>> row = TensorDict(tokens={"prompt": torch.tensor([5, 6]), "response": torch.tensor([7, 8])})
        >>> (rounded,), (exact,) = compute_log_probs(mixed, row), compute_log_probs(model, row)
        >>> mixed.dtype, rounded.dtype, bool(0 < (rounded - exact).abs().max() < 0.1)
        (torch.float32, torch.float32, True)
    """
    setattr(inner_model(model), MIXED, True)
    if (policy := vars(inner_model(model)).get(_POLICY)) is not None:
        # FSDP reads it at the first pass. Should that be over, autocast makes the same casts.
        vars(policy).update(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    return model


def gathering_policy(model: nn.Module) -> Any:
    """FSDP's policy for the weights that autocast would cast. It follows a later `use_mixed_precision`."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    # A layer's inputs are the residual stream and the rotary tables, which autocast leaves in fp32.
    vars(inner_model(model))[_POLICY] = policy = MixedPrecisionPolicy(cast_forward_inputs=False)
    if is_mixed(model):
        use_mixed_precision(model)
    return policy


@contextmanager
def patched(model: nn.Module, *, packed: bool, kernels: bool = True) -> Iterator[None]:
    """Prepare the model for sampling or scoring. If `packed`, its attention is replaced with ours.

    Dropout is off, but activation checkpointing stays on where the user enabled it. Without `kernels`, all
    modules compute with their own code.
    """
    choice = choice_of(model) if kernels else None
    head = getattr(model, "get_output_embeddings", lambda: None)()
    towers = set(vision_modules(model).values())
    with deterministic(model, packed, towers), _on_kernels(model, choice, head), ExitStack() as stack:
        if mixed := is_mixed(model):
            # The cache ends as a bf16 copy of the model. Sampling gains from it, by making many passes here.
            caches = not torch.is_grad_enabled() and mesh_of(model) is None
            device = next(model.parameters()).device.type
            stack.enter_context(torch.autocast(device, torch.bfloat16, cache_enabled=caches))
            stack.enter_context(_casting_experts(model))
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and layer.gradient_checkpointing:
                own = layer._gradient_checkpointing_func
                checkpoint = functools.partial(
                    _checkpoint, layer, packed and layer not in towers, mixed, choice, own
                )
                stack.enter_context(replaced(layer, "_gradient_checkpointing_func", checkpoint))
                # A layer checkpoints only in training mode, and only when gradients are on.
                stack.enter_context(replaced(layer, "training", torch.is_grad_enabled()))
        yield


@contextmanager
def replaced(target: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute on one instance within this context, bypassing any `__setattr__`."""
    attributes = vars(target)
    original = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(original)


@contextmanager
def deterministic(root: nn.Module, packed: bool, unpacked: Container[nn.Module] = ()) -> Iterator[None]:
    """Put all modules under `root` in eval mode and, if `packed`, switch their configs to our attention.

    The `unpacked` modules keep their own attention.
    """
    configs = {}
    with ExitStack() as stack:
        for module in root.modules():
            if module.training:
                stack.enter_context(replaced(module, "training", False))
            config = vars(module).get("config")
            if packed and isinstance(config, PreTrainedConfig) and module not in unpacked:
                configs[id(config)] = config
        for config in configs.values():
            # The public setter also rewrites every sub-config, which could not be undone one by one.
            stack.enter_context(replaced(config, "_attn_implementation_internal", IMPLEMENTATION))
        yield


@contextmanager
def _on_kernels(root: nn.Module, choice: Choice | None, head: nn.Module | None = None) -> Iterator[None]:
    forwards = {} if choice is None else dict(fast_forwards(root, choice, head))
    with replacing(), ExitStack() as stack:
        stack.callback(is_fused.reset, is_fused.set(choice is not None and choice.is_fused))
        for module, forward in forwards.items():
            stack.enter_context(replaced(module, "forward", forward))
        yield


def expert_stacks(module: nn.Module) -> dict[str, Tensor]:
    """The module's own `[experts, rows, columns]` weights, if it holds a mixture's experts."""
    own = module._parameters if "num_experts" in vars(module) else {}
    return {name: one for name, one in own.items() if one is not None and one.ndim == 3}


@contextmanager
def _casting_experts(root: nn.Module) -> Iterator[None]:
    """Extend autocast to stacks of experts. It does not know grouped products, which would stay in fp32."""
    with ExitStack() as stack:
        for module in root.modules():
            is_wide = any(one.dtype == torch.float32 for one in expert_stacks(module).values())
            if is_wide and _CASTING not in vars(module):
                stack.enter_context(replaced(module, _CASTING, (module.forward, {})))
                stack.enter_context(replaced(module, "forward", MethodType(_forward_on_casts, module)))
        yield


@torch.compiler.disable
def _forward_on_casts(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward, cache = vars(module)[_CASTING]
    casts = cache if torch.is_autocast_cache_enabled() else {}
    for name, weight in expert_stacks(module).items():
        if name not in casts:
            casts[name] = weight.to(torch.bfloat16)
    with replaced(module, "_parameters", module._parameters | casts):
        return forward(*args, **kwargs)


def compile_layer(layer: nn.Module) -> None:
    """Compile a layer in place. Activation checkpointing would switch the compiler off for all inside it."""
    layer.compile(dynamic=True)
    vars(layer)[_COMPILED] = True


@torch.compiler.disable
def _checkpoint(
    layer: nn.Module,
    packed: bool,
    mixed: bool,
    choice: Choice | None,
    checkpoint: Callable,
    forward: Callable,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # The backward pass repeats the layer after `patched` has exited, so the repeat patches it again.
    as_now = repeat_context.get()(layer)
    if vars(layer).get(_COMPILED):
        forward, choice = torch.compile(forward, dynamic=True), None

    def repeatable(*args: Any, **kwargs: Any) -> Any:
        casting = _casting_experts(layer) if mixed else nullcontext()
        with deterministic(layer, packed), _on_kernels(layer, choice), casting, as_now():
            return forward(*args, **kwargs)

    return checkpoint(repeatable, *args, **kwargs)
