"""Whether a policy suits an environment, and if not, why."""

from typing import TYPE_CHECKING

from keelrl.nn._central import split_spec
from keelrl.specs import MASK, Box, Spec, discrete_sizes, first_difference, leaf_specs

if TYPE_CHECKING:
    from keelrl.nn._policy import Policy


def require_fit(policy: "Policy", obs_spec: Spec, action_spec: Spec) -> None:
    """Refuse an environment that `policy` was not made for."""
    obs_spec, _ = split_spec(obs_spec, policy._traits.critic_keys)
    if problem := misfit((policy.obs_spec, policy.action_spec), (obs_spec, action_spec)):
        raise ValueError(f"{problem} Use the environment that the policy was made for.")


def misfit(policys: tuple[Spec, Spec], envs: tuple[Spec, Spec]) -> str | None:
    """How two pairs of observation and action specs differ, other than in observation bounds."""

    def alike(one: Spec, other: Spec) -> bool:
        if isinstance(one, Box) and isinstance(other, Box):
            return one.shape == other.shape
        return one == other

    found = first_difference(policys[0], envs[0], "obs", alike)
    found = found or first_difference(policys[1], envs[1], "action")
    return found and "The policy's {} is {}, but the environment's is {}.".format(*found)


def missing_mask(obs_spec: Spec, action_spec: Spec) -> str:
    """Why a policy for these specs cannot be masked."""
    if not (width := sum(discrete_sizes(action_spec))):
        return f"A mask needs discrete actions, but these are {action_spec}. Leave masked out."
    parts = leaf_specs(obs_spec)
    found = f"is {parts[MASK]}" if isinstance(parts, dict) and MASK in parts else "is missing"
    return (
        f'obs["{MASK}"] {found}, but {action_spec} needs one of shape ({width},), with an entry '
        "for each value of each discrete part. Give such a mask, or set masked=False."
    )
