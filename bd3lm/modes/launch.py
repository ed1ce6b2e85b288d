"""Runs a job in this process, or in one process a device.

We start the ranks ourselves, from the finished config. Lightning would start the command line
again, and with it a whole sweep.
"""

import contextlib
import importlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from bd3lm.errors import STOP_SIGNALS, Interrupted, UserError, check_choice, check_int
from bd3lm.evaluation.runs import claim
from bd3lm.modes.job import MODES, Job
from bd3lm.terminal import say, show_logs

log = logging.getLogger(__name__)

_ONE_PROCESS = ("prepare", "report")


def launch(job: Job) -> None:
    check_choice("mode", job.mode, MODES)
    if job.mode not in _ONE_PROCESS and _adopt_cluster():
        _join(job)
        from bd3lm import ranks

        job = replace(job, folder=ranks.gather(job.folder)[0])  # Each rank's Hydra read its own clock.
        if ranks.rank():
            with show_logs(logging.ERROR):
                return _run(job)
    with claim(job.folder, job.mode, job.config), show_logs(logging.INFO):
        job.check()
        devices = [] if job.mode in _ONE_PROCESS or "RANK" in os.environ else _local_devices(job)
        if len(devices) > 1:
            _spawn(job, devices)
        else:
            _run(job)
    with contextlib.suppress(ValueError):
        job = replace(job, folder=job.folder.relative_to(Path.cwd()))
    say(f"Run folder: {job.folder}", "bold")
    return None


def _run(job: Job) -> None:
    job.check()
    importlib.import_module(f"bd3lm.modes.{job.mode}").run(job)


def _local_devices(job: Job) -> list[int]:
    """The devices of `trainer.devices`. With just one, it becomes the current device."""
    import torch

    from bd3lm.models.devices import resolve_device

    setting, on_gpu = (job["trainer.devices"], resolve_device(job["trainer.accelerator"]).type == "cuda")
    if job["trainer.num_nodes"] != 1:
        raise UserError("trainer.num_nodes above 1 needs srun or torchrun to start one process a device.")
    present = torch.cuda.device_count() if on_gpu else 1
    count = present if setting in ("auto", -1) else setting
    if not isinstance(count, list):
        check_int("trainer.devices", count, 1, 1024)
    devices = count if isinstance(count, list) else list(range(count))
    if not devices or (on_gpu and not set(devices) <= set(range(present))):
        raise UserError(f"trainer.devices={setting}, but this machine has {present}.")
    if on_gpu and len(devices) == 1:
        torch.cuda.set_device(devices[0])
    return devices


def _adopt_cluster() -> bool:
    """Whether torchrun or srun started several ranks. Slurm's variables are translated to torchrun's."""
    env = os.environ
    # Only a step has these. A batch script or a shell in an allocation is one process.
    if "RANK" not in env and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        from lightning.fabric.plugins.environments import SLURMEnvironment

        slurm, tasks = SLURMEnvironment(auto_requeue=False), int(env["SLURM_STEP_NUM_TASKS"])
        env.update(
            MASTER_ADDR=slurm.main_address,
            MASTER_PORT=str(slurm.main_port),
            WORLD_SIZE=str(tasks),
            LOCAL_WORLD_SIZE=str(tasks // int(env["SLURM_STEP_NUM_NODES"])),
            RANK=env["SLURM_PROCID"],
            LOCAL_RANK=env["SLURM_LOCALID"],
            GROUP_RANK=env["SLURM_NODEID"],
        )
    return "RANK" in env and int(env.get("WORLD_SIZE", 1)) > 1


def _join(job: Job) -> None:
    import torch

    from bd3lm.models.devices import resolve_device

    on_gpu = resolve_device(job["trainer.accelerator"]).type == "cuda"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if not torch.distributed.is_initialized():
        # Long, because ranks wait for each other through tokenizing and uneven sampling.
        torch.distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timedelta(hours=2)
        )


def _spawn(job: Job, devices: list[int]) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    count = len(devices)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    env = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1)), **os.environ}
    env.update(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
        GROUP_RANK="0",
    )
    if devices != list(range(count)):
        env["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[d] if visible else str(d) for d in devices)
    # The ranks import this very package, and nothing from the folder where the user stands.
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import _serve; _serve(sys.argv[1])"
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        Path(scratch, "job.json").write_text(json.dumps([job.config, job.chosen, str(job.folder)]))
        children = []
        for rank in map(str, range(count)):
            child = subprocess.Popen(
                [sys.executable, "-c", start, scratch],
                env=env | {"RANK": rank, "LOCAL_RANK": rank},
                stdin=subprocess.PIPE,
                start_new_session=True,  # So Ctrl-C arrives once, through us.
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)

        def forward(number: int, frame: object) -> None:
            for child in children:
                child.send_signal(number)

        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, forward))
        while None in (codes := [child.poll() for child in children]) and not any(codes):
            time.sleep(0.05)
        if notes := sorted(Path(scratch).glob("*.ended"), key=os.path.getmtime):
            number, message = json.loads(notes[0].read_text())
            raise Interrupted(number, message) if number else UserError(message)
        if code := next(filter(None, codes), 0):
            if -code in STOP_SIGNALS:
                raise Interrupted(-code, "Stopped by a signal.")
            raise UserError(f"Rank {codes.index(code)} ended with status {code}.")


def _serve(scratch: str) -> None:
    """One spawned rank."""

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    config, chosen, folder = json.loads(Path(scratch, "job.json").read_text())
    job, rank, status = Job(config, chosen, Path(folder)), os.environ["RANK"], 0
    try:
        with show_logs(logging.INFO if rank == "0" else logging.ERROR):
            _join(job)
            _run(job)
    except (UserError, Interrupted) as error:
        note = Path(scratch, rank)
        note.write_text(json.dumps(error.args if isinstance(error, Interrupted) else [0, str(error)]))
        note.rename(note.with_suffix(".ended"))
        status = 1
    sys.stdout.flush()
    os._exit(status)  # gloo's threads can abort an orderly exit once a peer has gone.
