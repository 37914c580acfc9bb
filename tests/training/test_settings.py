import json
import re

import pytest
import torch
from gymnasium.vector import SyncVectorEnv
from toys import Counter

import keelrl
from keelrl.envs import EnvSource
from keelrl.envs._classic import CLASSIC
from keelrl.training import AlgorithmSource
from keelrl.training._config_file import StoredRun, read_settings, write_plan
from keelrl.training._plan import make_plan
from keelrl.training._presets import preset


def test_an_argument_beats_the_file_which_beats_the_preset(tmp_path):
    (tmp_path / "mine.toml").write_text("gamma = 0.5\nepochs = 3\nsteps = 1", encoding="utf-8")
    run = keelrl.train(
        "ppo", "CartPole-v1", config=tmp_path / "mine.toml", epochs=2, out=tmp_path / "a"
    )
    config = StoredRun.read(run.path / "config.toml").plan().config
    tuned = preset("ppo", "CartPole-v1")
    assert (config.epochs, config.gamma) == (2, 0.5)
    assert config.learning_rate == tuned["learning_rate"] != type(config)().learning_rate


@pytest.mark.parametrize("algorithm", ["pg", "a2c", "ppo"])
@pytest.mark.parametrize("env_id", CLASSIC)
def test_every_compiled_task_has_a_valid_preset(algorithm, env_id):
    tuned = preset(algorithm, EnvSource.of(env_id).task)
    assert make_plan(algorithm, env_id, tuned, own_network=False).run.steps == tuned["steps"]


def test_a_runs_config_repeats_the_run(tmp_path):
    first = keelrl.train("a2c", "Pendulum-v1", steps=2000, seed=5, hidden=[], out=tmp_path / "a")
    again = keelrl.train(
        "a2c", "Pendulum-v1", config=first.path / "config.toml", out=tmp_path / "b"
    )
    torch.testing.assert_close(first.policy.state_dict(), again.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_saved_on_windows_are_read(tmp_path, encoding, newline):
    path = tmp_path / "mine.toml"
    path.write_text(
        "steps = 1e6 # café\nlearning-rate = 1\nhidden = [\n8,\n]\n", encoding, newline=newline
    )
    settings = read_settings(path, AlgorithmSource.of("ppo"))
    assert json.dumps(settings) == '{"steps": 1000000, "learning_rate": 1.0, "hidden": [8]}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 0.9", "Did you mean 'gamma'"),
        ("steps = 1.5", "steps must be a whole number"),
        ("steps = '100'", "steps must be a whole number"),
        ("gamma = 0,99", "not valid TOML.*line 1"),
        ("gamma = nan", "gamma must be finite"),
        ("[ppo]\ngamma = 0.9", "top level"),
        ("num-envs = 1\nnum_envs = 2", "sets num_envs twice"),
        ("algorithm = 'a2c'", "is for a2c"),
        ("out = 'here'", "Give it as --out"),
        pytest.param("#" * 2**21, "over 1 MiB", id="enormous"),
    ],
)
def test_a_wrong_file_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
    with pytest.raises((TypeError, ValueError), match=rf"mine\.toml.*{message}"):
        read_settings(tmp_path / "mine.toml", AlgorithmSource.of("ppo"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"algorithm": "PPO2"}, ValueError, "Did you mean 'ppo'"),
        ({"env": "CartPol-v1"}, ValueError, "Did you mean 'CartPole-v1'"),
        ({"epoch": 4}, ValueError, "Did you mean 'epochs'"),
        ({"lr": 0.1}, ValueError, "Did you mean 'learning_rate'"),
        ({"algorithm": "a2c", "epochs": 4}, ValueError, "a setting of ppo, mappo, pqn, not a2c"),
        ({"steps": 0}, ValueError, "steps must be at least 1"),
        ({"steps": 1e30}, ValueError, "steps must be at most"),
        ({"seed": -1}, ValueError, "seed must be at least 0"),
        ({"epochs": True}, TypeError, "epochs must be a whole number"),
        ({"gamma": 1.01}, ValueError, "gamma must be at most 1"),
        ({"learning_rate": 0}, ValueError, "learning_rate must be above 0"),
        ({"anneal": "no"}, TypeError, "anneal must be true or false"),
        ({"hidden": 64}, TypeError, "hidden must be a list"),
        ({"hidden": [64, 0]}, ValueError, "Each entry of hidden must be at least 1"),
        ({"optimizer": "adamw"}, ValueError, "Did you mean 'adam'"),
        ({"device": "cdua"}, ValueError, "Did you mean 'cuda'"),
        ({"device": "cuda:99"}, ValueError, "not available.*'cpu'"),
        ({"device": "meta"}, ValueError, "not available"),
        ({"config": "absent.toml"}, FileNotFoundError, "no config file at absent.toml"),
        ({"network": "mlp"}, TypeError, "network must be a torch.nn.Module"),
        ({"env": Counter(), "eval_every": 5}, ValueError, "Give an id or a factory"),
        ({"env": SyncVectorEnv([Counter]), "num_envs": 2}, ValueError, "batch of 1"),
    ],
)
def test_a_wrong_call_is_refused_before_anything_is_written(
    arguments, error, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        keelrl.train(**{"algorithm": "ppo", "env": "CartPole-v1"} | arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("max_kl", None),
        ("use_sde", "gsde"),
        ("use_rms_prop", None),
        ("leraning_rate", "learning_rate"),
        ("gama", "gamma"),
    ],
)
def test_only_a_close_name_is_suggested(name, meant):
    with pytest.raises(ValueError, match="Unknown setting") as refusal:
        keelrl.train("ppo", "CartPole-v1", **{name: 1})
    assert re.findall(r"Did you mean '(\w+)'", str(refusal.value)) == ([meant] if meant else [])


@pytest.mark.parametrize("folder", ["a\tb", "a" * 2**20], ids=["tab", "long"])
def test_a_config_that_could_not_be_read_again_is_not_written(folder, tmp_path):
    plan = make_plan("dqn", "CartPole-v1", {"mmap_dir": folder}, own_network=False)
    with pytest.raises(ValueError, match=r"mmap_dir is .* config\.toml"):
        write_plan(tmp_path / "config.toml", plan)
    assert not [*tmp_path.iterdir()]
