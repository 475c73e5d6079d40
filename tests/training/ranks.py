"""Processes with a launcher's variables, on loopback. They are forked from one that has imported torch already."""

import multiprocessing
import os
import socket
import sys
from contextlib import contextmanager
from functools import partial

import click
import torch
from torch.distributed import TCPStore

from agentr.cli.main import main

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "agentr.training.distributed.group", "tests.training.test_processes"])
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
PATIENCE = 240


def _run(variables, output, work, prepare):
    os.environ.update(variables)
    torch.set_num_threads(1)
    for number, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(output.with_suffix(suffix), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    if prepare:
        prepare(int(variables["RANK"]))
    if callable(work):  # in place of a command, with all that surrounds one
        main.add_command(click.Command("train", callback=work))
        work = ["train"]
    main([str(argument) for argument in work])


class Ranks:
    def __init__(self, folder, processes):
        self.folder, self.processes = folder, processes

    def statuses(self):
        for process in self.processes:
            process.join(PATIENCE)
        return [process.exitcode for process in self.processes]

    def text(self, rank=0, stream="err"):
        return (self.folder / f"rank-{rank}.{stream}").read_text()

    def succeed(self):
        size = len(self.processes)
        assert self.statuses() == [0] * size, "\n".join(map(self.text, range(size)))


@contextmanager
def ranks(folder, work, size=2, *, fsdp=False, prepare=None):
    """`work` is a command's arguments, or a function. Unlike a launcher, this ends no process when another fails."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    common |= {"TORCHELASTIC_USE_AGENT_STORE": True, "ACCELERATE_USE_FSDP": fsdp, **LOOPBACK}
    processes = []
    try:
        for rank in range(size):
            variables = {name: str(value) for name, value in (common | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            process = _FORKS.Process(target=partial(_run, variables, folder / f"rank-{rank}", work, prepare))
            process.start()
            processes.append(process)
        yield Ranks(folder, processes)
    finally:
        for process in processes:
            process.kill()
            process.join()
        del store
