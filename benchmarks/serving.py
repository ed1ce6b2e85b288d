"""`mode=serve` with mixed lengths and random arrivals, beside `mode=sample` on a full batch."""

import argparse
import asyncio
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import common

MEAN_TOKENS = 48
COMMAND = [sys.executable, "-m", "bd3lm", "sampling.var_length=false"]


class Timing(NamedTuple):
    sent: float
    first: float
    last: float
    tokens: int


def workload(count: int, mean_tokens: int) -> list[dict[str, Any]]:
    """Prompts have 4 to 60 words, and answers from a third to five thirds of the mean."""
    rng = np.random.default_rng(0)
    prompts = (" ".join(map(str, rng.integers(1000, size=n))) for n in rng.integers(4, 61, count))
    lengths = rng.permutation(np.linspace(mean_tokens / 3, mean_tokens * 5 / 3, count).round().astype(int))
    return [{"prompt": text, "max_tokens": int(n)} for text, n in zip(prompts, lengths, strict=True)]


def batched_speed(options: list[str], requests: list[dict[str, Any]], scratch: Path) -> float:
    """The same prompts and as many tokens, with every answer of the same length and nothing to wait for."""
    (scratch / "prompts.txt").write_text("".join(f"{each['prompt']}\n" for each in requests))
    folder = Path(tempfile.mkdtemp(dir=scratch))
    asked = (
        f"sampling.prompts_file={scratch}/prompts.txt",
        "sampling.num_samples=1",
        "sampling.entropy_threshold=0",
    )
    command = [*COMMAND, "mode=sample", *options, *asked, f"sampling.max_new_tokens={MEAN_TOKENS}"]
    subprocess.run([*command, f"hydra.run.dir={folder}"], check=True, stdout=subprocess.DEVNULL)
    return float(json.loads((folder / "metrics.json").read_text())["tokens_per_second"])


async def ask(port: int, body: dict[str, Any], delay: float) -> Timing:
    """Stream one answer. The client shares the cores with the server, so it does as little as it can."""
    await asyncio.sleep(delay)
    sent, text = (
        time.perf_counter(),
        json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}),
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    writer.write(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
    await reader.readuntil(b"data: ")
    first, rest = time.perf_counter(), await reader.read()
    writer.close()
    return Timing(sent, first, time.perf_counter(), int(re.findall(rb'"completion_tokens": (\d+)', rest)[-1]))


def under_load(port: int, requests: list[dict[str, Any]], per_second: float) -> list[Timing]:
    delays = np.random.default_rng(0).exponential(1 / per_second, len(requests)).cumsum()

    async def run() -> list[Timing]:
        return await asyncio.gather(*(ask(port, *each) for each in zip(requests, delays, strict=True)))

    return asyncio.run(run())


def memory(port: int) -> float:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        return float(re.findall(r"\nprocess_resident_memory_bytes (\S+)", response.read().decode())[0]) / 1e6


def measure(port: int, options: list[str], count: int, rounds: int, scratch: Path) -> None:
    requests, ratios = workload(count, MEAN_TOKENS), []
    for _ in range(rounds):
        peer = batched_speed(options, requests, scratch)
        timings = under_load(port, requests, 1.5 * peer / MEAN_TOKENS)
        seconds = max(each.last for each in timings) - min(each.sent for each in timings)
        ratios.append((speed := sum(each.tokens for each in timings) / seconds) / peer)
        print(f"mode=sample {peer:.0f} tokens/s, the server {speed:.0f}: {ratios[-1]:.2f}", flush=True)
    print(f"The server has {statistics.median(ratios):.2f} of the batched throughput.")
    timings = under_load(port, requests[: count // 3], 0.5 * peer / MEAN_TOKENS)
    median, high = np.percentile([1000 * (each.first - each.sent) for each in timings], [50, 95])
    print(
        f"At half that load the first token takes {median:.0f} ms, and {high:.0f} ms at the 95th percentile."
    )
    sizes = [memory(port)]
    for _ in range(10):
        under_load(port, workload(100, 6), 1000)
        sizes.append(memory(port))
    print(
        f"Memory: {sizes[0]:.0f} MB, and after each 100 more short requests", *(f"{x:.0f}" for x in sizes[1:])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=common.SIZES, default="tiny", help="of a model with random weights")
    parser.add_argument("--requests", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("overrides", nargs="*", help="for both modes, such as sampling.batch_size=32")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        common.our_model(arguments.size, block_size=4, length=256).save(Path(folder, "model"))
        options = [f"checkpoint={folder}/model", *arguments.overrides]
        command = [*COMMAND, "mode=serve", *options, "serve.port=0", f"hydra.run.dir={folder}/serve"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                found = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in server.stdout or ())
                port = int(next(filter(None, found))[1])
                measure(port, options, arguments.requests, arguments.rounds, Path(folder))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
