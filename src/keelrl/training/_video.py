"""Films one episode, as a GIF or an MP4."""

import io
import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from keelrl._storage import write_atomically
from keelrl._support import require
from keelrl.envs import Camera, EnvSource
from keelrl.records import Array
from keelrl.training._players import Player

_MOST_GIF_RATE = 30  # frames a second; browsers slow a GIF down that asks for much more
_MOST_GIF_SECONDS = 60  # it is built in memory


def film(player: Player, source: EnvSource, path: Path, *, seed: int, max_steps: int) -> None:
    encode = _encoder(path)
    with source.film(player.preprocessing.frame_stack) as camera, player.at_home_in(camera.env):
        frames = _episode(player, camera, seed, max_steps)
        video = encode(frames, camera.frames_a_second)
    write_atomically(path, video)


def _episode(player: Player, camera: Camera, seed: int, max_steps: int) -> Iterator[Array]:
    rng = np.random.default_rng(seed)
    obs = camera.env.reset(seed=seed)
    yield camera.frame()
    for age in range(max_steps):
        step = camera.env.step(player.act(obs, camera.env, rng, np.array([age == 0])))
        player.note(step, camera.env)
        yield camera.frame()
        if step.terminated[0] or step.truncated[0]:
            return
        obs = step.obs


def _encoder(path: Path) -> Callable[[Iterator[Array], float], bytes]:
    encoders = {".gif": (_gif, "PIL.Image"), ".mp4": (_mp4, "imageio_ffmpeg")}
    if path.suffix.lower() not in encoders:
        raise ValueError(f"The video's name is {path.name}. End it in .gif or .mp4.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The video's folder {path.parent} does not exist. Make it first.")
    encode, module = encoders[path.suffix.lower()]
    library = require(module, extra="video", purpose=f"Writing {path.name}")
    return lambda frames, rate: encode(library, frames, rate)


def _gif(pillow: Any, frames: Iterator[Array], rate: float) -> bytes:
    stride = int(np.ceil(rate / _MOST_GIF_RATE))
    kept = itertools.islice(frames, 0, max(round(_MOST_GIF_SECONDS * rate), 1), stride)
    first, *others = (pillow.fromarray(frame).quantize() for frame in kept)
    if next(frames, None) is not None:
        warnings.warn(
            f"The GIF ends after {_MOST_GIF_SECONDS} seconds. An .mp4 holds the whole episode.",
            RuntimeWarning,
            stacklevel=2,
        )
    with io.BytesIO() as file:
        milliseconds = round(1000 * stride / rate, -1)  # the format counts in hundredths
        first.save(file, "GIF", save_all=True, append_images=others, duration=milliseconds, loop=0)
        return file.getvalue()


def _mp4(ffmpeg: Any, frames: Iterator[Array], rate: float) -> bytes:
    first = next(frames)
    height, width, _ = first.shape
    padding = (0, height % 2), (0, width % 2), (0, 0)  # players need even sides
    size = width + width % 2, height + height % 2
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "video.mp4")
        with closing(ffmpeg.write_frames(str(file), size, fps=rate, macro_block_size=2)) as writer:
            writer.send(None)
            for frame in itertools.chain([first], frames):
                writer.send(np.pad(frame, padding, "edge"))
        return file.read_bytes()
