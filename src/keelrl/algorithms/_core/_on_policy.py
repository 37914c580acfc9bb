"""The base of algorithms that learn from each fresh rollout, and then drop it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from keelrl import tree
from keelrl._arrays import like, to_numpy
from keelrl._capture import refuse
from keelrl._support import Schedule, capability, located, setting, whole_number
from keelrl.algorithms._core._advantages import advantages_and_targets, scaled_rewards
from keelrl.algorithms._core._algorithm import Algorithm
from keelrl.algorithms._core._config import AlgorithmConfig
from keelrl.algorithms._core._early_stop import mean_kl
from keelrl.algorithms._core._estimator import Estimator
from keelrl.algorithms._core._rates import adapt, adapting
from keelrl.algorithms._core._samples import count_of, shuffled, shuffled_sequences, step_id_in
from keelrl.nn import DEFAULT_LOG_STD, OPTIMIZERS, ActorCritic, Normalizer, Policy, to_tensor
from keelrl.records import Context, Rollout, Samples


@dataclass(frozen=True, kw_only=True)
class OnPolicyConfig(AlgorithmConfig):
    """The settings of every on-policy algorithm. `keelrl train ALGO --help` explains each."""

    optimizer: str = setting("adam", "the optimizer", choices=tuple(OPTIMIZERS))
    entropy_coef: float = setting(0.0, "the weight of the entropy bonus", at_least=0)
    entropy_coef_schedule: Schedule = setting(  # noqa: RUF009
        None, "how that changes over the run, given as learning_rate_schedule is"
    )
    value_coef: float = setting(0.5, "the weight of the critic's loss", at_least=0)
    normalize_reward: bool = setting(True, "scale rewards so that returns are of size one")
    normalize_advantage: bool = setting(True, "standardize the advantages of each rollout")
    adaptive_kl: float = setting(
        0.0, "adapt the learning rate to keep approx_kl near this; 0 does not", at_least=0
    )
    target_kl: float | None = setting(
        None, "stop a rollout's epochs once approx_kl is 1.5 times this; 0 never does", at_least=0
    )
    central_critic: bool = setting(
        False, "with several agents, let the critic see env.state(), or all their observations"
    )
    log_std: float = setting(
        DEFAULT_LOG_STD,
        "the initial log standard deviation of continuous actions",
        at_least=-20,
        at_most=20,
    )


class OnPolicyAlgorithm(Algorithm):
    """Learns from each rollout that its policy has just collected. That is an `ActorCritic`.

    `learn` gets a `Rollout` of tensors, `[time, env, ...]`, which it may keep or change. The
    simplest `learn` takes a gradient step itself, and is captured whole. For epochs of minibatches,
    write `learn_minibatch(self, batch)` too, and have `learn` call `fit`. Then each minibatch's
    step is captured, and `learn` is ordinary Python.

    The observation normalizers take in each rollout after `learn`, so that within it the policy is
    exactly the one that acted. `estimate_advantages` moves them sooner.
    """

    Config = OnPolicyConfig
    _open_returns: Any = np.zeros(0)  # each environment's discounted return so far

    def update(self, rollout: Rollout, *, progress: float = 0.0) -> dict[str, float]:
        """Learn from a rollout that `policy` has just collected.

        Args:
            rollout: As from `Collector.collect`. One of tensors is learned from on its device,
                which only the end of this call waits for.
            progress: The share of the run that lay before it, for `anneal` and the schedules.

        Returns:
            What `learn` returned, as floats, with the first optimizer's `learning_rate`, each
            setting that has a schedule, and `explained_variance` if advantages were estimated.

        Raises:
            DivergedError: One of those is not finite.
        """
        if not hasattr(rollout, "raw_action"):
            raise TypeError("update takes a rollout, as from Collector.collect.")
        updater = self._updater
        updater.anneal(progress)
        if isinstance(rollout.reward, torch.Tensor):
            updater.stay_on_device()
        if getattr(rollout, "context", None) or self.policy._traits.recurrent:
            rollout = _in_context(rollout, self.policy, updater.count)
        updater.unseen_obs, updater.diagnostics = rollout.obs, {}
        with updater.watching():
            tensors = _as_tensors(rollout, self.policy)
            if updater.step_name == "learn":
                results = updater.take_steps(1, tensors)
            else:
                results = updater.learn_in_python(tensors)
        self._update_normalizers()
        updater.transitions += tensors.reward.numel() * updater.learners.count  # type: ignore[attr-defined]
        results.pop("td_error", None)
        diagnostics = {name: x for name, x in updater.diagnostics.items() if name not in results}
        return updater.report(results | diagnostics)

    def estimate_advantages(
        self, rollout: Rollout, gae_lambda: float, *, log_probs: bool = False
    ) -> Samples:
        """Generalized advantage estimates (arXiv:1506.02438), as flat samples.

            delta[t]     = reward[t] + gamma * V(next_obs[t]) - V(obs[t])
            advantage[t] = delta[t] + gamma * gae_lambda * advantage[t + 1]
            target[t]    = advantage[t] + V(obs[t])

        V is `policy.value`, and 0 after a termination. Either kind of ending stops the sum.
        This also updates the policy's normalizers, and applies `normalize_reward` and
        `normalize_advantage`, so call it once for each rollout. The metrics gain
        `explained_variance`, which is `1 - Var(target - V(obs)) / Var(target)`.

        Args:
            rollout: Of tensors, as `learn` gets it.
            gae_lambda: From 0, for one-step errors, to 1, for whole returns.
            log_probs: Also give `old_log_prob`, from before the normalizers move.
        """
        refuse("it calls estimate_advantages. Move the gradient step into learn_minibatch")
        policy, config, updater = self.policy, self.config, self._updater
        is_in_parts = updater.step_name != "learn"
        capture: Any = updater.capture if is_in_parts else _as_it_is
        estimator = Estimator(policy, capture, updater.precision)
        old_log_prob, value = estimator.log_probs_and_values(rollout) if log_probs else (None, None)
        self._update_normalizers()
        fields: Any = rollout.reward, rollout.terminated, rollout.truncated
        if not updater.is_on_device:
            fields, capture = map(to_numpy, fields), _as_it_is
        reward, terminated, truncated = fields
        with torch.no_grad():
            if config.normalize_reward:
                statistics = getattr(policy, "return_statistics", None) or self._return_statistics
                arguments = reward, terminated | truncated, self._open_returns_for(reward)
                reward = capture(scaled_rewards)(statistics, *arguments, config.gamma)
            values = estimator.values(rollout, truncated, None if _normalizes(policy) else value)
            settings = config.gamma, gae_lambda, config.normalize_advantage
            outcome = reward, terminated, truncated
            advantage, target, share = capture(advantages_and_targets)(outcome, values, *settings)
        updater.diagnostics = {"explained_variance": share}
        clips_values = getattr(config, "clip_range_vf", None)
        return Samples(
            obs=tree.flatten_time(rollout.obs),
            raw_action=tree.flatten_time(rollout.raw_action),
            advantage=to_tensor(advantage, policy.device),
            target=to_tensor(target, policy.device),
            old_log_prob=old_log_prob,
            old_value=to_tensor(values[0].ravel(), policy.device) if clips_values else None,
        )

    def fit(
        self, samples: Any, *, epochs: int = 1, minibatch_size: int | None = None
    ) -> dict[str, Any]:
        """Call your `learn_minibatch` on shuffled minibatches, and return its last results.

        For a recurrent policy, it shuffles sequences of up to `config.sequence_length` steps.
        With `config.target_kl`, it stops at the first step whose "approx_kl" is too large, and the
        networks and optimizers are left as they were before that step.

        Args:
            samples: A `Samples`, or any dataclass or dict of tensors with one row a transition.
            epochs: The passes over the samples.
            minibatch_size: The most rows in a minibatch. Each pass is cut into equal parts, so
                that none is a tiny remainder. The default is all rows at once. With several
                learners it counts over all of them.

        Raises:
            TypeError: The class has no `learn_minibatch`.
        """
        updater, count = self._updater, count_of(samples)
        if updater.step_name == "learn":
            problem = "fit calls learn_minibatch(self, batch) for each gradient step. Write one."
            raise TypeError(located(type(self), problem))
        epochs = whole_number("epochs", epochs, at_least=1)
        size = (
            count if minibatch_size is None else min(updater.learners.share(minibatch_size), count)
        )
        if not (stop := updater.early_stop):
            return self._take_passes(samples, count, size, epochs)
        stop.reset(self.policy.device, is_first=not updater.has_stepped)
        for _ in range(epochs):
            results = self._take_passes(samples, count, size, 1)
            if updater.recount():
                break
        return results

    def default_policy(self) -> Policy:
        return self.make_policy(ActorCritic)

    def _take_passes(self, samples: Any, count: int, size: int, epochs: int) -> dict[str, Any]:
        config, updater, device = self.config, self._updater, self.policy.device
        if self.policy._traits.recurrent and (step_id := step_id_in(samples)) is not None:
            size = whole_number("minibatch_size", size, at_least=1)
            length = min(config.sequence_length, config.rollout_steps, size)
            passes = shuffled_sequences(step_id, length, size, epochs, updater.rng)
        elif size == count:
            return updater.take_steps(epochs, samples)
        else:
            size = whole_number("minibatch_size", size, at_least=1)
            passes = shuffled(count, size, epochs, updater.rng, device)
        results: dict[str, Any] = {}
        for minibatches in passes:
            results |= updater.take_steps(len(minibatches), samples, minibatches)
        return results

    def _finish_building(self) -> None:
        if not getattr(self.policy, "return_statistics", None):  # only an ActorCritic has its own
            self._return_statistics = Normalizer()
        if capability(self.config, "adaptive_kl"):
            self._rate_factor = adapting(self._updater.parts.optimizers, self.device)
        super()._finish_building()

    def _is_before(self, steps: int) -> bool:
        return self._updater.transitions < steps

    def _after_step(self, results: Any) -> dict[str, torch.Tensor]:
        if not capability(self.config, "adaptive_kl"):
            return {}
        config, updater, kl = self.config, self._updater, mean_kl(self, results, "adaptive_kl")
        if stop := updater.early_stop:  # the steps after the one that stops count for nothing
            kl = torch.where(stop.goes_on, kl, config.adaptive_kl)
        if not updater.held:  # an actor that stands still would drive the rate to its limit
            adapt(self._rate_factor, kl, config.adaptive_kl, config.learning_rate)
        first = next(iter(updater.parts.optimizers.values()))
        return {"learning_rate": first._rate.tensor * self._rate_factor}

    def _update_normalizers(self) -> None:
        obs, self._updater.unseen_obs = self._updater.unseen_obs, None
        if obs is not None:
            self._updater.update_normalizers(obs)

    def _open_returns_for(self, reward: Any) -> Any:
        """One for each of its environments, and in the same place."""
        found = self._open_returns
        if found.shape != reward.shape[1:]:
            found = np.zeros(reward.shape[1:])
        if not isinstance(reward, torch.Tensor):
            found = to_numpy(found)
        elif not (isinstance(found, torch.Tensor) and found.device == reward.device):
            found = like(to_numpy(found), reward)
        if found is not self._open_returns:
            self._open_returns = found
        return found


def _as_it_is(function: Any) -> Any:
    return function


def _normalizes(policy: Policy) -> bool:
    """Whether its values change when its normalizers take in a rollout."""
    view = policy._critic_view
    return bool(policy.obs_normalizers or (view and view.normalizers))


def _in_context(rollout: Rollout, policy: Policy, updates: int) -> Rollout:
    obs, next_obs = (dict(getattr(rollout, name, {})) for name in ("context", "next_context"))
    if policy._state_size:
        if "state" not in obs:
            raise ValueError("The rollout holds no recurrent state. Collect it with this policy.")
        # Down each environment in turn, with a gap after each ending and between rollouts.
        gaps = rollout.terminated | rollout.truncated
        gaps[-1] = True
        strides = (1 + gaps).T.ravel()
        ids = strides.cumsum(0) - strides + 2 * len(strides) * updates
        obs["step_id"] = ids.reshape(gaps.T.shape).T
    return replace(
        rollout,
        obs=Context(obs, obs=rollout.obs),
        next_obs=Context(next_obs, obs=rollout.next_obs),
    )


def _as_tensors(rollout: Rollout, policy: Policy) -> Rollout:
    """A copy, since the collector writes over its arrays."""
    obs, next_obs = (policy.to_tensors(part) for part in (rollout.obs, rollout.next_obs))
    others = ("raw_action", "reward", "terminated", "truncated")
    device = policy.device
    fields = {name: to_tensor(getattr(rollout, name), device) for name in others}
    action = tree.map_leaves(lambda leaf: to_tensor(leaf, device), rollout.action)
    fields |= {"obs": obs, "action": action, "next_obs": next_obs}
    if device.type == "cpu" or isinstance(rollout.reward, torch.Tensor):
        fields = tree.map_leaves(torch.clone, fields)
    return Rollout(**fields)  # type: ignore[arg-type]
