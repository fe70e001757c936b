"""The memory and CPU limits of this process's Linux control groups, version 1 or 2.

Slurm and systemd set limits on ancestors of a process's cgroup, so every level up to the mount point counts.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")


def _read_text(path: Path) -> str:
    """Return the content of `path`, or "" if this system or cgroup lacks it."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="surrogateescape")
    return ""


def _iterate_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, in each hierarchy with `controller`."""
    # Each line is "id:controllers:path". Version 2 has the empty list of controllers.
    memberships = (line.split(":", 2) for line in _read_text(_PROCESS_DIRECTORY / "cgroup").splitlines())
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for line in _read_text(_PROCESS_DIRECTORY / "mountinfo").splitlines():
        if " - cgroup" not in line:
            continue
        _, _, _, mount_root, mount_point, *_, file_system, _, options = line.split(" ")
        if file_system == "cgroup" and controller not in options.split(","):
            continue
        path = paths.get(controller if file_system == "cgroup" else "", PurePosixPath("/"))
        # A container mounts only its own subtree, while the path may start at the host's root.
        relative_path = path.relative_to(mount_root) if path.is_relative_to(mount_root) else PurePosixPath()
        yield from (Path(mount_point, level) for level in (relative_path, *relative_path.parents))


def iterate_free_memory() -> Iterator[int]:
    """Yield the bytes left under each memory limit. Page cache counts as free, because the kernel reclaims it."""
    for directory in _iterate_directories("memory"):
        for limit_name, usage_name, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := _read_text(directory / limit_name).strip()).isdecimal():
                usage = int(_read_text(directory / usage_name) or 0)
                statistics = dict(line.split() for line in _read_text(directory / "memory.stat").splitlines())
                # Unlike "file" and "cache", these exclude shared memory, which cannot be reclaimed without swap.
                page_cache = sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                yield int(limit) - max(0, usage - page_cache)


def iterate_cpu_quotas() -> Iterator[float]:
    """Yield each CPU quota, in cores."""
    for directory in _iterate_directories("cpu"):
        text = " ".join(_read_text(directory / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        match text.split():
            case [quota, period] if quota.isdecimal():
                yield int(quota) / int(period)
