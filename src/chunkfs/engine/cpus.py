"""How many processors this job may use."""

import os
from collections.abc import Iterator


def usable_cpus() -> int:
    """What this job may use, which on a cluster or in a container is fewer than the machine has."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([count, *cgroup_quotas()]))


def cgroup_quotas(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> Iterator[int]:
    def words(path: str) -> list[str]:
        try:
            with open(path) as file:
                return file.read().split()
        except OSError:
            return []

    quotas = [words(f"{root}/cpu/cpu.cfs_quota_us") + words(f"{root}/cpu/cpu.cfs_period_us")]
    steps = next((line[3:] for line in words(membership) if line.startswith("0::")), "").split("/")
    quotas += [words(f"{root}{'/'.join(steps[:depth])}/cpu.max") for depth in range(1, len(steps) + 1)]
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdigit():
            yield -(-int(quota[0]) // int(quota[1]))
