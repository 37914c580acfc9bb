import json
import os
import re
import subprocess
import sys

import pytest
from processes import environment, output_of, python
from training.runs import SMALL

import keelrl
from keelrl._support import score_text
from keelrl.cli import main
from keelrl.training._config_file import StoredRun

NOISY_ENV = """
import os, gymnasium
def make():
    print("Python noise")
    os.write(1, b"native noise")
    return gymnasium.make("CartPole-v1")
def broken():
    return 1 / 0
def piped():
    raise BrokenPipeError("the simulator died")
live = gymnasium.make("CartPole-v1")
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KEELRL_TRACEBACK", raising=False)
    (tmp_path / "noisy.py").write_text(NOISY_ENV, encoding="utf-8")
    (tmp_path / "typo.py").write_text("\ndef make(:", encoding="utf-8")


def status_of(*arguments):
    try:
        return main(arguments)
    except SystemExit as stop:
        return stop.code


def test_json_is_all_that_standard_output_holds(tmp_path):
    def keelrl_json(*arguments, cwd):
        return json.loads(output_of("-m", "keelrl", *arguments, "--json", cwd=cwd))

    flags = "--steps", "1e2", "--num-envs", "2", "--rollout-steps", "50", "--epochs", "3"
    trained = keelrl_json("train", "ppo", "noisy.py:make", "--out", "a b", *flags, cwd=tmp_path)
    assert (trained["steps"], trained["updates"]) == (100, 3)
    assert trained["train_seconds"] > 0
    assert 8 <= trained["mean_return"] <= 50
    # From another folder, where the relative path of the environment's file means nothing.
    assert keelrl_json("resume", ".", "--steps", "200", cwd=tmp_path / "a b")["steps"] == 200
    scored = keelrl_json("eval", ".", "--episodes", "3", cwd=tmp_path / "a b")
    assert scored["episodes"] == 3
    assert scored["mean_return"] == keelrl.evaluate(tmp_path / "a b", episodes=3).mean_return


def test_a_pipe_gets_plain_lines_even_in_a_narrow_encoding():
    arguments = "train", "ppo", "CartPole-v1", "--steps", "2048", "--out", "跑步 [red]"
    output = output_of("-m", "keelrl", *arguments, PYTHONIOENCODING="ascii")
    assert re.search(
        r"(?m)^2,048/2,048 steps +[\d,]+ steps/s +return [\d.]+ +0:00:00 left$", output
    )
    assert re.search(r"Final score: [\d.]+", output)
    assert re.search(r"keelrl eval .\\u8dd1\\u6b65 \[red\].", output)
    assert "\x1b" not in output


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.slow
def test_a_terminal_gets_a_live_bar():
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "keelrl", "train", "ppo", "CartPole-v1", "--steps", "2048"]
    with (
        subprocess.Popen(command, stdout=theirs, env=environment(TERM="xterm")),
        os.fdopen(ours, "rb") as screen,
    ):
        os.close(theirs)
        shown = b""
        while b"keelrl eval" not in shown:
            shown += screen.read1() or pytest.fail(shown.decode())
    assert "━".encode() in shown
    assert shown.count(b"\r\x1b[2K") >= 2  # the line is redrawn in place
    assert b"2,048/2,048 steps" in shown


def test_flags_reach_the_config(tmp_path):
    flags = "--steps 1 --hidden 5 7 --no-normalize-obs --anneal --stop-at-return -1e2 --gamma=1"
    assert (
        status_of(
            "train", "--seed", str(2**60 + 1), "a2c", "Pendulum-v1", "--out=a", *flags.split()
        )
        == 0
    )
    plan = StoredRun.read(tmp_path / "a" / "config.toml").plan()
    assert (plan.config.hidden, plan.config.normalize_obs, plan.config.anneal) == (
        (5, 7),
        False,
        True,
    )
    assert (plan.run.seed, plan.run.stop_at_return, plan.config.gamma) == (2**60 + 1, -100, 1)


def test_help_lists_the_named_algorithms_settings(capsys):
    assert status_of("train", "ppo", "--help") == 0
    assert "--minibatch-size" in capsys.readouterr().out
    assert status_of("train", "pg", "--help") == 0
    assert "--minibatch-size" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("trian", 2, "Did you mean 'train'"),
        ("train", 2, "required: ALGO, ENV"),
        ("train pop CartPole-v1 --epochs 3", 2, "Did you mean 'ppo'"),
        ("train ppo Cartpole", 2, "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --learning_rate 1", 2, "Did you mean '--learning-rate'"),
        ("train ppo CartPole-v1 --lr 1", 2, "Did you mean '--learning-rate'"),
        ("train ppo CartPole-v1 --steps many", 2, "--steps: 'many' is not a number"),
        ("train ppo CartPole-v1 --hidden 64,64", 2, "Put spaces between numbers"),
        ("train ppo CartPole-v1 --anneal false", 2, "Write --anneal, or --no-anneal"),
        ("train ppo CartPole-v1 --env-kwargs a=1", 2, "Unknown argument of the environment"),
        ("train ppo noisy.py:make(3)", 2, "use --env-kwargs"),
        ("train ppo typo.py:make", 1, r"SyntaxError: [^\n]*\n  at .*typo.py, line 2"),
        ("resume absent --learning-rate 1", 2, "edit config.toml"),
        ("train ppo CartPole-v1 --gamma 2", 2, "gamma must be at most 1"),
        ("train ppo CartPole-v1 --device cuda:99", 2, "not available"),
        ("train ppo CartPole-v1 --learning-rate 1e30", 1, "diverged"),
        ("train ppo CartPole-v1 --out noisy.py/a", 1, "Cannot write"),
        ("train ppo noisy.py:broken", 1, r"ZeroDivisionError.*\n.*noisy.py, line 8"),
        ("train ppo noisy.py:piped", 1, "the simulator died"),
        ("train ppo noisy.py:live --eval-every 9", 2, "a live one was given"),
        ("resume absent", 2, "no run at absent"),
        ("eval absent --episodes 0", 2, "episodes must be at least 1"),
        ("eval noisy.py", 1, "noisy.py is damaged"),
    ],
)
def test_a_failure_is_a_short_message_and_a_status(command, status, message, capsys):
    assert status_of(*command.split()) == status
    errors = capsys.readouterr().err
    assert re.search(message, errors)
    assert len(errors.splitlines()) <= 3


def test_a_torch_that_does_not_load_points_to_the_doctor(tmp_path):
    keelrl.train("pg", "CartPole-v1", steps=1, out="a", **SMALL)
    (tmp_path / "torch.py").write_text("raise OSError('DLL load failed')", encoding="utf-8")
    done = python("-m", "keelrl", "eval", "a", cwd=tmp_path)
    assert done.returncode == 1
    assert re.search(r"(?s)DLL load failed.*keelrl doctor", done.stderr)


def test_a_score_keeps_three_digits_in_any_units():
    scores = 0, 0.014949, -0.8, 9.876, 22.04, -12345.67, 3e-7, float("nan")
    texts = "0.0", "0.0149", "-0.800", "9.88", "22.0", "-12,345.7", "3.00e-07", "nan"
    assert tuple(map(score_text, scores)) == texts
