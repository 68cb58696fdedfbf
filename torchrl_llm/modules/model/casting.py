"""Casts a mixed-precision model's weights once for all the passes of a rollout.

Autocast rounds a weight to bf16 wherever it is multiplied. Its own cache ends with each `with` block, leaves
out frozen weights, and cannot be used in a CUDA graph. So sampling keeps bf16 copies, and puts them in the
weights' places while it runs. Which weights those are is seen in one short pass.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..lockstep import mesh_of
from .head import linear_head
from .patching import patched, replaced
from .unwrapping import is_mixed

_found: "weakref.WeakKeyDictionary[nn.Module, list[str]]" = weakref.WeakKeyDictionary()


def autocast_weights(model: Any) -> list[str]:
    """The names of the weights that a mixed-precision model only ever uses in bf16. The head's is not one."""
    if not is_mixed(model) or mesh_of(model) is not None:
        return []
    if model not in _found:
        weights, uses = dict(model.named_parameters()), _Uses()
        with torch.inference_mode(False), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            tokens = torch.ones(1, 2, dtype=torch.long, device=model.get_input_embeddings().weight.device)
            with patched(model, packed=False, kernels=False), uses:
                model(input_ids=tokens, use_cache=False)
        head = linear_head(model)
        rounded = uses.rounded - uses.others - {id(one) for one in (head.parameters() if head else ())}
        _found[model] = [name for name, weight in weights.items() if id(weight) in rounded]
    return _found[model]


class _Uses(TorchDispatchMode):
    """Collects the ids of the parameters that are rounded to bf16, and of those that are used otherwise."""

    def __init__(self) -> None:
        super().__init__()
        self.rounded: set[int] = set()
        self.others: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        rounds = operator is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.bfloat16
        for tensor in tree_leaves(() if operator.is_view else (args, kwargs)):
            if isinstance(tensor, Tensor):
                weight = tensor if tensor._base is None else tensor._base
                if isinstance(weight, nn.Parameter):
                    (self.rounded if rounds else self.others).add(id(weight))
        return operator(*args, **kwargs)


class CastWeights:
    """The bf16 copies of a model's weights as they are now. Without mixed precision there are none."""

    def __init__(self, model: nn.Module) -> None:
        self._copies: dict[nn.Module, dict[str, Tensor]] = {}
        weights = dict(model.named_parameters()) if is_mixed(model) else {}
        for name in autocast_weights(model):
            if name in weights and weights[name].dtype != torch.bfloat16:
                owner, _, own = name.rpartition(".")
                copy = nn.Parameter(weights[name].detach().bfloat16(), requires_grad=False)
                self._copies.setdefault(model.get_submodule(owner), {})[own] = copy

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, copies in self._copies.items():
                stack.enter_context(replaced(module, "_parameters", module._parameters | copies))
            yield
