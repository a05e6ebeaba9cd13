import pytest

from paddle_ucx._util.host_memory import spare_bytes

GIB = 1 << 30
HOST = {"proc/meminfo": f"MemTotal: {100 << 20} kB\nMemFree: 1 kB\nMemAvailable: {60 << 20} kB\n"}


def version_2(folder, limit):
    stat = f"anon {4 * GIB}\ninactive_file {2 * GIB}\nactive_file {GIB}\n"
    files = {"memory.max": limit, "memory.current": 7 * GIB, "memory.stat": stat}
    return {f"sys/fs/cgroup/{folder}/{name}": content for name, content in files.items()}


VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 20 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 19 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {4 * GIB}\ntotal_active_file 0\n",
}
SLURM = {"proc/self/cgroup": "0::/job/task\n"} | version_2("job", 10 * GIB) | version_2("job/task", "max")


@pytest.mark.parametrize(
    ("files", "gib"),
    [
        ({"proc/self/cgroup": "0::/\n"}, 50),
        ({"proc/self/cgroup": "0::/\n"} | version_2(".", "max"), 50),
        ({"proc/self/cgroup": "0::/\n"} | version_2(".", 10 * GIB), 5),
        (SLURM, 5),
        (VERSION_1, 3),
    ],
)
def test_the_tightest_limit_counts_less_a_tenth_of_it(tmp_path, files, gib):
    for name, content in (HOST | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}")
    assert spare_bytes(tmp_path) == gib * GIB
