"""Times calls on the GPU, free of the host's cost and of a warm cache; or the host's cost alone.

A contestant walks over enough copies of its inputs to exceed the last cache four times. Contestants take turns, so that
a drift in clock or temperature falls on all of them alike.
"""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

ROUNDS = 5
REPLAYS, LONGEST_TURN_SECONDS = 11, 0.5  # a turn ends at whichever comes first
FEWEST_CALLS = 8  # in a graph, to dilute the cost of starting it
MOST_COPIES = 256
HOST_CALLS = 100  # too few to fill the driver's queue, which would make the host wait
INFINITY_CACHE_BYTES = 2**28  # stands behind the L2 that AMD's parts report
FLUSH_BYTES, FLUSH_PASSES = 2**30, 16
# A contestant must not inherit the power limit that the one before it ran into.
PAUSE_PER_SECOND, LONGEST_PAUSE_SECONDS = 8, 0.1


def cache_bytes(device: torch.device) -> int:
    """Of the last level."""
    l2_bytes = int(torch.cuda.get_device_properties(device).L2_cache_size)
    return max(l2_bytes, INFINITY_CACHE_BYTES) if torch.version.hip else l2_bytes


def copies_for(nbytes: int, cache_bytes: int) -> int:
    return min(max(2, 4 * cache_bytes // max(nbytes, 1) + 1), MOST_COPIES)


class Contestant:
    """`call` on each of `inputs`."""

    MOST_COPIES = MOST_COPIES

    def __init__(self, call: Callable[[Any], object], inputs: Sequence[Any]) -> None:
        for data in inputs:
            call(data)  # compiles and loads
        torch.cuda.synchronize()
        self.call, self.inputs = call, list(inputs)

    def microseconds(self) -> float:
        """Of one call, over one pass."""
        raise NotImplementedError


class Graph(Contestant):
    """Captured once, and replayed."""

    def __init__(self, call: Callable[[Any], object], inputs: Sequence[Any]) -> None:
        super().__init__(call, inputs)
        self.inputs *= max(1, FEWEST_CALLS // len(inputs))
        self._graph = torch.cuda.CUDAGraph()
        gc.collect()  # an old graph that the collector freed during the capture would end it
        with torch.cuda.graph(self._graph):
            for data in self.inputs:
                call(data)

    def microseconds(self) -> float:
        return _between_events(self._graph.replay) / len(self.inputs)


class Queue(Contestant):
    """Queued behind a flush of the cache, as the leaderboards do.

    This is for code that launches on the default stream, where a capture would miss it and time an empty graph.
    """

    MOST_COPIES = 50  # so that the host has queued them all before the flush ends

    def microseconds(self) -> float:
        self.results: list[object] = []  # of the last pass
        torch.cuda.synchronize()
        _flush()
        return _between_events(lambda: self.results.extend(map(self.call, self.inputs))) / len(self.inputs)


class Host(Contestant):
    """The time until a call returns, whatever the GPU still has to do."""

    MOST_COPIES = 8

    def microseconds(self) -> float:
        inputs = [self.inputs[i % len(self.inputs)] for i in range(HOST_CALLS)]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for data in inputs:
            self.call(data)
        return (time.perf_counter() - start) * 1e6 / HOST_CALLS


def interleave(contestants: Sequence[Contestant]) -> list[list[float]]:
    """For each, the median microseconds of a call in each round."""
    rounds: list[list[float]] = [[] for _ in contestants]
    pause = LONGEST_PAUSE_SECONDS
    for _ in range(ROUNDS):
        for contestant, times in zip(contestants, rounds):
            time.sleep(pause)
            start, replays = time.perf_counter(), [contestant.microseconds()]
            while len(replays) < REPLAYS and time.perf_counter() - start < LONGEST_TURN_SECONDS:
                replays.append(contestant.microseconds())
            times.append(statistics.median(replays))
            pause = min(PAUSE_PER_SECOND * (time.perf_counter() - start), LONGEST_PAUSE_SECONDS)
    return rounds


def _between_events(enqueue: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    enqueue()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def _flush() -> None:
    scratch = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    for value in range(FLUSH_PASSES):
        scratch.fill_(value)
