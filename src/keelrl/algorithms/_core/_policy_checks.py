"""What a config asks of a policy, and whether the one that `build` left can give it."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from keelrl._support import capability, located, unknown_name
from keelrl.algorithms._core._own_settings import delegated
from keelrl.algorithms._core._parts import weights_in
from keelrl.nn import (
    Policy,
    QPolicy,
    Traits,
    asked_traits,
    has_own_explore,
    missing_mask,
    require_fit,
)
from keelrl.specs import leaf_specs, mask_frames

if TYPE_CHECKING:
    from keelrl.algorithms._core._algorithm import Algorithm


def traits_to_ask(algorithm: Algorithm) -> Traits:
    masked, recurrent = (capability(algorithm.config, name) for name in ("masked", "recurrent"))
    if masked and mask_frames(algorithm.obs_spec, algorithm.action_spec) is None:
        raise ValueError(missing_mask(algorithm.obs_spec, algorithm.action_spec))
    return replace(
        asked_traits.get(),
        critic_keys=_critic_keys(algorithm),
        masked=masked is not False,
        fetches_mask=bool(masked),
        gsde=bool(delegated(algorithm, "gsde")),
        gsde_steps=int(delegated(algorithm, "gsde_steps")),
        recurrent=recurrent or None,
        recurrent_size=algorithm.config.recurrent_size if recurrent else Traits.recurrent_size,
    )


def _critic_keys(algorithm: Algorithm) -> tuple[str, ...]:
    keys, asked = tuple(capability(algorithm.config, "critic_keys") or ()), asked_traits.get()
    if not keys or keys == asked.critic_keys:  # a saved policy's spec has them taken out
        return keys
    parts = leaf_specs(algorithm.obs_spec)
    if not isinstance(parts, dict) or parts.keys() <= set(keys):
        raise ValueError(
            f"critic_keys needs a dict of observations with other entries for the actor, but "
            f"they are {algorithm.obs_spec}. Leave critic_keys out."
        )
    if unknown := [key for key in keys if key not in parts]:
        raise ValueError(f"critic_keys: {unknown_name('entry', unknown[0], parts)}")
    return keys


def check_policy(algorithm: Algorithm) -> None:
    policy = algorithm.policy
    if not isinstance(policy, Policy):
        raise TypeError(
            located(
                algorithm.build,
                f"self.policy must be a keelrl.nn.Policy, but it is a {type(policy).__name__}. "
                "Subclass Policy or ActorCritic, or pass your module as network=.",
            )
        )
    try:
        require_fit(policy, algorithm.obs_spec, algorithm.action_spec)
    except ValueError as error:
        raise ValueError(located(algorithm.build, str(error))) from None
    if asked_traits.get().gsde and not policy._traits.gsde:
        problem = "gsde is set, but self.policy was made without it, as one from a file is."
        raise ValueError(located(algorithm.build, f"{problem} Use init_from, or leave gsde out."))
    parts = algorithm._updater.parts
    held = {id(w) for optimizer in parts.optimizers.values() for w in weights_in(optimizer)}
    reachable = {id(w) for module in parts.modules.values() for w in module.parameters()}
    learns = any(id(weight) in held for weight in policy.parameters())
    if not learns and any(id(w) in held - reachable for w in algorithm._updater.replaced_weights):
        problem = "self.policy was replaced after its optimizer was made, so it would not learn."
        raise ValueError(located(algorithm.build, f"{problem} Set it before super().build()."))
    if algorithm._updater.network is not None and not policy._has_own_network:
        problem = "A network was given, but the policy that build made does not use it."
        raise ValueError(located(algorithm.build, f"{problem} Make it with self.make_policy."))
    if asked_traits.get().critic_obs_spec and policy._critic_view is None:
        problem = f"central_critic is set, but a {type(policy).__name__} has no critic."
        raise ValueError(f"{problem} Use an ActorCritic, or leave central_critic out.")
    if asked_traits.get().recurrent and (not policy._state_size or has_own_explore(policy)):
        problem = (
            f"recurrent is set, but a {type(policy).__name__} cannot have a memory. It needs "
            "the encoder from build_encoder, and sample_actions in place of its own explore."
        )
        raise ValueError(located(type(policy), problem))
    if not isinstance(policy, QPolicy) and algorithm.exploration_rate(0.0) is not None:
        problem = "exploration_rate is for a QPolicy. For another, override set_exploration."
        raise TypeError(located(algorithm.exploration_rate, problem))
