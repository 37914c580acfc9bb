"""Runs that are only a config.toml and a metrics.jsonl, with the numbers that a test wants."""

import json

import tomli_w


def write_run(path, values, *, metric="mean_return", every=100, **config):
    """Its `values` are at steps 100, 200 and so on, and each line takes `1 + seed` seconds."""
    about = {"format": 1, "algorithm": "ppo", "env": "CartPole-v1", "seed": 0}
    table = about | {"steps": every * max(1, len(values))} | config
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.toml").write_text(tomli_w.dumps(table), "utf-8")
    lines = (
        {"steps": every * n, "train_seconds": n * (1 + table["seed"])}
        | (value if isinstance(value, dict) else {metric: value})
        for n, value in enumerate(values, 1)
    )
    (path / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines), "utf-8")
    return path


def write_seeds(path, scores, **options):
    """A run for each final score."""
    for seed, score in enumerate(scores):
        write_run(path / f"seed-{seed}", [0, score], seed=seed, **options)
    return path
