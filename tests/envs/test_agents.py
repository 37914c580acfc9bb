"""PettingZoo's games, as one environment of joint observations and actions."""

import copy
import sys
from functools import partial

import numpy as np
import pytest
from games import Lifetimes, Nim, Shapes, Turns, late_joiner, repacked, seen
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper, OrderEnforcingWrapper, parallel_to_aec

from keelrl import make_env, tree
from keelrl.envs import EnvSource, examine_env
from keelrl.envs._pettingzoo.cycles import step_of
from keelrl.errors import EnvError
from keelrl.specs import Box


def summary(env, obs):
    """For the first game: who acts, the rewards, and who terminated and was truncated."""

    def names(key):
        return "".join(name for name, flag in zip(env.agents, obs[key][0], strict=True) if flag)

    return names("acts"), obs["reward"][0].tolist(), names("terminated"), names("truncated")


def one_game(source, **options):
    """The summary of the reset and of each step, with the steps themselves."""
    env = make_env(source, **options)
    summaries, steps = [summary(env, env.reset(seed=0))], []
    while not steps or not (steps[-1].terminated[0] or steps[-1].truncated[0]):
        steps.append(env.step(env.action_spec.zeros(env.num_envs)))
        env.obs_spec.check(steps[-1].final_obs, env.num_envs)
        summaries.append(summary(env, steps[-1].final_obs))
        assert len(steps) < 20
    assert summary(env, steps[-1].obs) == summaries[0]
    return summaries, steps


def views(steps, name):
    return [step.final_obs["observations"][name].item() for step in steps]


def edited(change, **arguments):
    """Lifetimes, with `change(game, *dicts)` applied to what each step returns."""

    class Edited(Lifetimes):
        def step(self, actions):
            self.agents = self._playing()
            result = super().step({agent: actions[agent] for agent in self.agents})
            change(self, *result)
            return result

    return Edited(**arguments)


LIFETIMES = [
    ("ab", [0, 0], "", ""),
    ("b", [1, 1], "a", ""),
    ("b", [0, 1], "", ""),
    ("", [0, 1], "b", ""),
]


def test_a_parallel_game_is_reset_once_when_its_last_agent_ends():
    game = Lifetimes()
    summaries, steps = one_game(game)
    assert summaries == LIFETIMES
    assert game.resets == 2
    assert game.received == [{"a": 0, "b": 0}, {"b": 0}, {"b": 0}]
    assert (views(steps, "a"), views(steps, "b")) == ([1, 1, 1], [1, 2, 3])
    assert [step.reward[0] for step in steps] == [1, 0.5, 0.5]
    assert (steps[-1].terminated[0], steps[-1].truncated[0]) == (True, False)


def test_an_agent_may_join_late_and_a_time_limit_truncates_the_game():
    summaries, steps = one_game(late_joiner)
    assert summaries == [
        ("a", [0, 0], "", ""),
        ("ab", [1, 0], "", ""),
        ("b", [1, 1], "a", ""),
        ("b", [0, 1], "", ""),
        ("", [0, 1], "", "b"),
    ]
    assert (steps[-1].terminated[0], steps[-1].truncated[0]) == (False, True)


def vanish(game, *dicts):
    for each in dicts[2:] if game.time == 1 else ():
        del each["a"]


def linger(game, observations, rewards, terminations, *_):
    game.agents = ["a", "b"]
    observations["a"], terminations["a"] = seen(game.time), True


def linger_in_silence(game, observations, *_):
    game.agents = ["a", "b"]
    observations["a"] = seen(game.time)


def leave_out(game, observations, _, terminations, truncations, infos):
    for each in (observations, terminations, truncations, infos) if game.time == 2 else ():
        each.clear()


@pytest.mark.parametrize("change", [vanish, linger, linger_in_silence, leave_out])
def test_a_parallel_game_may_keep_its_books_loosely(change):
    summaries, steps = one_game(edited(change))
    assert summaries == LIFETIMES
    assert views(steps, "a") == [1, 1, 1]


def test_an_agent_may_come_back():
    class Returning(Lifetimes):
        def _playing(self):
            return {0: ["a", "b"], 1: ["b"], 2: ["a", "b"], 3: []}[self.time]

    assert one_game(Returning)[0][1:] == [
        ("b", [1, 1], "a", ""),
        ("ab", [0, 1], "", ""),
        ("", [1, 1], "ab", ""),
    ]


def test_a_final_observation_survives_the_reuse_of_its_array():
    shared = seen(0)

    def reuse(game, observations, *_):
        shared[:] = game.time
        observations.update(dict.fromkeys(observations, shared))

    assert views(one_game(edited(reuse))[1], "a") == [1, 1, 1]


