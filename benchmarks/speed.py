"""Our tokens a second over those of transformers' GPT-2 of the same size: interleaved, with medians."""

import argparse
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch

from bd3lm import BD3LMSampler
from bd3lm.models.devices import resolve_device, resolve_dtype
from benchmarks import common


class Work(NamedTuple):
    name: str
    size: str
    block_size: int
    rows: int
    new_tokens: int | None  # None for a training step.
    target: float


WORK = (
    Work("Sampling, small, block 4, batch 1", "small", 4, 1, 256, 1.2),
    Work("Sampling, small, block 16, batch 1", "small", 16, 1, 256, 1.0),
    Work("Sampling, small, block 4, batch 16", "small", 4, 16, 64, 1.2),
    Work("Training, tiny, block 16", "tiny", 16, 1, None, 1.2),
    Work("Training, small, block 16", "small", 16, 1, None, 0.8),
)
LENGTH = 1024


def our_sampling(work: Work, device: torch.device) -> Callable[[], object]:
    model = common.our_model(work.size, work.block_size).place(device, resolve_dtype("auto", device)).eval()
    sampler = BD3LMSampler(p_nucleus=0.9, max_new_tokens=work.new_tokens, batch_size=work.rows)

    def run() -> None:
        samples = sampler.generate(model, num_samples=work.rows, seed=0)
        assert {len(sample.token_ids) for sample in samples} == {work.new_tokens}

    return run


def peer(work: Work, device: torch.device) -> Callable[[], object]:
    model, dtype = common.peer_model(work.size).to(device), resolve_dtype("auto", device)
    if work.new_tokens is not None:
        start = torch.zeros(work.rows, 1, dtype=torch.long, device=device)
        options = {"do_sample": True, "top_p": 0.9, "top_k": 0, "use_cache": True, "eos_token_id": None}
        model.to(dtype).eval()

        def sample() -> None:
            assert (
                model.generate(start, max_new_tokens=work.new_tokens, **options).shape[1]
                == 1 + work.new_tokens
            )

        return sample
    optimizer = torch.optim.AdamW(model.train().parameters(), 3e-4, weight_decay=0, fused=True)
    tokens = torch.randint(common.VOCABULARY, (work.rows, LENGTH), device=device)

    def step() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def race(work: Work, device: torch.device, repeats: int) -> tuple[float, float]:
    """Our median seconds, and the peer's. Each side's first round is left out."""
    theirs, peer_times = peer(work, device), []

    def peer_round() -> None:
        peer_times.append(common.seconds(theirs, device))

    if work.new_tokens is None:
        model = common.our_model(work.size, work.block_size)
        our_times = common.train_steps(model, device, 2 + 2 * repeats, work.rows, between=peer_round)
    else:
        ours, our_times = our_sampling(work, device), []
        for _ in range(1 + repeats):
            our_times.append(common.seconds(ours, device))
            peer_round()
    return median(our_times[1:]), median(peer_times[1:])


def run_alone(work: Work, side: str, device: torch.device) -> None:
    if side == "peer":
        run = peer(work, device)
        for _ in range(1 if work.new_tokens else 2):
            run()
    elif work.new_tokens is None:
        common.train_steps(common.our_model(work.size, work.block_size), device, 2, work.rows)
    else:
        our_sampling(work, device)()


def demands(work: Work, bytes_each: int) -> tuple[float, float]:
    """The FLOPs that we cannot do without, and the bytes of weights and optimiser state that must move."""
    width, layers, _, _ = common.SIZES[work.size]
    size, layer, head = work.block_size, 12 * width**2, width * common.VOCABULARY
    if work.new_tokens is None:
        masked = (size + 1) / (2 * size)
        weights = (2 * layers - 2) * layer + 4 * width**2 + masked * (10 * width**2 + head)
        attention = (2 * layers - 1) * LENGTH * width
        # Three reads for the passes, and for the gradient, clipping, AdamW and EMA 1 + 3 + 7 + 3.
        return 6 * (weights + attention) * LENGTH * work.rows, 17 * 4 * (layers * layer + 2 * head)
    passes = -(-(work.new_tokens + 1) // size) * size - 1
    per_pass = (size + 1) * ((layers - 1) * layer + 3 * width**2) + 9 * width**2 + head
    return 2 * per_pass * passes * work.rows, passes * (layers * layer + head) * bytes_each


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--repeats", type=int, default=3, help="of sampling; training steps get twice as many and one"
    )
    parser.add_argument(
        "--rows", type=int, nargs="+", default=range(len(WORK)), help="which rows of the table"
    )
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--alone", choices=("ours", "peer"), help="print one side's peak memory")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    if arguments.alone:
        run_alone(WORK[arguments.rows[0]], arguments.alone, device)
        print(common.peak_megabytes(device))
        return
    flops, bandwidth = common.machine_speeds(device)
    print(f"{common.describe(device)}: {flops / 1e9:,.0f} GFLOP/s, {bandwidth / 1e9:,.0f} GB/s\n")
    print(
        "| Work | Ours, tokens/s | GPT-2 | Ratio | Target "
        "| Of matrix speed | Of memory speed | Peak MB, ours / GPT-2 |"
    )
    print("|---" * 8 + "|")
    for row in arguments.rows:
        work = WORK[row]
        ours, theirs = race(work, device, arguments.repeats)
        tokens = work.rows * (work.new_tokens or LENGTH - 1)
        arithmetic, traffic = demands(work, resolve_dtype("auto", device).itemsize)
        sides = () if arguments.no_memory else ("ours", "peer")
        peaks = [
            common.in_fresh_process(__spec__.name, "--device", device, "--rows", row, "--alone", side)[0]
            for side in sides
        ]
        print(
            f"| {work.name} | {tokens / ours:,.0f} | {tokens / theirs:,.0f} | "
            f"{theirs / ours:.2f} | {work.target} "
            f"| {arithmetic / ours / flops:.0%} | {traffic / ours / bandwidth:.0%} "
            f"| {' / '.join(f'{peak:,.0f}' for peak in peaks)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
