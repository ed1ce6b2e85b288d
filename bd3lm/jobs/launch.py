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
from pathlib import Path
from types import ModuleType

from bd3lm.errors import STOP_SIGNALS, Diverged, Interrupted, UnknownSetting, UserError, not_one_of
from bd3lm.evaluation.runs import TRAINING_MODES
from bd3lm.jobs import keys
from bd3lm.jobs.checkpoint_glob import for_each_checkpoint
from bd3lm.jobs.job import Job
from bd3lm.jobs.resume import take_data_of_run
from bd3lm.jobs.run_folder import open_run_folder
from bd3lm.memory import explaining_shortage
from bd3lm.terminal import on_stderr, say, show_logs

log = logging.getLogger(__name__)

_MODES = (
    "train",
    "rl",
    "sample",
    "eval",
    "embed",
    "tradeoff",
    "chat",
    "serve",
    "export",
    "prepare",
    "report",
)
_ONE_PROCESS = ("export", "prepare", "report")
_ONE_DEVICE = ("chat", "serve")  # They use this process's input, or a port.
_RANK_ERRORS = (Interrupted, Diverged, UserError)  # What a spawned rank can report.
# The keys that decide how much memory a mode takes.
_SIZES = {
    "train": "loader.batch_size, loader.eval_batch_size, model.length, model.hidden_size or model.n_blocks",
    "rl": "loader.batch_size, rl.group_size or sampling.max_new_tokens",
    **dict.fromkeys(["sample", "tradeoff", "serve"], "sampling.batch_size, sampling.length or model.length"),
    **dict.fromkeys(["eval", "embed"], "loader.eval_batch_size or model.length"),
}


def launch(job: Job) -> None:
    with on_stderr(job.mode == "chat"):  # Its standard output has the answers alone.
        _launch(job)


def _launch(job: Job) -> None:
    if job.mode not in _MODES:
        raise not_one_of("mode", job.mode, _MODES)
    leads = True
    if job.mode not in _ONE_PROCESS and _adopt_cluster():
        _join(job)
        from bd3lm import ranks

        job = replace(job, folder=ranks.gather(job.folder)[0])  # Each rank's Hydra read its own clock.
        leads = ranks.rank() == 0
    jobs = [job] if job.mode in ("prepare", "report") else for_each_checkpoint(job)
    finished, failures = [], []
    for each in jobs:
        if leads and len(jobs) > 1:
            say(f"checkpoint={each.config['checkpoint']}", "bold")
        try:
            _lead(each) if leads else _follow(each)
            finished.append(each)
        except UserError as error:
            if len(jobs) == 1:
                raise
            failures.append(f"{each.config['checkpoint']}: {error}")
    # A mode that has a `compare` joins the results of several checkpoints.
    if leads and len(finished) > 1 and (compare := getattr(_module_of(job), "compare", None)):
        with show_logs(logging.INFO):
            compare(job.folder, finished)
    if failures:
        raise UserError(f"{len(failures)} of {len(jobs)} checkpoints failed. {failures[0]}")
    if leads:
        here = job.folder.is_relative_to(Path.cwd())
        say(f"Run folder: {job.folder.relative_to(Path.cwd()) if here else job.folder}", "bold")


def _module_of(job: Job) -> ModuleType:
    return importlib.import_module(f"bd3lm.modes.{job.mode}")


def _lead(job: Job) -> None:
    with open_run_folder(job.folder, job.mode, job.record(), job.hydra_files), show_logs(logging.INFO):
        devices = [] if job.mode in _ONE_PROCESS or "RANK" in os.environ else _local_devices(job)
        if len(devices) > 1 and job.mode not in _ONE_DEVICE:
            _spawn(job, devices)
        else:
            _run(job)


def _follow(job: Job) -> None:
    with show_logs(logging.ERROR):
        _run(job)


def _run(job: Job) -> None:
    if job.mode not in TRAINING_MODES and (job.value("then", object) or job.callbacks):
        raise UserError("then= and callbacks go with mode=train or mode=rl.")
    job.import_modules()
    take_data_of_run(job)
    try:
        with explaining_shortage(f"Lower {_SIZES.get(job.mode, 'model.length')}."):
            _module_of(job).main(job)
    except UnknownSetting as error:
        raise UserError(f"{error}{keys.hint(error.key)}") from None