def test_ids_need_not_be_strings_and_keep_their_order():
    game = Lifetimes({10: (0, 1), 2: (0, 2)})
    assert make_env(game).agents == ("10", "2")
    assert one_game(game)[0][1] == ("2", [1, 1], "10", "")
    assert game.received == [{10: 0, 2: 0}, {2: 0}]
    assert make_env("Taxi-v4").agents is None


def test_the_filler_of_an_agent_that_has_not_joined_fits_its_space():
    class Later(Lifetimes):
        def observation_space(self, agent):
            odd = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Box(-3, -2, ())])
            return odd if agent == "never" else super().observation_space(agent)

    _, steps = one_game(Later({"a": (0, 1), "never": (9, 9)}))
    assert steps[0].obs["observations"]["never"] == (5, -2)


def test_agents_have_their_own_spaces():
    env = make_env(Shapes, num_envs=8)
    cues = env.reset(seed=0)["observations"]
    step = env.step({"small": cues["small"].argmax(1), "large": cues["large"] - 1})
    assert step.final_obs["reward"].tolist() == [[1, 1]] * 8
    assert len(set(cues["large"])) > 1
    with pytest.raises(ValueError, match=r'actions\["small"\]\[0\] is 3'):
        env.step({"small": [3] * 8, "large": [3] * 8})


TURNS = [
    ("A", [0, 0], "", ""),
    ("B", [0, 0], "", ""),
    ("A", [2, 0], "", ""),
    ("", [1, -1], "AB", ""),
]


def test_a_turn_is_paid_at_the_next_and_retiring_adds_no_step():
    summaries, steps = one_game(lambda: OrderEnforcingWrapper(Turns()))
    assert summaries == TURNS
    assert (views(steps, "A"), views(steps, "B")) == ([10, 11, 12], [20, 20, 21])


def test_an_agent_may_move_twice_while_the_others_payments_add_up():
    moves = ("A", (1, 10)), ("A", (2, 20)), ("B", (4, 40))
    assert one_game(Turns(moves, truncates=True))[0][1:] == [
        ("A", [1, 0], "", ""),
        ("B", [0, 30], "", ""),
        ("", [6, 40], "", "AB"),
    ]


class KeepsItsDead(Turns):
    def _was_dead_step(self, action):
        assert action is None


class DropsEveryone(Turns):
    def step(self, action):
        super().step(action)
        if self.terminations["A"]:
            self.agents = []


@pytest.mark.parametrize("game", [KeepsItsDead, DropsEveryone])
def test_a_turn_based_game_may_end_without_the_usual_last_turns(game):
    summaries, steps = one_game(game)
    assert summaries == TURNS
    assert views(steps, "B")[-1] == 21


def test_an_agent_that_vanishes_terminates_with_what_it_was_owed():
    class Vanishing(Turns):
        def _move(self, agent, action):
            super()._move(agent, action)
            if len(self.played) == 2:
                self.agents.remove("B")
                del self.rewards["B"], self._cumulative_rewards["B"]
            self.rewards.pop("B" if len(self.played) > 2 else None, None)

    game = Vanishing([("A", (0, 5)), ("A", (0, 0)), ("A", (1, 0))])
    assert one_game(game)[0][2:] == [("A", [0, 5], "B", ""), ("", [1, 0], "A", "")]


def test_an_agent_that_is_back_at_once_does_not_act_in_the_step_that_ends_it():
    class Respawning(Turns):
        def _move(self, agent, action):
            super()._move(agent, action)
            self.terminations["B"] |= len(self.played) == 1

        def _was_dead_step(self, action):
            if len(self.played) > 1:
                super()._was_dead_step(action)
            else:
                self.terminations["B"], self._cumulative_rewards["B"] = False, 0

    assert one_game(Respawning([("A", (0, -1)), ("B", (0, 3))]))[0][1:] == [
        ("", [0, -1], "B", ""),
        ("B", [0, 0], "", ""),
        ("", [0, 3], "AB", ""),
    ]


def test_what_is_paid_at_the_reset_is_reported_by_the_first_step():
    class Ante(Turns):
        def reset(self, seed=None, options=None):
            super().reset()
            self._cumulative_rewards["A"] = -7

    assert one_game(Ante)[0][:2] == [("A", [0, 0], "", ""), ("B", [-7, 0], "", "")]


def test_both_interfaces_of_one_game_pay_the_same():
    summaries, _ = one_game(lambda: parallel_to_aec(Lifetimes()))
    assert np.sum([each[1] for each in summaries], 0).tolist() == [1, 3]
    assert "".join(each[0] for each in summaries) == "abbb"
    assert "".join(each[2] for each in summaries) == "ab"


