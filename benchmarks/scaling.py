"""Time a token out to ten times the context, and training memory against length."""

import argparse
import itertools

import torch

from bd3lm import BD3LMSampler
from bd3lm.models.devices import resolve_device, resolve_dtype
from benchmarks import common

CONTEXT = 1024


def time_by_context(device: torch.device) -> None:
    model = common.our_model("tiny", 4).place(device, resolve_dtype("auto", device)).eval()
    updates = BD3LMSampler(length=10 * CONTEXT).stream(model, seed=0)
    marks = [common.now(device)]
    marks += [common.now(device) for block, _ in enumerate(updates, start=1) if block % (CONTEXT // 4) == 0]
    print(f"Milliseconds a token in each {CONTEXT} tokens (tiny, block 4, batch 1):")
    print(
        " ".join(f"{(end - start) / CONTEXT * 1e3:.2f}" for start, end in itertools.pairwise(marks)),
        flush=True,
    )


def memory_by_length(device: torch.device) -> None:
    lengths = (1024, 2048, 4096, 8192)
    peaks = [
        common.in_fresh_process(__spec__.name, "--device", device, "--length", length)[0]
        for length in lengths
    ]
    print("Peak MB of training (tiny, block 16, one row), and MB for each further 1024 tokens:")
    print(f"{lengths[0]:6} {peaks[0]:8,.0f}")
    for (short, low), (long, high) in itertools.pairwise(zip(lengths, peaks, strict=True)):
        print(f"{long:6} {high:8,.0f} {(high - low) / (long - short) * 1024:6,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--length", type=int, help="print the peak memory of training at this length")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    if arguments.length:
        common.train_steps(common.our_model("tiny", 16, arguments.length), device, 2)
        print(common.peak_megabytes(device))
    else:
        time_by_context(device)
        memory_by_length(device)


if __name__ == "__main__":
    main()
