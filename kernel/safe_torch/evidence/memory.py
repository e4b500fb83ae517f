"""How much memory the kernel uses and may use. Counts only what the system cannot reclaim."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from safe_torch.base import procfs

_NO_LIMIT = 1 << 60


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    version: int

    def _number(self, name: str) -> int | None:
        text = procfs.read(str(self.folder / name)).strip()
        return int(text) if text.isdigit() else None

    def limit(self) -> int | None:
        limit = self._number("memory.max" if self.version == 2 else "memory.limit_in_bytes")
        return limit if limit and limit < _NO_LIMIT else None

    def used(self) -> int:
        statistics = procfs.fields(str(self.folder / "memory.stat"))
        if self.version == 2:
            total, cache = self._number("memory.current"), ("active_file", "inactive_file", "slab_reclaimable")
        else:
            total, cache = self._number("memory.usage_in_bytes"), ("total_active_file", "total_inactive_file", "")
        return max(0, (total or 0) - sum(int(statistics.get(name, 0)) for name in cache))

    def swap_left(self, free_on_machine: int) -> int:
        """A cgroup at its limit swaps before it kills."""
        if self.version == 2:
            allowed, used = self._number("memory.swap.max"), self._number("memory.swap.current") or 0
        else:
            both, used_of_both = (
                self._number("memory.memsw.limit_in_bytes"),
                self._number("memory.memsw.usage_in_bytes"),
            )
            allowed = None if both is None else both - (self.limit() or 0)
            used = (used_of_both or 0) - (self._number("memory.usage_in_bytes") or 0)
        return free_on_machine if allowed is None else max(0, min(free_on_machine, allowed - used))

    def dies_whole(self) -> bool:
        """At its limit the system kills every process in it, as Kubernetes asks."""
        return self._number("memory.oom.group") == 1

    def oom_kills(self) -> int | None:
        name = "memory.events" if self.version == 2 else "memory.oom_control"
        count = procfs.fields(str(self.folder / name)).get("oom_kill")
        return int(count) if count else None


def cgroups(proc_self: Path = Path("/proc/self")) -> list[Cgroup]:
    """Our memory cgroup and its ancestors, innermost first. Any of them may hold the limit that bites."""
    memberships = [line.split(":", 2) for line in procfs.read(str(proc_self / "cgroup")).splitlines()]
    paths = {1 if names else 2: path for _, names, path in memberships if not names or "memory" in names.split(",")}
    version = min(paths, default=0)  # where both exist, the memory controller is in version 1
    for line in procfs.read(str(proc_self / "mountinfo")).splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split() or ["", ""]
        if (version, kind) == (2, "cgroup2") or ((version, kind) == (1, "cgroup") and "memory" in options.split(",")):
            root, mount_point = (_unescape(word) for word in mount.split()[3:5])
            path = PurePosixPath(paths[version])
            inside = path.relative_to(root) if path.is_relative_to(root) and ".." not in path.parts else PurePosixPath()
            return [Cgroup(Path(mount_point, level), version) for level in (inside, *inside.parents)]
    return []


def _unescape(word: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), word)


def machine() -> dict[str, int]:
    return {name: int(size) * 1024 for name, size in procfs.fields("/proc/meminfo").items()}


def oom_kills(groups: list[Cgroup]) -> int | None:
    count = groups[0].oom_kills() if groups else None
    if count is None and (on_machine := procfs.fields("/proc/vmstat").get("oom_kill")):
        return int(on_machine)
    return count


def _total(pids: Iterable[int], file: str, *names: str) -> int:
    tables = (procfs.fields(f"/proc/{pid}/{file}") for pid in pids)
    return 1024 * sum(int(table.get(name, 0)) for table in tables for name in names)


def resident(pids: Iterable[int]) -> int:
    """Cheap, but a page that several of them share counts once for each."""
    return _total(pids, "status", "RssAnon", "RssShmem")


def proportional(pids: Iterable[int]) -> int:
    """Counts shared pages once. It walks the page tables: about 10 ms for each GiB."""
    tables = [procfs.fields(f"/proc/{pid}/smaps_rollup") for pid in pids]
    # Before Linux 5.3 there is no split by kind, and clean private pages are the reclaimable part that we can see.
    return 1024 * sum(
        int(table["Pss_Anon"]) + int(table["Pss_Shmem"])
        if "Pss_Anon" in table
        else int(table.get("Pss", 0)) - int(table.get("Private_Clean", 0))
        for table in tables
    )


def private(pid: int) -> int:
    """What ending this process would free."""
    return _total([pid], "smaps_rollup", "Private_Dirty")


def address_space_limit(pid: int) -> int | None:
    match = re.search(r"^Max address space +(\d+)", procfs.read(f"/proc/{pid}/limits"), re.MULTILINE)
    return int(match[1]) if match else None
