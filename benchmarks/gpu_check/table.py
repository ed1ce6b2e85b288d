"""Turns the results of `make gpu-check` into the tables of docs/speed.md."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import results
from benchmarks.gpu_check.results import OUR_AR, PEER

Lines = list[dict[str, Any]]
START, END = "<!-- gpu-check -->", "<!-- /gpu-check -->"
# Dense bf16, by NVIDIA's data sheets for the SXM boards.
PEAK_FLOPS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}
# A kernel is of the first kind that its name matches.
KINDS = {
    "Attention": "triton_tem_|fmha|flash|^_attend|^_join",
    "Matrix products": "gemm|nvjet|cutlass|gemv|splitK|^_project_qkv|^_expand|^_add_update",
    "Sorting and drawing": "^_search|^_pick|[sS]ort",
    "Compiled elementwise work": "^triton_",
    "Other kernels": "",
}


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """A table without rows is left out."""
    top, *body = ["| " + " | ".join(row) + " |" for row in (list(header), *rows)]
    return "\n".join([top, "|---" * (top.count(" | ") + 1) + "|", *body]) if body else ""


def _share(part: float, whole: float | None) -> str:
    return f"{part / whole:.0%}" if whole else ""


def training(lines: Lines, peak: float | None) -> str:
    runs = [(line["title"], line["training"]) for line in lines if "training" in line]
    rows = [
        [
            title,
            f"{x['tokens_per_second']:,.0f}",
            f"{x['flops'] / 1e12:.0f}",
            _share(x["flops"], peak),
            f"{x['megabytes'] / 1e3:.1f}",
        ]
        for title, x in sorted(runs, key=lambda run: run[0])
    ]
    for flops in (line["product_flops"] for line in lines if "product_flops" in line):
        rows.append(["One large matrix product", "", f"{flops / 1e12:.0f}", _share(flops, peak), ""])
    return _table(["Training", "Tokens/s", "TFLOP/s", "Share of the peak", "Peak GB"], rows)


def decoding(lines: Lines) -> str:
    """Each decoder is compared with our AR on the same back end."""
    runs = [line["decoding"] | {"title": line["title"]} for line in lines if "decoding" in line]
    speeds = {(x["rows"], x["backend"], x["title"]): x["tokens_per_second"] for x in runs}
    rows = []
    for (batch, backend, title), speed in sorted(speeds.items()):
        peers = speeds.get((batch, backend, OUR_AR)), speeds.get((batch, "", PEER))
        ratios = (f"{speed / peer:.2f}" if peer else "" for peer in peers)
        rows.append([title, backend, str(batch), f"{speed:,.0f}", *ratios])
    for line in (line for line in lines if "load" in line):
        rows.append(
            [f"`Engine`, {line['title']}", "auto", "", f"{line['load']['tokens_per_second']:,.0f}", "", ""]
        )
    return _table(["Decoding", "Back end", "Batch", "Tokens/s", "Over our AR", "Over transformers"], rows)


def profiles(lines: Lines) -> str:
    rows = []
    for line in (line for line in lines if "profile" in line):
        times, totals = dict.fromkeys(KINDS, 0.0), line["profile"]
        for name, _, time in line["by_kernel"]:
            times[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))] += time
        counts = f"{totals['kernels']:,.0f}", f"{totals['launches']:,.1f}"
        rows.append([line["title"], *(f"{time:,.0f}" for time in times.values()), *counts])
    return _table(["Microseconds on the GPU", *KINDS, "Kernels", "Launches"], rows)


def stages(lines: Lines) -> str:
    rows = []
    for stage in dict.fromkeys(line["stage"] for line in sorted(lines, key=lambda x: x.get("started", 1e99))):
        jobs = [line for line in lines if line["stage"] == stage and "started" in line]
        found = [line for line in lines if line["stage"] == stage and not ("started" in line and line["ok"])]
        seconds = max(job["ended"] for job in jobs) - min(job["started"] for job in jobs) if jobs else 0
        passed = f"{sum(line['ok'] for line in found)} of {len(found)}"
        rows.append([f"`{stage}`", str(len(jobs)), passed, f"{seconds:.0f}"])
    return _table(["Stage", "Jobs", "Results that passed", "Seconds"], rows)


def tables(lines: Lines) -> str:
    """Each machine has tables of its own, since ratios between machines would mean nothing."""
    parts = []
    for machine in sorted({line["machine"] for line in lines}):
        own, peak = (
            [line for line in lines if line["machine"] == machine],
            PEAK_FLOPS.get(machine.split(",")[0]),
        )
        parts += [f"**{machine}**", training(own, peak), decoding(own), profiles(own), stages(own)]
    return "\n\n".join(filter(None, parts))


def _labels(text: str) -> Counter[str]:
    """Count the machines, and the first cells of the rows."""
    return Counter(re.findall(r"^(?:\*\*|\| )(.+?)(?:\*\*| \|)", text, flags=re.M))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER)
    parser.add_argument(
        "--write", type=Path, metavar="PAGE", help="replace the tables there, and print nothing"
    )
    parser.add_argument("--replace", action="store_true", help="also if the page then loses rows")
    arguments = parser.parse_args()
    if not (text := tables(results.read_folder(arguments.results))):
        sys.exit(f"There are no results in {arguments.results}. Run `make gpu-check` first.")
    if arguments.write is None:
        print(text)
        return
    page = arguments.write.read_text() if arguments.write.is_file() else ""
    parts = re.split(f"{START}(.*){END}", page, flags=re.S)
    if len(parts) != 3:
        sys.exit(f"{arguments.write} has no lines {START} and {END} to write between.")
    before, old, after = parts
    if (lost := _labels(old) - _labels(text)) and not arguments.replace:
        sys.exit(
            f"{arguments.write} has figures for {'; '.join(list(lost)[-3:])}, which these results lack. "
            "Run those jobs too, or add --replace."
        )
    arguments.write.write_text(f"{before}{START}\n\n{text}\n\n{END}{after}")


if __name__ == "__main__":
    main()