@pytest.mark.parametrize(("game", "states"), [(Lifetimes, [10, 20, 30]), (Turns, [1, 2, 3])])
def test_the_state_is_there_on_request_up_to_the_final_step(game, states):
    source = repacked(EnvSource.of(game).adapted(state=True))
    _, steps = one_game(source)
    assert [step.final_obs["state"].item() for step in steps] == states
    assert steps[-1].obs["state"].item() == 0


def test_the_state_is_optional_and_follows_its_declared_space():
    assert "state" not in make_env(EnvSource.of(Shapes).adapted(state=True)).reset()
    shadowed = Turns()
    shadowed.state = {}
    source = EnvSource.of(OrderEnforcingWrapper(shadowed)).adapted(state=True)
    assert "state" not in make_env(source).reset()
    game = Lifetimes()
    game.state_space = spaces.Box(0, 30, (1,))
    assert make_env(EnvSource.of(game).adapted(state=True)).obs_spec["state"] == Box(0, 30)
    game.state = lambda: pytest.fail("state was called")
    assert "state" not in one_game(game)[1][0].obs


def test_calls_and_info_keys_reach_the_game_through_its_wrappers():
    env = make_env(lambda: BaseParallelWrapper(Lifetimes()), num_envs=2, info_keys=["time"])
    env.reset()
    times = [env.step(env.action_spec.zeros(2)).info["time"].tolist() for _ in range(2)]
    assert times == [[[1, 1]] * 2, [[0, 2]] * 2]
    assert env.call("agents") == env.call("_playing") == [["b"]] * 2
    with pytest.raises(AttributeError, match="Did you mean 'spans'"):
        env.call("span")


def test_workers_play_the_same_games():
    source = EnvSource.of(partial(Nim, 7, "info")).adapted(masked=True)
    with source.open(3, workers=2) as pool, source.open(3) as serial:
        assert pool.agents == ("first", "second")
        np.testing.assert_equal(pool.reset(seed=1), serial.reset(seed=1))
        for _ in range(9):
            ours, theirs = (env.step(env.action_spec.zeros(3)) for env in (pool, serial))
            np.testing.assert_equal((ours.obs, ours.final_obs), (theirs.obs, theirs.final_obs))
        assert pool.call("stones") == [5] * 3
    assert source.make_shard(range(2, 4), "auto", ()).agents == ("first", "second")


@pytest.mark.slow
def test_a_game_that_is_lost_with_its_worker_truncates_whoever_was_playing():
    with make_env(Lifetimes, workers=1, restart_workers=True) as env:
        env.reset(seed=0)
        env.step(env.action_spec.zeros(1))
        env._processes[0]._process.kill()
        with pytest.warns(RuntimeWarning, match="restarted"):
            step = env.step(env.action_spec.zeros(1))
        assert summary(env, step.final_obs) == ("", [0, 0], "", "b")
        assert summary(env, step.obs) == LIFETIMES[0]


@pytest.mark.parametrize("game", [Nim, lambda: Nim(), Nim()])  # noqa: PLW0108
def test_the_camera_draws_each_position_and_the_final_one(game):
    with EnvSource.of(game).film() as camera:
        camera.env.reset(seed=0)
        stones = [camera.frame()[0, ::8, 0].sum() // 255]
        for action in (0, 2, 0, 0):
            camera.env.step({"first": [action], "second": [action]})
            stones.append(camera.frame()[0, ::8, 0].sum() // 255)
    assert (stones, camera.frames_a_second) == ([5, 4, 1, 0, 4], 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda game, obs, *_: obs.update(b=seen(1, 2)), r'\["b"\] has shape \(2,\)'),
        (lambda game, obs, *_: obs.update(b=seen(np.nan)), r'\["b"\] holds NaN'),
        (lambda game, obs, rewards, *_: rewards.update(b=None), "reward of agent 'b' is None"),
        (lambda game, obs, rewards, *_: rewards.update(b=np.inf), "reward of agent 'b' is inf"),
        (lambda game, *_: game.agents.append("c"), "'c' is not one of possible_agents"),
    ],
)
def test_a_fault_names_its_agent(change, message):
    with pytest.raises(EnvError, match=f"Environment 0, at step 1: .*{message}"):
        one_game(edited(change))


def test_games_that_cannot_be_played_are_refused():
    nameless, old = Lifetimes(), Lifetimes()
    del nameless.possible_agents
    old.reset = lambda seed: {"a": seen(0)}
    with pytest.raises(TypeError, match="has no possible_agents"):
        make_env(nameless)
    with pytest.raises(EnvError, match=r"reset must return \(observations, infos\)"):
        make_env(old).reset()
    with pytest.raises(ValueError, match="Two of possible_agents are named '1'"):
        make_env(Lifetimes({1: (0, 1), "1": (0, 1)}))
    with pytest.raises(EnvError, match="no agent can act after the reset"):
        make_env(Lifetimes({"a": (1, 2)})).reset()
    with pytest.raises(ValueError, match="recurrent"):
        EnvSource.of(Lifetimes).make(frame_stack=2)


