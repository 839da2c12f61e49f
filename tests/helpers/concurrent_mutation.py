"""A second thread that changes shared state in the middle of a call."""

import collections
import contextlib
import random
import threading

import numpy
import torch

from spotweld import pipeline


class Server:
    total = 0

    def __init__(self):
        self.jobs, self.count = collections.deque(), 0
        self.weight, self.statistics = torch.ones(2), torch.zeros(())
        self.request_semaphore, self.response_semaphore = (
            threading.Semaphore(0),
            threading.Semaphore(0),
        )

    @torch.compiler.disable
    def yield_to_other_thread(self):
        self.request_semaphore.release()
        self.response_semaphore.acquire()


@contextlib.contextmanager
def mutate_concurrently():
    """Yields a `Server`, and on exit asserts that no mutation by the other thread was undone."""
    server, generator, samples, stop = Server(), torch.Generator(), [], threading.Event()

    def sample_generators():
        tensors = torch.rand(1).item(), torch.rand(1, generator=generator).item()
        return random.random(), numpy.random.rand(), *tensors

    def mutate_on_request():
        while server.request_semaphore.acquire() and not stop.is_set():
            server.jobs.append("other thread")
            server.count, Server.total = server.count + 1, Server.total + 1
            server.statistics.add_(1)
            samples.append(sample_generators())
            server.response_semaphore.release()

    server.generator, Server.total = generator, 0
    thread = threading.Thread(target=mutate_on_request)
    thread.start()
    try:
        yield server
    finally:
        stop.set()
        server.request_semaphore.release()
        thread.join()
    assert samples and list(server.jobs) == ["other thread"] * len(samples)
    assert server.count == Server.total == server.statistics == len(samples)
    assert all(
        len(set(values)) == len(values)
        for values in zip(*samples, sample_generators(), strict=True)
    )


def mutate_during_compile(monkeypatch, server):
    """Makes the other thread mutate `server` in the middle of each compilation."""
    compile_graph = pipeline.compile_graph

    def compile_after_mutation(*args, **kwargs):
        server.yield_to_other_thread()
        return compile_graph(*args, **kwargs)

    monkeypatch.setattr(pipeline, "compile_graph", compile_after_mutation)
