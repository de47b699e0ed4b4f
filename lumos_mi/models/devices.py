"""Telling when torch has run out of memory, which each kind of device says in its own way."""

import gc

import torch

_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory")


def ran_out(error: BaseException) -> bool:
    is_said = isinstance(error, RuntimeError) and any(message in str(error).lower() for message in _MESSAGES)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)


def give_back() -> None:
    """Call it outside the `except` block, whose traceback keeps the failed pass's tensors alive."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
