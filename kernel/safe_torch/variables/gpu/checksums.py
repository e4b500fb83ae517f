"""Checksums of a storage's chunks, computed where the storage lies.

A checksum is the sum of 32-bit words times scrambled odd 64-bit weights, modulo 2**64. Changing one word always
changes it; other changes, reordering included, go unseen about once in 2**32 at worst. Words of 64 bits would not do:
flipping two sign bits would cancel out.
"""

import sys
from typing import Any

from safe_torch.variables.gpu.devices import bytes_of

CHUNK_BYTES = 8 << 20
_CHUNKS_AT_ONCE = 32
_SCRAMBLERS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)


def chunks_in(size: int) -> int:
    return -(-size // CHUNK_BYTES)


class Checksummer:
    """Needs a few chunks of scratch memory on each device, which is freed with it."""

    def __init__(self) -> None:
        self._weights: dict[Any, Any] = {}

    def next_checksums(self, storage: Any, first: int) -> list[int | None]:
        """Of a few chunks, from this one on. A full device has no room for scratch, and gives None for each."""
        torch = sys.modules["torch"]
        chunks = bytes_of(storage)[first * CHUNK_BYTES : (first + _CHUNKS_AT_ONCE) * CHUNK_BYTES].split(CHUNK_BYTES)
        try:
            return torch.stack([self._checksum(chunk) for chunk in chunks]).cpu().tolist()
        except torch.cuda.OutOfMemoryError:
            return [None] * len(chunks)

    def _checksum(self, chunk: Any) -> Any:
        torch = sys.modules["torch"]
        padding = -len(chunk) % 4
        # Memory from another library may lie anywhere, and reading a misaligned word would kill the device.
        if padding or chunk.data_ptr() % 4:
            aligned = chunk.new_zeros(len(chunk) + padding)
            aligned[: len(chunk)].copy_(chunk)
            chunk = aligned
        words = chunk.view(torch.int32).to(torch.int64)
        return words.mul_(self._weights_for(words)).sum()

    def _weights_for(self, words: Any) -> Any:
        weights = self._weights.get(words.device)
        if weights is None or len(weights) < len(words):
            # Arithmetic instead of random numbers, which would advance the user's generator.
            weights = sys.modules["torch"].arange(1, len(words) + 1, dtype=words.dtype, device=words.device)
            for scrambler in _SCRAMBLERS:
                weights *= scrambler
                weights ^= weights >> 29
            weights |= 1
            self._weights[words.device] = weights
        return weights[: len(words)]
