"""Videos of an agent."""

import sys
from ctypes.util import find_library

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from processes import output_of
from toys import Counter

import keelrl
from keelrl.envs import EnvSource
from keelrl.nn import ActorCritic

Image = pytest.importorskip("PIL.Image")
ffmpeg = pytest.importorskip("imageio_ffmpeg")


class Brightening(Counter):
    """Draws a frame with odd sides that is 50 brighter at each step, on one reused array."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    canvas = np.zeros((15, 21, 3), np.uint8)

    def render(self):
        self.canvas[:] = 50 * self.count
        return self.canvas if self.render_mode == "rgb_array" else None


def untrained(source):
    with keelrl.make_env(source) as env:
        return ActorCritic(env.obs_spec, env.action_spec, hidden=[], seed=0)


def frames_of(gif):
    with Image.open(gif) as image:
        return [image.seek(n) or np.array(image.convert("RGB")) for n in range(image.n_frames)]


def test_a_gif_shows_each_step_of_one_episode(tmp_path):
    keelrl.evaluate(untrained(Counter), Brightening, episodes=1, video=tmp_path / "é a.gif")
    assert [frame.mean() for frame in frames_of(tmp_path / "é a.gif")] == [0, 50, 100, 150]
    with Image.open(tmp_path / "é a.gif") as image:
        assert image.info["duration"] == 100


class Prepared(Counter):
    """Can draw only if it was told to as it was made."""

    metadata = Brightening.metadata

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode
        if render_mode == "rgb_array":
            self.canvas = np.zeros((8, 8, 3), np.uint8)

    render = Brightening.render


@pytest.mark.parametrize(
    "source",
    [
        Prepared,
        lambda render_mode=None: Prepared(render_mode),
        "Prepared-v0",
        "Late-v0",
        "Fixed-v0",
    ],
)
def test_the_render_mode_is_passed_to_whatever_takes_it(source, tmp_path, monkeypatch):
    class Lenient(Brightening):
        def __init__(self, length, render_mode=None):
            super().__init__(length)

    kinds = {"Prepared-v0": Prepared, "Late-v0": Brightening, "Fixed-v0": lambda: Lenient(3)}
    for name, kind in kinds.items():
        monkeypatch.setitem(gymnasium.registry, name, EnvSpec(name, kind))
    keelrl.evaluate(untrained(Counter), source, episodes=1, video=tmp_path / "a.gif")
    assert [frame.mean() for frame in frames_of(tmp_path / "a.gif")] == [0, 50, 100, 150]


def test_an_mp4_shows_each_step_of_one_episode(tmp_path):
    keelrl.evaluate(untrained(Counter), Brightening, episodes=1, video=tmp_path / "-a b.mp4")
    about, *frames = ffmpeg.read_frames(str(tmp_path / "-a b.mp4"))
    assert (about["size"], about["fps"]) == ((22, 16), 10)
    brightness = [np.frombuffer(frame, np.uint8).mean() for frame in frames]
    assert brightness == pytest.approx([0, 50, 100, 150], abs=3)


def test_filming_changes_no_score(tmp_path):
    policy, options = untrained("CartPole-v1"), {"episodes": 2, "sample": True}
    filmed = keelrl.evaluate(policy, "CartPole-v1", video=tmp_path / "a.gif", **options)
    assert (filmed.returns == keelrl.evaluate(policy, "CartPole-v1", **options).returns).all()
    assert frames_of(tmp_path / "a.gif")[0].shape == (400, 600, 3)


def test_an_atari_video_is_the_agents_own_game_in_colour():
    pytest.importorskip("ale_py")
    with EnvSource.of("ALE/Breakout-v5").film() as camera:
        camera.env.reset(seed=0)
        for actions in camera.env.action_spec.sample((100, 1), rng=np.random.default_rng(0)):
            seen = camera.env.step(actions).final_obs[0, -1]
        frame = camera.frame()
    assert frame.shape == (210, 160, 3)
    assert (frame[..., 0] != frame[..., 2]).any()
    shrunk = np.array(Image.fromarray(frame).convert("L").resize((84, 84), Image.Resampling.BOX))
    assert (np.abs(shrunk.astype(int) - seen)[76:78] > 60).sum() <= 4  # the paddle's rows


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (Brightening, "a.avi", "End it in .gif or .mp4"),
        (Brightening, "nowhere/a.gif", "folder.*does not exist"),
        (Counter, "a.gif", "draws no pictures"),
    ],
)
def test_a_video_that_cannot_be_made_says_why(source, name, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        keelrl.evaluate(untrained(Counter), source, video=tmp_path / name)
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_mujoco_trains_in_workers_and_is_filmed_with_no_screen(tmp_path):
    pytest.importorskip("mujoco")
    if sys.platform != "linux" or not find_library("EGL"):
        pytest.skip("needs Linux with EGL")
    train = "train", "ppo", "HalfCheetah-v5", "--steps", 1, "--workers", 2, "--out", "run"
    film = "eval", "run", "--episodes", 1, "--max-steps", 5, "--video", "a.gif"
    for command in train, film:
        output_of("-m", "keelrl", *command, cwd=tmp_path, DISPLAY="", WAYLAND_DISPLAY="")
    assert "num_envs = 16" in (tmp_path / "run" / "config.toml").read_text("utf-8")
    assert [frame.std() > 10 for frame in frames_of(tmp_path / "a.gif")] == [True] * 6


def test_mujocos_camera_follows_the_body():
    pytest.importorskip("mujoco")
    with EnvSource.of("HalfCheetah-v5").film() as camera:
        cheetah = camera.env._envs[0].unwrapped
        assert cheetah.model.camera(cheetah.mujoco_renderer.camera_id).name == "track"
