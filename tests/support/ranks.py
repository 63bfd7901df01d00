"""A process group that outlives its test cases, since starting one costs more than most of them."""

import math
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing import connection

import pytest
import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

HANG_SECONDS = 600
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
WORLD_SIZES = {"cpu": 2, "cuda": 1}
SLOW_IMPORTS = ["pytest", "torch._dynamo", "torch.distributed.fsdp"]  # Made once for all CPU ranks.

_grids = {}


def _serve(pipe, device, rank, size, folder):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{folder}/rendezvous", rank=rank, world_size=size)
    mesh = init_device_mesh(device, (size,))
    while True:
        case, arguments = pipe.recv()
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            case(mesh, *arguments)
            pipe.send(None)
        except BaseException:  # pytest's own failures are not Exceptions.
            pipe.send(f"on rank {rank}: {traceback.format_exc()}")


class Ranks:
    """Gloo ranks on the CPU, two unless told otherwise, or one NCCL rank on the GPU."""

    def __init__(self, device, cpu_ranks=WORLD_SIZES["cpu"]):
        self.device, self.size = device, cpu_ranks if device == "cpu" else WORLD_SIZES[device]
        self.processes, self.pipes = [], []

    def start(self):
        context = multiprocessing.get_context("forkserver" if self.device == "cpu" else "spawn")
        context.set_forkserver_preload(SLOW_IMPORTS)
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = theirs, self.device, rank, self.size, self.folder.name
            process = context.Process(target=_serve, args=arguments)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def run(self, case, *arguments):
        """Calls `case(mesh, *arguments)` on every rank. A failure may strand a peer, so it ends the group."""
        if not self.processes:
            self.start()
        for pipe in self.pipes:
            pipe.send((case, arguments))
        if failure := self._first_failure():
            self.stop()
            pytest.fail(failure, pytrace=False)

    def _first_failure(self):
        waiting = list(self.pipes)
        while waiting:
            ready = connection.wait(waiting, HANG_SECONDS)
            if not ready:
                return "the ranks hang"
            waiting.remove(ready[0])
            try:
                if failure := ready[0].recv():
                    return failure
            except EOFError:
                return "a rank died"
        return None


def grid(mesh, names):
    """The same ranks on two axes: 2 by 2, or 1 by 1."""
    if names not in _grids:
        side = math.isqrt(mesh.size())
        _grids[names] = init_device_mesh(mesh.device_type, (side, side), mesh_dim_names=names)
    return _grids[names]