@pytest.mark.parametrize("mask", ["observation", "info", "method"])
def test_the_check_plays_legal_moves_and_sees_rewards_that_cancel(mask):
    found = examine_env(partial(Nim, 9, mask), steps=40, info_keys=())
    assert not found.problems
    assert found.episodes > 3
    assert list(found.notes) == ([] if mask == "observation" else ["mask"])


def test_the_check_finds_a_games_faults():
    class Unseeded(Shapes):
        def reset(self, seed=None, options=None):
            return super().reset()

    assert "seed" in examine_env(Unseeded, steps=30, info_keys=()).problems
    found = examine_env(Lifetimes({"a": (0, 200), "b": (300, 301)}), steps=110, info_keys=())
    assert 'obs["observations"]["a"]' in found.list_problems()
    assert found.notes["idle"].endswith(": b.")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "text",
    [
        "pettingzoo.classic.connect_four_v3:env",
        "pettingzoo.classic.connect_four_v3",
        "classic/connect_four-v3",
        "classic/connect_four_v3",
        "pettingzoo:classic/connect_four",
    ],
)
def test_every_spelling_of_a_game_has_one_task_and_reopens(text):
    if "/" in text and not hasattr(sys.modules["pettingzoo"], "aec_registry"):
        pytest.skip("This release of PettingZoo has no registry.")
    source = EnvSource.of(text)
    assert (source.task, source.label) == ("connect_four_v3",) * 2
    assert (source.is_live, source.registration) == (False, None)
    assert EnvSource.of(source.name).name == source.name
    with repacked(source).open(2) as env:
        assert env.agents == ("player_0", "player_1")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_wrong_name_is_answered_with_the_right_one():
    with pytest.raises(ValueError, match=r"Did you mean 'pettingzoo\.classic\.connect_four_v3'"):
        make_env("pettingzoo.classic.connect_four_v2")
    with pytest.raises(ValueError, match="Did you mean 'raw_env'"):
        make_env("pettingzoo.classic.connect_four_v3:rawenv")
    with pytest.raises(ValueError, match="with its package"):
        make_env("connect_four_v3")


def test_a_game_loads_from_a_file_or_a_module():
    for text in (f"{sys.modules['games'].__file__}:Turns", "games:Turns"):
        assert one_game(text)[0] == TURNS
        assert EnvSource.of(text).task is None


@pytest.mark.slow
def test_mpe_plays_as_it_does_alone():
    pytest.importorskip("mpe2")
    source = EnvSource.of("mpe2.simple_reference_v3").adapted(state=True)
    assert source.name == "mpe2.simple_reference_v3:parallel_env"
    alone, rng = sys.modules["mpe2.simple_reference_v3"].parallel_env(), np.random.default_rng(0)
    with source.open() as env:
        env.reset(seed=0)
        alone.reset()
        alone.unwrapped.world = copy.deepcopy(env.call("world")[0])
        for _ in range(25):
            actions = env.action_spec.sample(1, rng=rng)
            step = env.step(actions)
            obs, rewards, *_ = alone.step(tree.take(actions, 0))
            np.testing.assert_equal(tree.take(step.final_obs["observations"], 0), obs)
            np.testing.assert_equal(step.final_obs["reward"][0], seen(*rewards.values()))
            np.testing.assert_equal(step.final_obs["state"][0], alone.state())
        assert step.truncated[0]
    with source.film() as camera:
        camera.env.reset(seed=0)
        assert camera.frame().shape == (700, 700, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name",
    [
        "pettingzoo.classic.rps_v2",
        "mpe2.simple_tag_v4",
        pytest.param(
            f"pettingzoo.butterfly{'.knights_archers_zombies' * 2}", marks=pytest.mark.slow
        ),
    ],
)
def test_a_converted_game_gives_what_its_own_step_does(name):
    module = pytest.importorskip(name)
    ours, theirs, rng = module.parallel_env(), module.parallel_env(), np.random.default_rng(0)
    step = step_of(ours)
    assert step != ours.step
    for game in (ours, theirs):
        game.reset(seed=0)
    while theirs.agents:
        actions = {agent: rng.integers(theirs.action_space(agent).n) for agent in theirs.agents}
        np.testing.assert_equal(step(actions), theirs.step(actions))
        assert ours.agents == theirs.agents
