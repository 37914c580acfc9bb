"""Helpers for looking at runs."""

import json

import keelrl

SMALL = {"num_envs": 4, "rollout_steps": 25, "hidden": [8], "anneal": False, "log_every": 1}
TIMES = "train_seconds", "steps_per_second"


def weights(path, **options):
    policy = keelrl.load_policy(path, **options)
    return {name: tensor.numpy().tobytes() for name, tensor in policy.state_dict().items()}


def metrics(path):
    """The lines of metrics.jsonl, without the fields that depend on the clock."""
    lines = (path / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    return [{k: v for k, v in json.loads(line).items() if k not in TIMES} for line in lines]


def contents(path):
    files = (file for file in path.rglob("*") if file.is_file() and file.name != ".lock")
    return {file: file.read_bytes() for file in files}


def checkpoints(path):
    return sorted((path / "checkpoints").glob("*.safetensors"))
