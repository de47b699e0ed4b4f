"""The native backend on a streamed model: many batches pass through one block before the next is needed."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lumos_mi.core.progress import track
from lumos_mi.models.backends.base import Passive
from lumos_mi.models.backends.native import Finished, NativeBackend
from lumos_mi.models.engine.packing import Batch
from lumos_mi.models.engine.taps import Taps
from lumos_mi.models.fingerprint import parameter_hashes
from lumos_mi.models.loading.streaming import Stream
from lumos_mi.models.loading.weight_files import WeightFiles

# What the model passes to one block: its input first.
_Call = tuple[tuple[Any, ...], dict[str, Any]]
_ATTRIBUTE = "_streamed_by"


def streamed_backend(hf: Any) -> "StreamedBackend | None":
    return getattr(hf, _ATTRIBUTE, None)


class StreamedBackend(NativeBackend):
    """A block fetches its weights when it is called, so replay, generation and the model's own forward all work."""

    is_streamed = True

    def __init__(self, hf: Any, files: WeightFiles, device: torch.device) -> None:
        super().__init__(hf)
        self._stream, self._is_rehearsing = Stream(hf, files, device), False
        for block in self.blocks:
            block.register_forward_pre_hook(Passive(self._before_block))
            block.register_forward_hook(Passive(lambda *_: self._stream.take_back()), always_call=True)
        setattr(hf, _ATTRIBUTE, self)

    def _before_block(self, block: nn.Module, args: tuple[Any, ...]) -> None:
        if not self._is_rehearsing:
            self._stream.lend(block)

    def block(self, layer: int) -> nn.Module:
        self._stream.lend(block := self.blocks[layer])
        return block

    @contextmanager
    def prepared(self) -> Iterator[None]:
        try:
            with super().prepared():
                yield
        finally:
            self._stream.take_back()

    def parameter_hashes(self) -> dict[str, str]:
        return parameter_hashes(self.hf, self._stream.hashes(self.hf))

    def forward_each(self, passes: Iterable[tuple[Batch, Taps]], memory: float) -> Iterator[tuple[Batch, Taps]]:
        if self.has_user_hooks():
            # They would fire in the rehearsal too.
            yield from super().forward_each(passes, memory)
            return
        group, size = [], 0
        for batch, taps in passes:
            group.append((batch, taps))
            # Between blocks, a batch holds its states, and its mask in several forms.
            size += 4 * batch.ids.size * (self.config.hidden_size + 2 * batch.ids.shape[1])
            if size > memory / 2:
                yield from self._layer_by_layer(group)
                group, size = [], 0
        yield from self._layer_by_layer(group)

    def _layer_by_layer(self, group: list[tuple[Batch, Taps]]) -> Iterator[tuple[Batch, Taps]]:
        self._require_unshared({site for _, taps in group for _, site in taps.stops()})
        calls = [self._rehearse(batch) for batch, _ in group]
        states = [own[0][0][0] for own in calls]
        lasts = [taps.stops()[-1][0] for _, taps in group]
        layers = range(max(lasts, default=-1) + 1)
        for layer in track(layers, "Streaming", unit="block") if len(group) > 4 else layers:
            for index, (_, taps) in enumerate(group):
                if layer <= lasts[index]:
                    args, kwargs = calls[index][layer]
                    with self.hooked(own := taps.in_layer(layer)):
                        states[index] = self.blocks[layer](states[index], *args[1:], **kwargs)
                    taps.found |= {place: [part.cpu() for part in found] for place, found in own.found.items()}
            # The first block's input is needed no more.
            calls = [[((None, *args[1:]), kwargs) for args, kwargs in own] for own in calls] if not layer else calls
        del calls, states
        yield from group

    def _rehearse(self, batch: Batch) -> list[_Call]:
        """Run the model with blocks that do nothing, to learn the mask and positions that it gives to each."""
        calls: list[_Call] = []

        def record(*args: Any, **kwargs: Any) -> Tensor:
            calls.append((args, kwargs))
            if len(calls) == self.n_layers:
                raise Finished
            return args[0]

        replaced = [vars(block).get("forward") for block in self.blocks]
        try:
            self._is_rehearsing = True
            for block in self.blocks:
                vars(block)["forward"] = record
            with suppress(Finished):
                self.hf(**self.inputs(batch), use_cache=False)
        finally:
            self._is_rehearsing = False
            for block, own in zip(self.blocks, replaced, strict=True):
                vars(block).pop("forward", None)
                vars(block).update({"forward": own} if own else {})
        return calls
