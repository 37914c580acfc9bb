"""The settings that every algorithm has."""

from dataclasses import dataclass

from keelrl._capture import MODES
from keelrl._support import Schedule, Settings, setting
from keelrl.nn import ACTIVATIONS, PRECISIONS


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(Settings):
    rollout_steps: int = setting(128, "steps in each environment between updates", at_least=1)
    learning_rate: float = setting(3e-4, "the optimizer's step size", above=0, at_most=1e30)
    anneal: bool = setting(False, "lower each learning rate linearly to zero over the run")
    learning_rate_schedule: Schedule = setting(  # noqa: RUF009
        None, "in place of anneal: constant, linear, cosine, factors such as 1 1 0, or file.py:name"
    )
    critic_warmup: int = setting(
        0, "the run's first steps, in which only the critics learn; for fine-tuning", at_least=0
    )
    max_actor_learning_rate: float = setting(
        0.0, "a limit on learning_rate for the actor alone; 0 is none; for fine-tuning", at_least=0
    )
    max_grad_norm: float = setting(0.5, "clip the gradient to this norm; 0 never clips", at_least=0)
    gamma: float = setting(0.99, "the discount factor", at_least=0, at_most=1)
    normalize_obs: bool = setting(True, "standardize observations that are not images or discrete")
    replace_outliers: bool = setting(
        True, "replace a rare observation or reward that is far beyond the others"
    )
    frame_stack: int = setting(
        1, "how many of the latest observations the policy sees", at_least=1, at_most=1024
    )
    hidden: tuple[int, ...] = setting(
        (64, 64), "the widths of each MLP's hidden layers", at_least=1, at_most=2**15
    )
    critic_hidden: tuple[int, ...] | None = setting(
        None, "those of the critics, if they differ", at_least=1, at_most=2**15
    )
    activation: str = setting("tanh", "the hidden layers' activation", choices=ACTIVATIONS)
    recurrent: str | None = setting(None, "give the policy a memory", choices=("gru", "lstm"))
    recurrent_size: int = setting(64, "the width of that memory", at_least=1, at_most=2**13)
    sequence_length: int = setting(
        16, "the steps that its gradients flow back through", at_least=1, at_most=2**12
    )
    masked: bool | None = setting(
        None, 'take only legal actions; by default, if there is an obs["action_mask"]'
    )
    gsde: bool = setting(False, "explore with smooth, state-dependent noise (gSDE)")
    gsde_steps: int = setting(
        0, "steps between its draws; 0 draws for each rollout, or off-policy every 32", at_least=0
    )
    critic_keys: tuple[str, ...] | None = setting(
        None, "entries of the observation for the critic alone; by default, Isaac Lab's critic"
    )
    precision: str = setting(
        "float32", "the arithmetic of updates; the others are faster on a GPU", choices=PRECISIONS
    )
    capture: str = setting(
        "auto", "replay updates as machine code; auto leaves your own code eager", choices=MODES
    )
