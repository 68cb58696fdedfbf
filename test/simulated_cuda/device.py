"""The device's tensors, and the dispatch mode that checks, counts and computes each operation on them."""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from .operators import STAND_INS, WORKSPACES

_CUDA = torch.device("cuda", 0)

_TAKE_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
# The host needs their result, or the size of it.
_WAIT = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "_unique2"}
_LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
# Beside pointwise operators, these take a CPU tensor without dimensions as a number.
_TAKE_NUMBERS = ("fill", "_foreach", "_scaled_dot_product")


class MixedDevices(RuntimeError):
    """Raised where CUDA would refuse a tensor that is on the CPU."""


class DeviceTensor(torch.Tensor):
    """Says that it is on `cuda:0`. Its values are in `inner`, a CPU tensor or, if dry, a meta tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=_CUDA)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return DEVICE.__torch_dispatch__(operator, types, args, kwargs)  # In a thread without the mode.

    def __repr__(self):
        return f"DeviceTensor({self.inner!r})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        memo[id(self)] = (torch.nn.Parameter(copy) if is_parameter else copy).requires_grad_(
            self.requires_grad
        )
        return memo[id(self)]

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return DeviceTensor(tensors["inner"])

    def _set_data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.inner = other.inner

    data = property(torch.Tensor.detach, _set_data)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise MixedDevices("a tensor on cuda:0 must be copied to the CPU before it can be a numpy array")
        return self.detach().cpu().numpy()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def data_ptr(self):
        return self.inner.data_ptr()


def _each(function, value):
    """Apply the function to every tensor among an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_each(function, one) for one in value)
    return {key: _each(function, one) for key, one in value.items()} if isinstance(value, dict) else value


class Device(TorchDispatchMode):
    """The one simulated device.

    Attributes:
        launches: how often each operator has run, views and allocations aside.
        waits: how often each has made the host wait, by a copy in either direction or for a result.
        uploads: the number of copies to the device with `non_blocking`, for which the host does not wait.
        live: the bytes of all tensors on the device.
        peak: the most that `live` has been, with the attention kernels' workspaces.
        capacity: an allocation beyond this raises `torch.OutOfMemoryError`.
    """

    def __init__(self):
        super().__init__()
        self.capacity, self.live, self._sizes, self._home = 80 << 30, 0, {}, "cpu"
        self.capturing, self.sync_debug_mode = None, 0
        self.reset()

    def reset(self):
        self.launches, self.waits, self.uploads, self.peak = Counter(), Counter(), 0, self.live

    @contextmanager
    def dry(self):
        """Meanwhile, new tensors have no values, and whatever the host reads of them is zero."""
        self._home = "meta"
        try:
            yield
        finally:
            self._home = "cpu"

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, given = kwargs or {}, []
        target = kwargs.get("device")
        ends_here = bool(types) if target is None else target.type == "cuda"
        if not ends_here and not types:
            return operator(*args, **kwargs)

        def unwrap(tensor):
            given.append(tensor)
            return tensor.inner if isinstance(tensor, DeviceTensor) else tensor

        inner_args, inner_kwargs = _each(unwrap, args), _each(unwrap, kwargs)
        if not (is_here := any(isinstance(one, DeviceTensor) for one in given)) and target is None:
            return operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if name == "_has_compatible_shallow_copy_type":
            return all(isinstance(one, DeviceTensor) for one in given)
        strays = [one for one in given if not isinstance(one, DeviceTensor)]
        if is_here and strays and name != "copy_":
            _check_devices(operator, name, args, strays)
        if _waits(name, args, bool(strays), ends_here):
            is_upload = _is_upload_without_waiting(name, args, kwargs, ends_here)
            if self.capturing or (self.sync_debug_mode == "error" and not is_upload):
                raise RuntimeError(f"{name} is a synchronizing CUDA operation")
            self.uploads += is_upload
            self.waits.update([] if is_upload else [name])
        elif not operator.is_view and name not in _LAUNCH_NOTHING:
            self.launches[name] += 1

        if ends_here and target is not None:
            inner_kwargs["device"] = torch.device(self._home)
        if self._home == "meta" and (name == "_local_scalar_dense" or not ends_here):
            inner_args = _each(lambda one: torch.zeros_like(one, device="cpu"), inner_args)
        function = STAND_INS.get(operator, operator)
        if self.capturing:
            result = self.capturing.record(operator, function, inner_args, inner_kwargs)
        else:
            result = function(*inner_args, **inner_kwargs)
        if not ends_here:
            return result
        result = _each(lambda one: self._wrap(one, given if operator._schema.is_mutable else ()), result)
        if operator in WORKSPACES:
            self._reach(self.live + WORKSPACES[operator](*inner_args))
        if torch.Tag.inplace_view in operator.tags and name != "detach_":
            return return_and_correct_aliasing(operator, args, kwargs, result)
        return result

    def _wrap(self, inner, written):
        for tensor in written:
            if getattr(tensor, "inner", tensor) is inner:
                return tensor
        storage = inner.untyped_storage()
        if (key := storage._cdata) not in self._sizes:
            self._reach(self.live + storage.nbytes())
            self._sizes[key] = storage.nbytes()
            self.live += storage.nbytes()
            weakref.finalize(storage, self._release, key)
        return DeviceTensor(inner)

    def _reach(self, size):
        if size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory: {size:,} bytes of {self.capacity:,}")
        self.peak = max(self.peak, size)

    def _release(self, key):
        self.live -= self._sizes.pop(key)


def _check_devices(operator, name, args, strays):
    if name in _TAKE_INDICES and isinstance(args[0], DeviceTensor):
        refused = [one for one in strays if one.dim() and all(one is not index for index in args[1])]
    elif torch.Tag.pointwise in operator.tags or any(part in name for part in _TAKE_NUMBERS):
        refused = [one for one in strays if one.dim() or (name.endswith("_") and one is args[0])]
    else:
        refused = strays
    if refused:
        raise MixedDevices(f"{operator} got tensors on cuda:0, and one of {refused[0].shape} on the CPU")


def _waits(name, args, has_strays, ends_here):
    if name in _TAKE_INDICES:
        indices = [one for one in args[1] if one is not None]
        return any(one.dtype == torch.bool or not isinstance(one, DeviceTensor) for one in indices)
    return name in _WAIT or (name in ("copy_", "_to_copy") and (has_strays or not ends_here))


def _is_upload_without_waiting(name, args, kwargs, ends_here):
    if name == "copy_":
        return isinstance(args[0], DeviceTensor) and args[2:] == (True,)
    return name == "_to_copy" and ends_here and bool(kwargs.get("non_blocking"))


DEVICE = Device()
