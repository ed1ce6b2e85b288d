"""Where a GPU spends its time, kernel by kernel."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import common
from benchmarks.gpu_check.jobs import Job

_LAUNCHES = "cudaLaunchKernel", "cuLaunchKernel", "cudaGraphLaunch", "cudaMemcpy", "cudaMemset"


@contextlib.contextmanager
def recording(job: Job, title: str, repeats: int) -> Iterator[dict[str, Any]]:
    """Record the kernels of a `with` block, in microseconds for each of its `repeats`.

    Kernels may overlap. Each is charged the time from the end of the one before it, or from its own start.
    """
    totals: dict[str, Any] = {}
    with profile(activities=[ProfilerActivity.CUDA]) as profiler, common.Stopwatch(job.device) as stopwatch:
        yield totals
    events = profiler.events()
    on_device = sorted(
        (x.time_range.end, x.time_range.start, x.name) for x in events if x.device_type == DeviceType.CUDA
    )
    times, calls, last_end = Counter[str](), Counter[str](), 0.0
    for end, start, name in on_device:
        times[name] += end - max(start, last_end)
        calls[name], last_end = calls[name] + 1, end
    totals |= {
        "microseconds": 1e6 * stopwatch.seconds / repeats,
        "busy": times.total() / repeats,
        "kernels": sum(not name.startswith(("Memcpy", "Memset")) for *_, name in on_device) / repeats,
        "launches": sum(event.name.startswith(_LAUNCHES) for event in events) / repeats,
    }
    kernels = [(name, calls[name] / repeats, time / repeats) for name, time in times.most_common()]
    if not (totals["kernels"] and totals["launches"]):
        raise RuntimeError("The profiler saw no kernel or no launch. CUPTI may be missing.")
    job.record(title, profile=totals, by_kernel=kernels)
