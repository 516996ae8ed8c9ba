"""Seeded programs that keep PyTorch's rules, on four streams and with graphs, in little memory."""

import contextlib
import random

import rig
import torch
from rig import MEMORY, MIB, expect, program
from tensors import empty, fill, full
from torch.cuda import CUDAGraph, ExternalStream, Stream, current_stream, stream

STEPS = 300


class Walk:
    """Each tensor is kept with its byte and its stream, and each read lands in `results`."""

    def __init__(self, seed, streams, capturing):
        self.random, self.streams, self.capturing = random.Random(seed), streams, capturing
        self.live, self.graphs, self.results, self.right = [], [], empty(STEPS), {}
        self.spare = empty(1)
        torch.cuda.synchronize()

    def size(self):
        return int(2 ** self.random.uniform(8, 26.3))

    def hold(self, _):
        rig.hold(self.random.choice(self.streams).cuda_stream, until_awaited=True)

    def empty_cache(self, _):
        torch.cuda.empty_cache()

    def allocate_and_read(self, step):
        with stream(home := self.random.choice(self.streams)):
            self.live.append((full(self.size(), step % 200), step % 200, home))
        self.random.shuffle(self.live)
        source, self.right[step], home = self.live.pop() if len(self.live) > 4 else self.live[-1]
        (reader := self.random.choice(self.streams)).wait_stream(home)
        with stream(reader):
            self.results[step : step + 1].copy_(source[self.random.randrange(len(source)) :][:1])
        if self.random.random() < 0.5:
            source.record_stream(reader)
        else:
            del source
            home.wait_stream(reader)

    def capture(self, _):
        source, byte, home = self.random.choice(self.live)
        pool = self.random.choice([None] + [it[0].pool() for it in self.graphs])
        with stream(self.capturing):
            (graph := CUDAGraph()).capture_begin(pool)
            try:
                # PyTorch warns of an empty graph, which running out would leave.
                fill(self.spare, 0)
                result = full(self.size(), 0xDD)[:1].copy_(source[:1]).clone()
                del self.live[3:]
            finally:
                graph.capture_end()
        self.graphs.append((graph, result, source, byte, home))
        self.random.shuffle(self.graphs)
        del self.graphs[3:]

    def replay(self, step):
        graph, result, source, self.right[step], home = self.random.choice(self.graphs)
        current_stream().wait_stream(home)
        graph.replay()
        self.results[step : step + 1].copy_(result)
        source.record_stream(current_stream())

    def run(self):
        moves = [self.allocate_and_read, self.hold, self.empty_cache, self.capture, self.replay]
        for step in range(STEPS):
            weights = [75, 6, 1, 6 * bool(self.live), 12 * bool(self.graphs)]
            # Whether a tensor fits depends on each allocator's fragments, most of all in a capture.
            with contextlib.suppress(torch.OutOfMemoryError):
                self.random.choices(moves, weights)[0](step)
        torch.cuda.synchronize()
        results = self.results.tolist()
        expect("most steps read", len(self.right) > STEPS * 3 // 4, True)
        expect("wrong reads", [it for it, byte in self.right.items() if results[it] != byte], [])


@program()
def streams_graphs_and_shortages():
    streams = [current_stream(), Stream(), Stream(), ExternalStream(rig.create_stream())]
    rig.create("cudaMalloc", MEMORY - 420 * MIB)
    for seed in range(8):
        Walk(seed, streams, Stream()).run()
    expect("memory was short", torch.cuda.memory_stats()["num_alloc_retries"] > 0, True)
