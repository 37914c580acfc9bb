"""Whether a policy keeps its score when `init_from` goes on with it.

A teacher's episodes are cloned, and each clone is trained on with its new algorithm's preset. It is
scored on the same episodes throughout: at the start, after the first update, and whenever the steps
have grown by a third and by 1,000. "unguarded" starts from the same weights, but with the preset's
own warm-up, temperature, epsilon and learning rate, and without critic_warmup and target_kl.
"""

from _common import SEEDS, print_setup  # isort: skip

import argparse
import tempfile
from pathlib import Path
from statistics import median

import keelrl
from keelrl.training import record

TEACHERS = {"CartPole-v1": "ppo", "Pendulum-v1": "sac"}
RECORDED, SCORED = 25, 32  # episodes
UNHELD = {"critic_warmup": 0, "max_actor_learning_rate": 0}
UNGUARDED = {
    "ppo": UNHELD | {"target_kl": None},
    "sac": UNHELD | {"warmup_steps": 1000, "temperature": 0.3},
    "dqn": {"warmup_steps": 1000, "initial_epsilon": 1.0, "learning_rate": 2e-3},
}
CASES = [
    ("CartPole-v1", "bc", "ppo"),
    ("Pendulum-v1", "bc", "ppo"),
    ("Pendulum-v1", "iql", "sac"),
    ("Pendulum-v1", "bc", "sac"),
    ("CartPole-v1", "dqn", "dqn"),
]


def score(policy, env):
    batch = keelrl.make_env(env, num_envs=SCORED)
    return keelrl.evaluate(policy, batch, episodes=SCORED).mean_return


def source_run(env, algorithm, seed, folder):
    """Made once for each folder."""
    out, dataset = folder / f"{env}-{algorithm}-{seed}", folder / f"{env}-episodes-v0"
    settings = {} if algorithm == "dqn" else {"dataset": dataset, "steps": 3000, "eval_every": 0}
    if settings and not dataset.exists():
        teacher = keelrl.train(TEACHERS[env], env, seed=10, out=folder / f"{env}-teacher")
        record(teacher.path, dataset, episodes=RECORDED, sample=True)
    if not out.exists():
        keelrl.train(algorithm, env, seed=seed, out=out, **settings)
    return out


def scores_along(algorithm, env, source, **settings):
    with (
        tempfile.TemporaryDirectory() as out,
        keelrl.Trainer(algorithm, env, init_from=source, out=out, **settings) as trainer,
    ):
        scores, due = [score(trainer.policy, env)], 0
        for progress in trainer:
            if progress.updates and progress.steps >= due:
                scores.append(score(trainer.policy, env))
                due = max(progress.steps * 4 / 3, progress.steps + 1000)
        return [*scores, score(trainer.policy, env)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="how many")
    seeds = SEEDS[: parser.parse_args().seeds]
    print_setup()
    print("Medians over the seeds, and the lowest score of any seed")
    with tempfile.TemporaryDirectory() as folder:
        for env, first, second in CASES:
            sources = [source_run(env, first, seed, Path(folder)) for seed in seeds]
            before = median(score(source, env) for source in sources)
            print(f"{first} into {second} on {env}: the source scores {before:.0f}")
            for name, settings in {"default": {}, "unguarded": UNGUARDED[second]}.items():
                runs = [scores_along(second, env, sources[n], seed=n, **settings) for n in seeds]
                start, lowest, end = map(
                    median, zip(*((r[0], min(r), r[-1]) for r in runs), strict=True)
                )
                worst = min(map(min, runs))
                figures = f"start {start:.0f}, lowest {lowest:.0f} ({worst:.0f}), end {end:.0f}"
                print(f"  {name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
