"""A streamed model's weights between their turns. One that a user reads or changes comes into memory, and stays."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lumos_mi.core.errors import ModelError
from lumos_mi.core.progress import size_text
from lumos_mi.models.devices import fits, free_memory
from lumos_mi.models.threads import Turn
from lumos_mi.models.weight_files import WeightFiles

# The methods and attributes of a tensor that need none of its values.
_ABOUT = {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous"}
_ABOUT |= {"dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "layout", "is_sparse"}
_ABOUT |= {"requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "is_inference", "is_meta", "_version"}


class OnDisk(nn.Parameter):
    """It has no values until something needs them, and then turns into an ordinary parameter in place.

    Attributes:
        stored_as: The weight's name in `files`.
        shares: The weight that this one was detached from, whose memory it is to share.
    """

    files: WeightFiles
    stored_as: str
    place: torch.device
    shares: nn.Parameter | None

    def __new__(
        cls, files: WeightFiles, name: str, dtype: torch.dtype, place: torch.device, shares: nn.Parameter | None = None
    ) -> Self:
        with torch.inference_mode(False):
            weight = Tensor._make_subclass(cls, torch.empty(files[name].shape, dtype=dtype, device="meta"))
        weight.files, weight.stored_as, weight.place, weight.shares = files, name, place, shares
        return weight

    def __deepcopy__(self, memo: dict[int, Any]) -> "OnDisk":
        return OnDisk(self.files, self.stored_as, self.dtype, self.place, self.shares)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # An attribute arrives as its descriptor's __get__ or __set__.
        name = getattr(func, "__self__", func).__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in _ABOUT:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "device":
            return args[0].place
        if name == "detach":
            return cls(args[0].files, args[0].stored_as, args[0].dtype, args[0].place, args[0])
        if func is nn.functional.embedding and isinstance(args[1], cls) and args[1].shares is None:
            return args[1].looked_up(args[0])
        with Turn():
            for own in tree_leaves((args, kwargs)):
                if isinstance(own, cls):
                    own.settle()
        return func(*args, **kwargs)

    def looked_up(self, ids: Tensor) -> Tensor:
        """An embedding needs only the rows of its tokens."""
        distinct, which = ids.cpu().unique(return_inverse=True)
        return self.files.rows(self.stored_as, distinct.tolist()).to(self.dtype)[which].to(self.place)

    def settle(self) -> None:
        if self.shares is None and not fits(self.nbytes + 2**28, room := free_memory(self.place)):
            raise ModelError(
                f"The model is streamed, and to read or change {self.stored_as} it must stay in memory. It takes "
                f"{size_text(self.nbytes)}, and {size_text(room)} are free."
            )
        with torch.inference_mode(False), torch.no_grad():
            values = (
                self.files.read(self.stored_as, self.dtype, self.place) if self.shares is None else self.shares.data
            )
            torch.utils.swap_tensors(self, nn.Parameter(values, self.requires_grad))
