"""Notices writes of which torch keeps no record: through `.data`, by a fused optimizer, or in inference mode."""

import itertools
from collections.abc import Container, Iterable, Sequence

import torch
import xxhash
from torch import Tensor

from mllama_gguf.internals import outside_tracing

_SAMPLE = 64  # The first values of a weight, which a write to all of it changes.
_GROUP_BYTES = 1 << 25  # Off the CPU, so many are copied and summed at a time.


class Checksums:
    """Of some weights. It goes on reading the memory that each had, so it does not notice one that moves."""

    def __init__(self, weights: Iterable[Tensor], adapters: Container[Tensor], moving: Container[Tensor]) -> None:
        """Norms, gates, biases, `adapters` and trainable weights are read whole.

        Of a frozen matrix only a sample is read, since all of them would take as long as a decoding step.
        """
        with outside_tracing():
            whole = {each: each.ndim < 2 or each.requires_grad or each in adapters for each in weights}
            # A view would keep a matrix on a GPU that the model has left.
            kept = {
                each: _bytes(each, is_whole)
                for each, is_whole in whole.items()
                if each not in moving and each.is_contiguous() and (is_whole or each.is_cpu)
            }
            self._others = [(each, is_whole, each in moving) for each, is_whole in whole.items() if each not in kept]
            self._kept = _Memory(list(kept.values()))
            self._samples = _Memory([_bytes(each, whole=False) for each in kept if whole[each]])
        self._all, self._of_samples = self._read_all(), self._samples.checksums()

    def differ(self) -> bool:
        return self._read_all() != self._all

    def samples_differ(self) -> bool:
        """Quick enough for every step. It leaves out the frozen matrices."""
        return self._samples.checksums() != self._of_samples

    def _read_all(self) -> list[int]:
        if not self._others:
            return self._kept.checksums()
        with outside_tracing():
            parts = [_bytes(each, whole).cpu() if moves else _bytes(each, whole) for each, whole, moves in self._others]
            return self._kept.checksums() + _Memory(parts).checksums()


class _Memory:
    """Flat uint8 tensors, which are read in place."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self._buffers = [each.numpy().data for each in parts if each.is_cpu]
        away = [each for each in parts if not each.is_cpu]
        away = [piece for each in away for piece in (each.split(_GROUP_BYTES) if len(each) > _GROUP_BYTES else [each])]
        ends = zip(away, itertools.accumulate(map(len, away)), strict=True)
        groups = itertools.groupby(ends, lambda pair: (pair[0].device, pair[1] // _GROUP_BYTES))
        self._groups = [[part for part, _ in group] for _, group in groups]

    def checksums(self) -> list[int]:
        sums = list(map(weighted_sum, self._groups))  # All are launched before the host waits for any.
        # zlib's CRC takes nearly four times as long: 58 ms for an adapter of 200 MB.
        return [*map(xxhash.xxh3_64_intdigest, self._buffers), *map(int, sums)]


def weighted_sum(parts: Sequence[Tensor]) -> Tensor:
    """A checksum on their own device. A plain sum would miss values that swap places."""
    padding = parts[0].new_zeros(-sum(map(Tensor.numel, parts)) % 8)
    words = torch.cat([*parts, padding]).view(torch.int64)
    return words.mul_(torch.arange(1, 2 * len(words) + 1, 2, device=words.device)).sum()


def _bytes(weight: Tensor, whole: bool) -> Tensor:
    if not whole and weight.dtype == torch.uint8 and weight.is_contiguous():  # One operator, for hundreds of matrices.
        return weight.as_strided([min(weight.numel(), _SAMPLE)], [1])
    flat = weight.detach().reshape(-1)
    return (flat if whole else flat[:_SAMPLE]).contiguous().view(torch.uint8)
