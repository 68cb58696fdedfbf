"""Stand-ins for CUDA's graphs and streams.

A replay repeats the captured operators on the very tensors that they had, and runs no other Python. As on a
real device, a capture changes no tensor that existed before it, and nothing in it may involve the host.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .device import DEVICE


class Stream:
    """All work is done by the time a call returns, so there is nothing to wait for."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class Graph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert DEVICE.capturing is None
        DEVICE.capturing, self._calls, self._overwritten = self, [], []

    def record(self, operator, function, args, kwargs):
        """Called by the device in place of `function(*args, **kwargs)`."""
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return function(*args, **kwargs)
        named = dict(zip((one.name for one in operator._schema.arguments), args, strict=False)) | kwargs
        for argument in operator._schema.arguments:
            if argument.is_write:
                self._overwritten += [
                    (one.detach(), one.clone()) for one in tree_leaves(named[argument.name])
                ]
        result = function(*args, **kwargs)
        kept = (args, kwargs, None if operator._schema.is_mutable else result)
        self._calls.append((function, *tree_map_only(torch.Tensor, torch.Tensor.detach, kept)))
        return result

    def capture_end(self):
        DEVICE.capturing = None
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.copy_(before)

    def pool(self):
        return (0, 1)

    def replay(self):
        DEVICE.launches["graph"] += 1
        with torch.autocast("cpu", enabled=False):
            for function, args, kwargs, result in self._calls:
                found = function(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(found), strict=False):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)
