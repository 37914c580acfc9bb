"""A run that cannot fit is refused before it takes anything."""

import pytest
from toys import Counter

import keelrl
from keelrl._support import memory_limit
from keelrl.training import _assembly, _footprint


@pytest.fixture(autouse=True)
def sixteen_gigabytes(monkeypatch):
    monkeypatch.setattr(
        _assembly, "OnlineLearner", lambda *_, **__: pytest.fail("It was accepted.")
    )
    monkeypatch.setattr(_footprint, "memory_limit", lambda: 16 * 10**9)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        # Two networks of 2**30 weights and a few more, at 16 bytes each.
        ("ppo", {"hidden": [32768, 32768]}, r"34\.4 GB is for networks.*Lower hidden"),
        # Two critics of 2**30 weights at 16 bytes, and their targets at 4.
        ("sac", {"critic_hidden": [32768, 32768]}, r"43\.0 GB is for .*Lower critic_hidden"),
        ("tqc", {"num_critics": 256, "critic_hidden": [2048, 2048]}, "Lower critic_hidden"),
        ("tqc", {"num_quantiles": 1000, "batch_size": 16384}, "Lower num_quantiles"),
        ("cql", {"num_samples": 1000, "batch_size": 10**5, "dataset": __file__}, "num_samples"),
        ("ppo", {"num_envs": 1e6, "rollout_steps": 1024}, "Lower rollout_steps or num_envs"),
        ("ppo", {"rollout_steps": 1e9}, "Lower rollout_steps or num_envs"),
        ("td3", {"rollout_steps": 1e9}, "Lower rollout_steps or num_envs"),
        ("a2c", {"rollout_steps": 1e6, "hidden": [1024] * 2}, "gradient step on .* rows"),
        (
            "sac",
            {"recurrent": "lstm", "recurrent_size": 8192, "burn_in": 4096, "batch_size": 512},
            "recurrent_size",
        ),
        ("ppo", {"recurrent": "gru", "rollout_steps": 1e7}, "states.*Lower recurrent_size"),
        ("sac", {"batch_size": 2**24}, "Lower batch_size"),
        ("sac", {"buffer_size": 2e9, "steps": 2e9}, "Lower buffer_size"),
        ("ppo", {"workers": 1000, "num_envs": 1000}, "1,000 worker processes. Lower workers"),
    ],
)
def test_the_setting_to_lower_is_named(algorithm, settings, message, tmp_path):
    with pytest.raises(MemoryError, match=message):
        keelrl.train(algorithm, "Pendulum-v1", out=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_a_great_many_environments_are_not_made_first():
    made = []

    def factory():
        made.append(Counter())
        return made[-1]

    with pytest.raises(MemoryError, match="1,000,000 environments"):
        keelrl.train("ppo", factory, num_envs=1e6, rollout_steps=1024)
    assert len(made) <= 1


def test_needs_that_fit_one_by_one_are_added_up(monkeypatch):
    monkeypatch.setattr(_footprint, "memory_limit", lambda: 3 * 10**9)
    settings = {"buffer_size": 10**8, "steps": 10**8, "batch_size": 333_333, "hidden": [256, 256]}
    with pytest.raises(MemoryError, match=r"needs 4\.0 GB .* 2\.4 GB is for a gradient step"):
        keelrl.train("sac", "Pendulum-v1", **settings)


@pytest.mark.skipif("sys.platform == 'win32'")
@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/uid_1/job_7/step_0", "memory/slurm/uid_1/job_7/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_a_limit_on_any_group_above_ours_counts(line, file, tmp_path):
    files = {
        "proc/self/cgroup": f"9:cpu:/other\n{line}\n",
        "sys/fs/cgroup/slurm/memory.max": "max\n",
        "sys/fs/cgroup/other/memory.max": "1\n",
        f"sys/fs/cgroup/{file}": "4096\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="ascii")
    assert memory_limit(tmp_path) == 4096
