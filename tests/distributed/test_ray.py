"""Ray probes outside addresses as it starts, so it runs in a network that has only loopback."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from processes import environment
from toys import Counter

import keelrl

SCENARIOS = Path(__file__).with_name("scenarios.py")
ISOLATE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def run_isolated(scenario, folder):
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], check=False).returncode:
        pytest.skip("needs unshare and ip, and leave to make a network namespace")
    command = [*ISOLATE, sys.executable, SCENARIOS, scenario]
    done = subprocess.run(
        command, cwd=folder, env=environment(), capture_output=True, timeout=600, check=False
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    assert f"{scenario} passed".encode() in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [
        "local_stays_on_loopback",
        "ppo_outlives_a_node",
        "no_step_arrives_twice",
        "calls_reach_every_actor",
        "an_own_policy_acts_in_the_actors",
        "episodes_of_all_actors_are_logged",
        "each_actor_holds_its_own_noise",
        "off_policy",
        "seeds_as_tasks",
        "stacks_and_statistics_come_from_the_actors",
        "memory_masks_and_agents",
    ],
)
def test_with_real_ray(scenario, tmp_path):
    run_isolated(scenario, tmp_path)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Counter(), {}, "live environment"),
        (Counter, {"actors": 3, "workers": 2, "num_envs": 5}, "need 6 environments"),
        (Counter, {"worker_timeout": 1}, "need workers"),
        (Counter, {"ray": "head node"}, "Give 'local', 'auto', or the head node's host:port"),
    ],
)
def test_a_wrong_call_is_refused_before_ray_starts(env, settings, message, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        with pytest.raises(ValueError, match=message):
            keelrl.train("ppo", env, out=tmp_path, **{"ray": address, **settings})
    assert not [*tmp_path.iterdir()]


def test_an_address_that_does_not_answer_is_reported_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*unused.getsockname())
        with pytest.raises(ConnectionError, match=f"No Ray cluster answers at {address}"):
            keelrl.train("ppo", Counter, ray=address, out=tmp_path)
