"""Two simulated devices, sim:0 and sim:1. They compute on the CPU, and refuse what a GPU or a Mac's GPU would.

That is tensors of different devices in one operation, float64, and numpy. `install` cannot be undone, so it belongs in
a process of its own.
"""

import sys
from collections import Counter
from functools import cache

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
CPU = torch.device("cpu")
_MOVES, _PRODUCTS = {aten.copy_, aten._to_copy}, {aten.mm, aten.addmm}
_TELL_THE_HOST = {aten._local_scalar_dense, aten.nonzero, aten.equal}
_TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@cache
def _place(index):
    return torch.device("sim", index)


@cache
def _writes(func):
    return any(own.alias_info and own.alias_info.is_write for own in func._schema.returns)


def _leaves(values):
    """An operation's arguments nest only in lists. torch's pytree allows for more, and takes most of the time."""
    return [leaf for own in values for leaf in (own if isinstance(own, list | tuple) else [own])]


def _mapped(change, value):
    return type(value)([_mapped(change, own) for own in value]) if isinstance(value, list | tuple) else change(value)


class Backend(_DummyBackendModule):
    """What torch.cuda is to a GPU. `products` counts the matrix products of each device.

    While `log` is a list, it gets "product" or "kernel" for each operation, and "wait" where the host would wait.
    """

    log, has_float64 = None, False

    def __init__(self):
        self.free, self.products, self.most_fetched = [2**34, 2**34], Counter(), 0

    def device_count(self):
        return len(self.free)

    def mem_get_info(self, device):
        return self.free[device.index or 0], 2**34

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved

    def empty_cache(self):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


BACKEND = Backend()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device):
        if held.dtype == torch.float64 and not BACKEND.has_float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = cls._make_wrapper_subclass(cls, held.shape, device=_place(device.index or 0), **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        """Saving finds tied weights by their storage, and then needs one that has an address."""
        is_saving = sys._getframe(1).f_globals["__name__"].startswith(("safetensors", "transformers", "huggingface"))
        return self.held.untyped_storage() if is_saving else super().untyped_storage()

    def numpy(self, **_):
        raise TypeError(f"Cannot convert a tensor on {self.device} to numpy.")

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, func.overloadpacket
        if func.is_view and kind is not aten.to and not kwargs:
            # Most operations are views, which have one operand and compute nothing.
            return _mapped(lambda own: cls(own, args[0].device), func(args[0].held, *args[1:]))
        operands = _leaves([*((args[0], *args[2:]) if kind in _TAKE_CPU_INDICES else args), *kwargs.values()])
        places = {own.device for own in operands if isinstance(own, torch.Tensor) and (own.ndim or not own.is_cpu)}
        places |= {own.device for own in _leaves(args) if isinstance(own, cls)}
        if len(places) > 1 and kind not in _MOVES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {places}.")
        place = kwargs.get("device") or (args[0].device if kind in _MOVES else next(iter(places)))
        if kind in _PRODUCTS:
            BACKEND.products[str(place)] += 1
        if BACKEND.log is not None:
            sides = {place.type} | {
                own.device.type for own in _leaves(args) if isinstance(own, torch.Tensor) and own.ndim
            }
            waits = len(sides) > 1 or kind in _TELL_THE_HOST
            BACKEND.log.append("wait" if waits else "product" if kind in _PRODUCTS else "kernel")
        if kind is aten._to_copy and place == CPU:
            BACKEND.most_fetched = max(BACKEND.most_fetched, args[0].numel())

        def on_cpu(value):
            is_ours = isinstance(value, torch.device) and value.type == "sim"
            return value.held if isinstance(value, cls) else CPU if is_ours else value

        result = func(*_mapped(on_cpu, args), **{name: _mapped(on_cpu, own) for name, own in kwargs.items()})
        if place.type != "sim":
            return result
        result = _mapped(lambda own: cls(own, place) if isinstance(own, torch.Tensor) else own, result)
        if "out" in kwargs:
            # A factory such as arange resizes the empty tensor that it is given.
            torch.Tensor.data.__set__(kwargs["out"], result)
        return return_and_correct_aliasing(func, args, kwargs, result) if _writes(func) else result


def install():
    _setup_privateuseone_for_python_backend("sim", BACKEND)
    torch.__future__.set_swap_module_params_on_conversion(True)
    # The engine's own threads know of no second device.
    torch.autograd.set_multithreading_enabled(False)

    torch.accelerator.empty_cache = lambda: None
    torch.accelerator.get_memory_info = lambda index=None: BACKEND.mem_get_info(torch.device("sim", 0))
    torch.accelerator.memory_reserved = torch.accelerator.memory_allocated = BACKEND.memory_reserved

    def empty(size, *, dtype=None, device=None, **_):
        return OnDevice(torch.empty(size, dtype=dtype), device)

    def empty_strided(size, stride, *, dtype=None, device=None, **_):
        return OnDevice(torch.empty_strided(size, stride, dtype=dtype), device)

    def copy_from(source, target, non_blocking=False):
        getattr(target, "held", target).copy_(getattr(source, "held", source))
        return target

    BACKEND.kernels = torch.library.Library("aten", "IMPL")
    for name, kernel in {"empty.memory_format": empty, "empty_strided": empty_strided, "_copy_from": copy_from}.items():
        BACKEND.kernels.impl(name, kernel, "PrivateUse1")
