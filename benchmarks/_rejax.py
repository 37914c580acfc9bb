"""rejax's side of training_speed.py: a whole run, compiled by JAX as one program.

Where its work differs from keelrl's:
- PPO clips each element of the gradient rather than its norm, clips the value loss too, and
  standardizes advantages in each minibatch rather than once a rollout.
- DQN blends 1% of the weights into the target each step, where keelrl copies them.
- It treats a time limit as the end, so it never values an episode's last observation.
- It keeps no episode returns and no losses. Its time includes drawing the first weights.
"""

import time
import warnings

import jax
import rejax
from rejax.buffers import ReplayBuffer


def draw_rows(self, num, rng):
    """With replacement, as keelrl draws. rejax's own draw costs time for each row of capacity."""
    chosen = jax.random.randint(rng, shape=(num,), minval=0, maxval=self.num_entries)
    return self.data._make(field[chosen] for field in self.data)


def ppo(ours):
    return rejax.PPO, {
        "num_steps": ours["rollout_steps"],
        "num_minibatches": ours["num_envs"] * ours["rollout_steps"] // ours["minibatch_size"],
        "num_epochs": ours["epochs"],
        "gae_lambda": ours["gae_lambda"],
        "clip_eps": ours["clip_range"],
        "ent_coef": ours["entropy_coef"],
        "vf_coef": ours["value_coef"],
        "max_grad_norm": ours["max_grad_norm"],
        "agent_kwargs": {"activation": ours["activation"], "hidden_layer_sizes": ours["hidden"]},
    }


def off_policy(ours):
    return {
        "batch_size": ours["batch_size"],
        "buffer_size": ours["buffer_size"],
        "fill_buffer": -1,  # with 0, DQN would skip the first update
        "agent_kwargs": {"activation": ours["activation"]},
    }


def sac(ours):
    own = {"hidden_layer_sizes": ours["hidden"], "polyak": 1 - ours["tau"]}
    return rejax.SAC, off_policy(ours) | own


def dqn(ours):
    assert tuple(ours["hidden"]) == (64, 64), "rejax's DQN has no other widths"
    return rejax.DQN, off_policy(ours) | {
        "ddqn": ours["double"],
        "eps_end": ours["final_epsilon"],
        "exploration_fraction": ours["exploration_fraction"],
    }


def prepare(work):
    warnings.filterwarnings("ignore", "Explicitly requested dtype int64")  # by its DQN's buffer
    ReplayBuffer.sample = draw_rows
    kind, theirs = {"ppo": ppo, "sac": sac, "dqn": dqn}[work.algorithm](work.settings)
    theirs |= {name: work.settings[name] for name in ("num_envs", "learning_rate", "gamma")}
    agent = kind.create(env=work.env, total_timesteps=work.steps, eval_freq=work.steps, **theirs)
    agent = agent.replace(skip_initial_evaluation=True, eval_callback=lambda *_: None)
    train = jax.jit(agent.train)

    def turn(seed):
        key = jax.random.PRNGKey(seed)
        started = time.perf_counter()
        state, _ = jax.block_until_ready(train(key))
        seconds = time.perf_counter() - started
        learner = state.q_ts if work.algorithm == "dqn" else state.critic_ts
        return int(state.global_step), int(learner.step), seconds

    return turn
