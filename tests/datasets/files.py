"""Small datasets, written by hand and by the real minari package, and read back whole."""

import json
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from processes import ROOT

from keelrl import tree
from keelrl.datasets import DatasetError, load_dataset
from keelrl.replay._bulk import all_transitions
from keelrl.specs import as_spec

h5py = pytest.importorskip("h5py")

SHARED = ROOT.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(
    not SHARED.is_dir(), reason=f"needs door-human-v2 and AgileRL's Pendulum file in {SHARED}"
)


def clean():
    """Three episodes that count up from 0, 10 and 20. The second terminates."""
    obs = np.float32([0, 1, 2, 10, 11, 20, 21, 22, 23])[:, None] * np.float32([1, -1])
    return {
        "observations": obs,
        "actions": np.linspace(-1, 1, 9, dtype=np.float32)[:, None],
        "rewards": np.arange(1, 10, dtype=np.float32),
        "terminals": np.arange(9) == 4,
        "timeouts": np.isin(np.arange(9), (2, 8)),
    }


def with_next(arrays):
    return arrays | {"next_observations": arrays["observations"] + np.float32([1, -1])}


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


def write_flat(path, arrays, **options):
    if path.suffix == ".npz":
        (np.savez_compressed if options else np.savez)(path, **arrays)
        return path
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return path


def random_episodes(obs_space, action_space, lengths, seed=0):
    """Every other one terminates, starting with the first."""
    rng = np.random.default_rng(seed)
    return [
        {
            "observations": as_spec(obs_space).sample(steps + 1, rng=rng),
            "actions": as_spec(action_space).sample(steps, rng=rng),
            "rewards": rng.integers(-8, 8, steps) / 4,
            "terminations": (np.arange(steps) == steps - 1) & (index % 2 == 0),
            "truncations": (np.arange(steps) == steps - 1) & (index % 2 == 1),
        }
        for index, steps in enumerate(lengths)
    ]


def write_with_minari(name, episodes, obs_space, action_space, **options):
    """Returns Minari's own dataset object, which lies under MINARI_DATASETS_PATH."""
    minari = pytest.importorskip("minari")
    buffers = [minari.data_collector.EpisodeBuffer(infos={}, **episode) for episode in episodes]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it asks for an author, and the like
        return minari.create_dataset_from_buffers(
            name, buffers, observation_space=obs_space, action_space=action_space, **options
        )


def edit_metadata(folder, **changes):
    path = folder / "metadata.json"
    metadata = json.loads(path.read_text(encoding="utf-8")) | changes
    path.write_text(json.dumps({k: v for k, v in metadata.items() if v is not None}), "utf-8")


def contents(data):
    """Every transition of a dataset or a buffer, in the order stored."""
    names = "obs", "action", "reward", "next_obs", "terminated"
    batches = list(all_transitions(getattr(data, "_buffer", data)))
    return SimpleNamespace(**{n: joined([getattr(batch, n) for batch in batches]) for n in names})


def joined(trees):
    return tree.map_leaves(lambda *parts: np.concatenate(parts), *trees)


def assert_same(ours, theirs):
    np.testing.assert_equal(vars(ours), vars(theirs))


def assert_holds(data, episodes):
    """`episodes` are objects like Minari's."""
    expected = SimpleNamespace(
        obs=joined([tree.take(e.observations, slice(-1)) for e in episodes]),
        action=joined([e.actions for e in episodes]),
        reward=joined([np.float32(e.rewards) for e in episodes]),
        next_obs=joined([tree.take(e.observations, slice(1, None)) for e in episodes]),
        terminated=joined([e.terminations for e in episodes]),
    )
    assert_same(contents(data), expected)
    assert data.info.returns == pytest.approx([np.sum(e.rewards, dtype=float) for e in episodes])


def pairs(data):
    held = contents(data)
    firsts = (obs.reshape(len(data), -1)[:, 0].tolist() for obs in (held.obs, held.next_obs))
    return list(zip(*firsts, strict=True))


def refusal(path, **options):
    with pytest.raises(DatasetError) as caught:
        load_dataset(path, **options)
    return str(caught.value)
