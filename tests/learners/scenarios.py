"""What the learners of one launch do. Each writes its findings to FOLDER/rank-N.json.

python scenarios.py FOLDER NAME...
"""

import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from games import Nim
from tensor_toys import Call, Team
from toys import Counter

import keelrl
from keelrl import Rollout, tree
from keelrl.algorithms import PPO, OfflineAlgorithm
from keelrl.distributed import joined_learners

RANK, COUNT = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
SMALL_PPO = {"hidden": [8], "num_envs": 6, "rollout_steps": 8, "minibatch_size": 24, "epochs": 2}
SMALL_SAC = {"hidden": [8], "num_envs": 6, "batch_size": 12, "warmup_steps": 12, "buffer_size": 600}
SMALL_SAC |= {"updates_per_step": 1 / 6, "normalize_obs": True, "n_step": 2}
SMALL_SAC |= {"prioritized": True, "priority_beta": 1, "anneal": False}


class Plain(OfflineAlgorithm):
    """Ordinary torch, with clipping between the backward pass and the step."""

    def build(self):
        self.optimizer = torch.optim.SGD(self.policy.parameters(), 0.1)

    def learn(self, batch):
        loss = (self.policy(batch.obs) - batch.action).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), 0.01)
        self.optimizer.step()
        return {"loss": loss}


class Wayward(Plain):
    def learn(self, batch):
        self.policy.actor[0].bias.data += batch.reward.mean()
        return {}


def weights(policy):
    return torch.cat([x.flatten().double() for x in policy.state_dict().values()]).tolist()


def episodes(folder):
    """The first learner's episodes take 2 steps, and the second's 4."""
    env = partial(Counter, 2 + 2 * RANK)
    settings = {"hidden": [], "num_envs": 2, "rollout_steps": 4, "capture": "never"}
    with keelrl.Trainer(
        "a2c", env, steps=8, info_keys=["count"], out=folder, **settings
    ) as trainer:
        (progress,) = trainer
    return [progress.metrics[name] for name in ("mean_length", "info/count")]


def summary(run):
    names = "steps", "updates", "episodes", "mean_return", "captured"
    return {name: getattr(run, name) for name in names} | {"weights": weights(run.policy)}


def write_dataset(path):
    rng = np.random.default_rng(0)
    obs, ends = rng.uniform(-1, 1, (200, 3)), np.arange(200) % 10 == 9
    columns = {
        "actions": obs[:, :1],
        "rewards": obs[:, 1],
        "timeouts": ends,
        "terminals": ends & False,
    }
    np.savez(path, observations=obs, **columns)
    return path


