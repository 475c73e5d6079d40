"""Running under `accelerate launch` or `torchrun`: process 0 runs the command, and the others help it to train.

The processes take `cuda:0`, `cuda:1` and so on, or count from `engine.device = "cuda:N"`. Without a GPU they use the
CPU.

The launcher's options have these effects:

- `--multi_gpu`, `--use_fsdp`: DDP or FSDP, on CPUs too. For torchrun, set `ACCELERATE_USE_FSDP=true`. `--cpu` starts
  one process.
- `--num_cpu_threads_per_process`: 1 unless you set it or `OMP_NUM_THREADS`. It also binds a sampler on the CPU.
- `--mixed_precision`, `--dynamo_backend`, `--gradient_accumulation_steps`, `--fsdp_*`: ignored. Use `engine.dtype`,
  `train.batch_rows` and `train.gradient_checkpointing`.
- DeepSpeed, Megatron-LM, a `parallelism_config`, `--fsdp_offload_params true`: refused.

`mpirun` is not supported, and the Python API refuses to train under a launcher.

For several machines, add `--num_machines`, `--machine_rank`, `--main_process_ip` and `--main_process_port` on each.
Only the first needs the data and the run folder. All need the same packages and model, and they stop if their weights
differ. Whoever can reach their ports can run code in them, as in any `torch.distributed` job, so use a trusted network.

Failures end like this:

- If a process fails or is killed, the launcher stops the others, names that process, and exits with status 1.
- After Ctrl-C or SIGTERM, or if the launcher is killed, process 0 finishes its step and closes its engine and
  environments. A launcher kills what is left after 30 seconds.
- If the processes do not meet within 10 minutes, or a collective stalls for 30, that is an error.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from agentr.errors import AgentRError, UsageError
from agentr.training.distributed.rank import NUMBERS, among_several, read_rank_info

if TYPE_CHECKING:
    from agentr.training.distributed.group import Group

log = logging.getLogger(__name__)

_NAMES = {*NUMBERS, "MASTER_ADDR", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"}
_PREFIXES = ("ACCELERATE_", "FSDP_", "TORCHELASTIC_")
_group: "Group | None" = None


def _join(trains: bool) -> "Group | None":
    """Join the launcher's group, and remove its variables: vLLM, Ray or transformers would act on them too."""
    group = None
    info = trains and read_rank_info(os.environ)
    if info:
        from agentr.training.distributed.group import Group

        group = Group(info)
    elif among_several(os.environ):
        log.warning("This command trains nothing, so each process that the launcher started runs it by itself.")
    if "LOCAL_RANK" in os.environ:
        for name in [name for name in os.environ if name in _NAMES or name.startswith(_PREFIXES)]:
            del os.environ[name]
    elif {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys():
        log.warning(
            "accelerate gave this process no rank, so it trains alone. For several processes, launch with "
            "--multi_gpu or --use_fsdp, on CPUs too."
        )
    return group


@contextmanager
def launched(trains: bool) -> Iterator[None]:
    """Run a block that trains in process 0 alone. The others serve its trainers, and exit here when it ends."""
    global _group
    _group = group = _join(trains)
    if group is None:
        yield
        return
    if group.info.rank:
        logging.getLogger("agentr").setLevel(logging.ERROR)  # process 0 says it all
        try:
            group.follow()
        except AgentRError as error:
            raise AgentRError(f"Process {group.info.rank} stops: {error}") from error
        sys.exit(0)
    _stop_once_and_with(group.info.launcher)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that the launcher lets this process say why it ends
        with suppress(RuntimeError):  # the store has gone with the launcher
            group.end()


def _stop_once_and_with(launcher: int | None) -> None:
    """Heed only the first SIGTERM, and send one when the launcher ends."""
    terminate = signal.getsignal(signal.SIGTERM)

    def terminate_once(number: int, frame: Any) -> None:
        # A scheduler and the launcher may each send one, and the second would cut the clearing up short.
        signal.signal(signal.SIGTERM, lambda *_: None)
        if not callable(terminate):
            raise KeyboardInterrupt
        terminate(number, frame)

    def stop_after_launcher() -> None:
        import psutil

        with suppress(psutil.NoSuchProcess):
            psutil.Process(launcher).wait()
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, terminate_once)
    if launcher is not None:
        threading.Thread(target=stop_after_launcher, daemon=True).start()


def current_group() -> "Group | None":
    """Return the processes that train together, if there are several."""
    if _group is None and among_several(os.environ):
        raise UsageError(
            "Only the command line trains on several processes: accelerate launch ... -m agentr COMMAND. Start a "
            "Python script without a launcher."
        )
    return _group
