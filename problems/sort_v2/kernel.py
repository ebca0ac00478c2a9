"""A merge sort of a long vector: runs are sorted, and then merged in pairs, as int32 keys in the floats' order."""

from typing import Any

import torch

import tilewright as tw

RUN, CHUNK = 8192, 4096  # the elements that a block sorts at first, and those that it merges
GREATEST = 2**31 - 1  # the key of NaN, and of all that lies past the end


def flipped(bits: Any) -> Any:
    """Turns a float's bits into its key, and back."""
    return bits ^ (bits >> 31 & GREATEST)


def stored_in(y: tw.Tensor, keys: Any) -> Any:
    return keys if y.dtype == torch.int32 else flipped(keys).view(y.dtype)


def key_at(keys: tw.Tensor, at: Any) -> Any:
    return tw.where(at < keys.shape[0], keys[at], GREATEST)


@tw.kernel
def sort_runs(x: tw.Tensor, y: tw.Tensor) -> None:
    for _, t in tw.grid(tw.chunks(x.shape[0], RUN)):
        values = x[t]
        keys = tw.where(values == values, flipped(values.view(torch.int32)), GREATEST)
        y[t] = stored_in(y, keys.sort(0).values)


@tw.kernel
def find_cuts(keys: tw.Tensor, cuts: tw.Tensor, run: int, steps: int) -> None:
    """How many keys a pair's left run has given by the end of each merged chunk, by a binary search."""
    for c in tw.grid(*cuts.shape):
        before = c.index * CHUNK % (2 * run)
        left, count = c.index * CHUNK - before, before + CHUNK
        low, high = tw.maximum(count - run, 0), tw.minimum(count, run)
        for _ in tw.loop(tw.each(steps)):
            middle = (low + high) >> 1
            is_taken = key_at(keys, left + middle) <= key_at(keys, left + run + count - 1 - middle)
            low, high = tw.where(is_taken & (low < high), middle + 1, low), tw.where(is_taken, high, middle)
        cuts[c] = low


@tw.kernel
def merge(keys: tw.Tensor, cuts: tw.Tensor, y: tw.Tensor, run: int) -> None:
    """A chunk's keys from the left run rise, and those from the right run, read backwards, fall.

    A bitonic merge sorts such a sequence with one comparison for each bit of a position, from the highest. So the tile
    has an axis of two for each bit.
    """
    bits = CHUNK.bit_length() - 1
    for c in tw.grid(tw.each(cuts.shape[0])):
        places = tw.arange(2)
        for _ in range(bits - 1):
            places = 2 * places[..., None] + tw.arange(2)
        before = c * CHUNK % (2 * run)
        left, cut = c * CHUNK - before, tw.where(before == 0, 0, cuts[c - 1])
        rising, falling = left + cut + places, left + run + before - cut + CHUNK - 1 - places
        chunk = key_at(keys, tw.where(places < cuts[c] - cut, rising, falling))
        for bit in range(bits):
            chunk = chunk.sort(bit).values
        y[c * CHUNK + places] = stored_in(y, chunk)


# With 32 keys in each thread, most comparisons are between its own registers.
for arch in "sm_80", "sm_89", "sm_90a", "sm_100a":
    sort_runs.schedule(arch, warps=8)
    merge.schedule(arch, warps=4)


def custom_kernel(data: tuple[torch.Tensor, ...]) -> torch.Tensor:
    x, y = data
    passes = (max(len(x) - 1, 0) // RUN).bit_length()
    spare, cuts = torch.empty_like(x, dtype=torch.int32), x.new_empty(-(-len(x) // CHUNK), dtype=torch.int32)
    # The passes go back and forth between the spare and y's own memory, and the last leaves floats there.
    stops = [spare if remaining % 2 else y.view(torch.int32) for remaining in range(passes, 0, -1)] + [y]
    sort_runs(x, stops[0])
    for i in range(passes):
        run = RUN << i
        find_cuts(stops[i], cuts, run, run.bit_length())
        merge(stops[i], cuts, stops[i + 1], run)
    return y