def offline(folder):
    data = write_dataset(folder / f"data-{RANK}.npz") if RANK == 0 else folder / "data-0.npz"
    options = {"dataset": data, "steps": 6, "batch_size": 12, "hidden": [8], "eval_episodes": 1}
    keelrl.train("ppo", "CartPole-v1", out=folder / "wait", steps=1, capture="never", **SMALL_PPO)
    memory = {"recurrent": "gru", "recurrent_size": 2, "sequence_length": 2, "burn_in": 1}
    runs = {"iql": ("iql", {}), "bc": ("bc", memory), "plain": (Plain, {})}
    found = {
        name: summary(keelrl.train(kind, "Pendulum-v1", out=folder / name, **options, **more))
        for name, (kind, more) in runs.items()
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        keelrl.train(Wayward, "Pendulum-v1", out=folder / "wayward", **options)
    return found | {"warnings": [str(each.message) for each in caught]}


def parts_of_a_rollout(folder):
    """Each learner takes its own environments of the same three rollouts."""
    found = {}
    for backend in ("compiled", "torch"):
        settings = SMALL_PPO | {"minibatch_size": 48, "adaptive_kl": 1e-4, "backend": backend}
        with keelrl.Trainer("ppo", "Pendulum-v1", out=folder / backend, **settings) as trainer:
            rng, own = np.random.default_rng(0), slice(RANK * 6 // COUNT, (RANK + 1) * 6 // COUNT)
            for _ in range(3):
                obs, action = np.float32(rng.normal(size=(2, 8, 6, 3))), rng.normal(size=(8, 6, 1))
                fields = {"obs": obs[0], "next_obs": obs[1], "reward": obs[1, ..., 0] * 5}
                fields |= dict.fromkeys(("action", "raw_action"), np.float32(action))
                fields |= {name: rng.random((8, 6)) < 0.1 for name in ("terminated", "truncated")}
                fields = tree.take(fields, (slice(None), own))
                if backend == "torch":
                    fields = tree.map_leaves(torch.tensor, fields)
                metrics = trainer.algorithm.update(Rollout(**fields))
        found[backend] = {"weights": weights(trainer.policy), "metrics": metrics}
    return found


class Disagreeing(PPO):
    """After n steps, the first learner's KL is 0 and the second's is 2 n."""

    def loss(self, batch):
        return super().loss(batch) | {"approx_kl": 2.0 * RANK * self.optimizer._steps}


def stopping(folder):
    settings = SMALL_PPO | {"steps": 48, "epochs": 4, "target_kl": 3, "capture": "always"}
    return summary(keelrl.train(Disagreeing, "CartPole-v1", out=folder / "stopping", **settings))


def online(folder):
    runs = {
        "ppo": ("ppo", "CartPole-v1", SMALL_PPO | {"anneal": False}),
        "sac": ("sac", "Pendulum-v1", SMALL_SAC),
        "on device": ("sac", "Pendulum-v1", SMALL_SAC | {"backend": "torch"}),
    }
    found = {}
    for name, (algorithm, env, settings) in runs.items():
        train = partial(keelrl.train, algorithm, env, **settings)
        whole = train(out=folder / name, steps=192, eval_every=96, eval_episodes=1)
        resumed = keelrl.resume(train(out=folder / f"{name} in halves", steps=96), steps=192)
        found[name] = {"whole": summary(whole), "resumed": summary(resumed)}
    return found


def shared_anew(folder):
    """Goes on with the runs that `online` and `agents` left."""
    found = {}
    for name in ("ppo", "sac", "on device"):
        with keelrl.Trainer.resume(folder / name, steps=192 + 96 * COUNT + 96) as trainer:
            buffer = trainer._runner.learner.buffer
            found[name] = {"rows": buffer and len(buffer), "envs": trainer.env.num_envs}
            found[name]["start"] = trainer.run.steps
            next(iter(trainer))
        found[name] |= summary(trainer.run)
    found["nim"] = summary(keelrl.resume(folder / "dqn nim", env=Nim, steps=150))
    return found


def agents(folder):
    small = {"hidden": [8], "num_envs": 6, "steps": 96, "capture": "never"}
    on_policy, off_policy = {"rollout_steps": 4}, {"warmup_steps": 24, "buffer_size": 600}
    runs = {"ppo nim": on_policy, "dqn nim": off_policy, "mappo team": on_policy}
    return {
        name: summary(
            keelrl.train(
                name.split()[0], Nim if "nim" in name else Team, out=folder / name, **small, **more
            )
        )
        for name, more in runs.items()
    }


def own_environments(folder):
    with keelrl.Trainer("ppo", Call(8), out=folder / "live", rollout_steps=3, steps=1) as trainer:
        coins = trainer.env.coin.tolist()
        list(trainer)
    return {"coins": coins, "noise": trainer.algorithm.rng.random(), **summary(trainer.run)}


def refusals(folder):
    def outcome(**options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                keelrl.train("ppo", "CartPole-v1", steps=1, capture="never", **SMALL_PPO | options)
            except Exception as error:
                return f"{type(error).__name__}: {error}"
        return " ".join(str(each.message) for each in caught)

    return {
        "uneven": outcome(out=folder / "uneven", num_envs=7),
        "seeds": outcome(out=folder / "seeds", seed=RANK),
        "apart": outcome(out=folder / f"apart-{RANK}", seed=RANK),
        "taken": outcome(out=folder / "apart-0"),
    }


def sums(folder):
    """Whether each is right. The longest takes three pieces of shared memory."""
    cases = (torch.float32, ()), (torch.int64, (2, 2)), (torch.float64, (600_001,))
    found = {}
    with joined_learners() as learners:
        for dtype, shape in cases:
            values = torch.arange(1, 1 + np.prod(shape), dtype=dtype).view(shape)
            total = learners.sum_(values * (RANK + 1))
            found[str(dtype)] = torch.equal(total, values * sum(range(COUNT + 1)))
        found |= {"all": learners.gather(RANK), "first": learners.gather_on_first(RANK)}
        return found | {"shares memory": learners._machine is not None}


def sums_between_machines(folder):
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1"):
        return sums(folder)


def out_of_step(folder):
    try:
        with joined_learners() as learners:
            learners.sum_(torch.zeros(5 if RANK == 1 else 4))
    except keelrl.errors.WorkerError as error:
        return str(error)


def one_dies(folder):
    settings = SMALL_PPO | {"checkpoint_every": 96, "capture": "never"}
    with keelrl.Trainer("ppo", "CartPole-v1", out=folder / "run", **settings) as trainer:
        for progress in trainer:
            if RANK == 1 and progress.steps == 144:
                os._exit(9)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    findings = {name: globals()[name](folder) for name in sys.argv[2:]}
    (folder / f"rank-{RANK}.json").write_text(json.dumps(findings), encoding="utf-8")
