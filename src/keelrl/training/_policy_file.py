"""Builds a policy again from its file. `Policy.save` writes it."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from keelrl import _storage, nn
from keelrl._support import absolute_source, command_line, load_object, settings_of
from keelrl.errors import CheckpointError
from keelrl.nn import Network, Policy
from keelrl.specs import Spec, from_json
from keelrl.training._algorithm_source import AlgorithmSource
from keelrl.training._directory import RunDirectory


def load_policy(
    path: str | os.PathLike[str],
    *,
    network: Network | None = None,
    device: str | torch.device = "cpu",
    algorithm: Any = None,
    best: bool = False,
) -> Any:
    """Load the policy of a run: a `keelrl.nn.Policy`, or for several agents `AgentPolicies`.

    A policy with a network or a class of your own runs the Python file that it names, so load only
    runs that you trust.

    Args:
        path: The run's folder, its `policy.safetensors`, or a file from `Policy.save`.
        network: Your own network again, if it was given as an object or its file has moved. A
            module is copied, so one can serve to load several runs.
        device: Where the policy will run.
        algorithm: Your own algorithm again, as a class or `file.py:Name`. It is needed only if it
            builds a policy of its own, and no file names it or its file has moved.
        best: Load the policy of the run's best evaluation, and not its last.

    Raises:
        FileNotFoundError: There is no run at `path`, or with `best` it has had no evaluation.
        CheckpointError: The file is damaged, or its weights do not fit the network.
        ValueError: `network` or `algorithm` is needed and was not given.
    """
    target = nn.resolve_device(device)
    file = _best_of(Path(path).expanduser()) if best else Path(path).expanduser()
    remedy = "Copy it again from its run."
    if not file.is_file():
        directory = RunDirectory(file)
        file = directory.policy
        remedy = f"This writes it from a checkpoint: {command_line('keelrl', 'resume', path)}"
        if not file.exists():
            directory.require_run()
            raise CheckpointError(f"{file} does not exist yet. {remedy}")
    try:
        state = _storage.load(file)
    except (_storage.NewerFormatError, _storage.ForeignFileError):
        raise
    except CheckpointError as error:
        raise CheckpointError(f"{error} {remedy}") from error
    if state.get("kind") == "agents":
        groups = {group["name"]: group["agents"] for group in state["groups"]}
        policies = [_loaded(group["policy"], network, algorithm, file) for group in state["groups"]]
        return nn.AgentPolicies(groups, policies).to(target).eval()
    return _loaded(state, network, algorithm, file).to(target).eval()


def _best_of(path: Path) -> Path:
    directory = RunDirectory(path.parent if path.is_file() else path)
    if path.is_file() and path.name != directory.best.name:
        raise ValueError(f"best picks a policy from a run, but {path} is a file. Give the folder.")
    if not directory.best.exists():
        directory.require_run()
        raise FileNotFoundError(
            f"{directory.path} has no best policy, which is kept at each evaluation. "
            "Train with eval_every, or leave best out for the last policy."
        )
    return directory.best


def _loaded(state: dict[str, Any], network: Network | None, algorithm: Any, file: Path) -> Policy:
    if state.get("kind") not in (*nn.KINDS.values(), "algorithm", "class"):
        raise CheckpointError(
            f"{file} holds no policy that this keelrl knows. Give a run's folder."
        )
    network = network_again(network, state["own_network"] and (state.get("network") or True), file)
    traits = nn.Traits.from_json(state.get("traits", {}))
    with nn.opening_stored(), nn.seeded(0), nn.asking_for(traits):
        if isinstance(network, torch.nn.Module):
            network = copy.deepcopy(network)
        policy = _built(state, network, algorithm, file)
        nn.load_weights(policy, state["weights"])
        nn.load_attributes(policy, state.get("attributes", {}))
        nn.warn_of_other_layers(policy, state.get("layers"), f"The policy in {file}")
        policy._preprocessing = nn.Preprocessing(**state.get("preprocessing", {}))
        return policy


def _built(state: dict[str, Any], network: Network | None, algorithm: Any, file: Path) -> Policy:
    specs = _specs_in(state)
    policy: Policy
    if state["kind"] == "algorithm":
        kind = AlgorithmSource.stored(
            state["algorithm_name"], state["algorithm"], algorithm, file
        ).kind
        stored = {"masked": False, **state["settings"]}  # as before there were masks
        settings = {k: v for k, v in stored.items() if k in settings_of(kind.Config)}
        policy = kind(*specs, kind.Config(**settings), network=network, seed=state["seed"]).policy
    elif state["kind"] == "class":
        maker = state["class"] and load_object(state["class"], "policy")
        if not (isinstance(maker, type) and issubclass(maker, Policy)):
            raise CheckpointError(
                f"{file} holds the weights of a {state['name']}, but not how to build one. Read "
                'them with safetensors: their names begin with "weights/".'
            )
        args, kwargs = state["arguments"]
        kwargs = {name: nn.restored(value, network) for name, value in kwargs.items()}
        policy = maker(*nn.restored(args, network), **kwargs)
    else:
        name = next(name for name, kind in nn.KINDS.items() if kind == state["kind"])
        policy = getattr(nn, name)(*specs, network=network, seed=0, **state["options"])
    return policy


def saved_specs(path: Path) -> tuple[Spec, Spec] | None:
    """The observation and action specs in a policy's file, or None if it cannot be read."""
    try:
        return _specs_in(_storage.load(path))
    except (OSError, CheckpointError, KeyError):  # several agents have no one pair
        return None


def saved_options(path: Path) -> dict[str, Any]:
    """The arguments of one of our policies, as far as its file can be read."""
    try:
        options: dict[str, Any] = _storage.load(path).get("options", {})
    except (OSError, CheckpointError):
        return {}
    return options


def _specs_in(state: dict[str, Any]) -> tuple[Spec, Spec]:
    return from_json(state["obs_spec"]), from_json(state["action_spec"])


def network_again(given: Network | None, stored: str | bool, holder: Path) -> Network | None:
    """The network for a run or a policy's file, which names it, or says only whether it had one."""
    remedy = "Use --network file.py:Name, or from Python pass the same one again as network=."
    if given is not None and not stored:
        raise ValueError(f"{holder} was trained with the default network. Leave network= out.")
    if given is not None or not stored:
        return given
    if not isinstance(stored, str):
        raise ValueError(
            f"{holder} was trained with its own network, which a file cannot hold. {remedy}"
        )
    try:
        return absolute_source(stored, "network")
    except FileNotFoundError:
        raise FileNotFoundError(
            f"The network of {holder}, {stored}, is not found here. {remedy}"
        ) from None
