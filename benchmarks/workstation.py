"""Plans large jobs for two odd cards and a workstation's RAM. Every figure is the catalogue's estimate."""

from typing import Any, NamedTuple

import mpipe
from benchmarks.runs import print_header, print_row
from mpipe.utils.sizes import format_bytes


class Job(NamedTuple):
    name: str
    recipe: str
    devices: str
    host_memory: str
    more: tuple[tuple[str, Any], ...] = ()

    def plan(self) -> dict[str, Any]:
        return mpipe.plan(self.recipe, devices=self.devices, host_memory=self.host_memory, **dict(self.more))


_TURING, _NVME = "titan-rtx,rtx-2080-ti", (("offload_dir", "/nvme"), ("offload_space", "500GiB"))
ADAPTERS = [
    Job("70B, NF4 and LoRA", "llama3_70b_qlora", "rtx-4090,rtx-3090", "16GiB"),
    Job("70B, NF4 and LoRA", "llama3_70b_qlora", _TURING, "32GiB"),
    Job("32B, NF4 and LoRA", "qwen3_32b_qlora", "rtx-3090,rtx-3060", "16GiB"),
    Job("8B, LoRA, 32,768 tokens", "qwen3_lora", "rtx-3090,rtx-3060", "32GiB", (("tokens_per_sample", 32768),)),
]
AMPLE = Job("11B, ample RAM", "megatron_11b", _TURING, "256GiB")
FRUGAL = {
    Job("11B, 8-bit Adam", "megatron_11b", _TURING, "64GiB", (("optimizer_bits", 8),)): 0.9,
    Job("11B, an NVMe disk", "megatron_11b", _TURING, "64GiB", _NVME): 0.8,
    Job("11B, an NVMe disk", "megatron_11b", _TURING, "32GiB", _NVME): 0.5,
}
"""Each has the share of the speed with ample RAM that is its target."""


def main() -> None:
    print_header("Job", "`mpipe plan` with", "Tokens/s", "Of ample RAM's", "Host RAM", "Disk", "TB a day")
    plans = {job: job.plan() for job in (*ADAPTERS, AMPLE, *FRUGAL)}
    for job, plan in plans.items():
        words = " ".join(f"{key}={value}" for key, value in (*zip(Job._fields[1:4], job[1:4]), *job.more))
        if not plan["fits"]:
            print_row(job.name, f"`{words}`", "does not fit", *[""] * 4)
            continue
        speed, written = plan["tokens_per_second"], plan["terabytes_written_per_day"]
        share = f"{speed / plans[AMPLE]['tokens_per_second']:.2f} (target {FRUGAL[job]})" if job in FRUGAL else ""
        disk = (format_bytes(plan["disk_bytes"]), f"{written:.1f}") if plan["disk_bytes"] else ("", "")
        print_row(job.name, f"`{words}`", f"{speed:,.0f}", share, format_bytes(plan["host_bytes"]), *disk)


if __name__ == "__main__":
    main()