def _local_devices(job: Job) -> list[int]:
    """Return the devices of `trainer.devices`. With just one, it becomes the current device."""
    import torch

    from bd3lm.models.devices import Hardware, resolve_device

    hardware = job.read(Hardware)
    setting, on_gpu = hardware.devices, resolve_device(hardware.accelerator).type == "cuda"
    if hardware.num_nodes != 1:
        raise UserError("trainer.num_nodes above 1 needs srun or torchrun to start one process a device.")
    present = torch.cuda.device_count() if on_gpu else 1
    count = present if setting in ("auto", -1) else setting
    devices = count if isinstance(count, list) else list(range(int(count)))
    if not devices or (on_gpu and not set(devices) <= set(range(present))):
        raise UserError(f"trainer.devices={setting}, but this machine has {present}.")
    if on_gpu and len(devices) == 1:
        torch.cuda.set_device(devices[0])
    return devices


def _join(job: Job) -> None:
    from bd3lm import ranks
    from bd3lm.models.devices import Hardware, resolve_device

    ranks.join(on_gpu=resolve_device(job.read(Hardware).accelerator).type == "cuda")


def _adopt_cluster() -> bool:
    """Return whether torchrun or srun started several ranks.

    Slurm's variables are translated to torchrun's.
    """
    env = os.environ
    # Only a step has these. A batch script or a shell in an allocation is one process.
    if "RANK" not in env and int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        from lightning.fabric.plugins.environments import SLURMEnvironment

        # Its constructor would insist on --ntasks-per-node.
        first_node = SLURMEnvironment.resolve_root_node_address(
            env.get("SLURM_STEP_NODELIST") or env["SLURM_NODELIST"]
        )
        env.setdefault("MASTER_ADDR", first_node)
        env.setdefault("MASTER_PORT", str(15000 + int(env["SLURM_JOB_ID"][-4:])))
        tasks = int(env["SLURM_STEP_NUM_TASKS"])
        env.update(
            WORLD_SIZE=str(tasks),
            LOCAL_WORLD_SIZE=str(tasks // int(env["SLURM_STEP_NUM_NODES"])),
            RANK=env["SLURM_PROCID"],
            LOCAL_RANK=env["SLURM_LOCALID"],
            GROUP_RANK=env["SLURM_NODEID"],
        )
    return "RANK" in env and int(env.get("WORLD_SIZE", 1)) > 1


def _spawn(job: Job, devices: list[int]) -> None:
    if job.callbacks:
        raise UserError(
            "Callback objects cannot reach other processes. Name them as +callbacks.<name>._target_."
        )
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
        Path(scratch, "job.json").write_text(
            json.dumps([job.config, job.overrides, job.explicit_keys, job.references, str(job.folder)])
        )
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
            kind, arguments = json.loads(notes[0].read_text())
            raise _RANK_ERRORS[kind](*arguments)
        if code := next(filter(None, codes), 0):
            if -code in STOP_SIGNALS:
                raise Interrupted(-code, "Stopped by a signal.")
            raise UserError(f"Rank {codes.index(code)} ended with status {code}.")


def _serve(scratch: str) -> None:
    """Run one spawned rank."""

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    config, overrides, explicit_keys, references, folder = json.loads(Path(scratch, "job.json").read_text())
    job, rank, status = Job(config, overrides, explicit_keys, references, Path(folder)), os.environ["RANK"], 0
    try:
        with show_logs(logging.INFO if rank == "0" else logging.ERROR):
            _join(job)
            _run(job)
    except (UserError, Interrupted) as error:
        note = Path(scratch, rank)
        kind = next(number for number, each in enumerate(_RANK_ERRORS) if isinstance(error, each))
        note.write_text(json.dumps([kind, error.args if isinstance(error, Interrupted) else [str(error)]]))
        note.rename(note.with_suffix(".ended"))
        status = 1
    sys.stdout.flush()
    os._exit(status)  # gloo's threads can abort an orderly exit once a peer has gone.
