import math

import pytest

from anfold._core.support import cores, settings


@pytest.mark.parametrize(
    ("variables", "quota", "threads"),
    [
        ({}, math.inf, 64),
        ({}, 2, 2),
        ({}, 2.5, 3),
        ({}, 0.1, 1),
        ({}, 100, 64),
        ({"OMP_NUM_THREADS": "5"}, 2, 5),
        ({"OMP_NUM_THREADS": " 4,2"}, 2, 4),
        ({"OMP_NUM_THREADS": "999"}, 2, 256),
        ({"OMP_NUM_THREADS": "0"}, 2, 2),
        ({"OMP_NUM_THREADS": "auto"}, 2, 2),
        ({"OMP_NUM_THREADS": "5", "ANFOLD_NUM_THREADS": "7"}, 2, 7),
    ],
)
def test_the_default_thread_count(monkeypatch, variables, quota, threads):
    for name in ("ANFOLD_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, variables.get(name, ""))
    monkeypatch.setattr(cores, "allowed_cores", lambda: set(range(64)))
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert settings.Settings().threads == threads


def version_1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": f"{quota}\n", f"cpu/{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("memberships", "files", "quota"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/pod/job\n", {"pod/cpu.max": "75000 50000\n", "pod/job/cpu.max": "400000 100000\n"}, 1.5),
        ("0::/pod\n", {"other/cpu.max": "100000 100000\n"}, math.inf),
        ("3:cpuset:/x\n2:cpu,cpuacct:/a:b\n0::/\n", version_1("a:b", 300000) | version_1("x", 1000), 3),
        ("2:cpuacct,cpu:/docker/f00d\n", version_1(".", 50000), 0.5),
        ("1:cpu:/\n", version_1(".", -1), math.inf),
    ],
)
def test_the_quota_of_a_control_group(tmp_path, memberships, files, quota):
    assert cores.cpu_quota(tmp_path) == math.inf
    for name, text in {"proc/self/cgroup": memberships, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path) == quota
