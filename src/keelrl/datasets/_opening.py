"""From whatever names a dataset to the reader of its layout."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from keelrl._support import command_line, whole_number
from keelrl.datasets._arrow import ArrowEpisodes
from keelrl.datasets._errors import DatasetError, inside
from keelrl.datasets._flat import FlatSource, is_flat
from keelrl.datasets._hdf5 import opened_hdf5
from keelrl.datasets._metadata import learnable_spec, read_json
from keelrl.datasets._minari import METADATA_KEYS, Hdf5Episodes, MinariSource
from keelrl.datasets._npz import opened_npz
from keelrl.datasets._source import Source, Wanted
from keelrl.specs import as_spec

METADATA, MAIN_FILE = "metadata.json", "main_data.hdf5"
MINARI_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")

_HDF5_SUFFIXES = (".h5", ".hdf5")
_FORMATS = "Give a flat HDF5 or .npz file, or a Minari dataset."
# What else turns up where a dataset was expected, by its first bytes.
_OTHER_FORMATS = {
    b"\x80": "is a pickle, and nothing is ever unpickled. Save its arrays with numpy.savez.",
    b"version https://git-lfs": "is only Git LFS's pointer to the file. Run: git lfs pull",
    b"\x93NUMPY": "is a single array. Save all the fields in one file, with numpy.savez.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
    b"PAR1": "is a Parquet table, and not in a Minari folder. Save its columns with numpy.savez.",
    b"ARROW1": "is an Arrow table, and not in a Minari folder. Save its columns with numpy.savez.",
    b"<!DOCTYPE html": "is a web page, as a failed download leaves. Download the dataset again.",
}


def minari_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def locate(given: str | os.PathLike[str]) -> Path:
    """The absolute path of a dataset's file, or of a Minari dataset's `data` folder."""
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"Expected the path of a dataset or a Minari id, but got {given!r}.")
    if not os.fspath(given):  # which would be read as the current folder
        raise ValueError("The dataset's path is empty. Give a path or a Minari id.")
    path = Path(os.path.expanduser(given))  # noqa: PTH111  (Path's own fails on "~a copy.h5")
    if not path.exists():
        if not MINARI_ID.fullmatch(name := path.as_posix()):
            raise FileNotFoundError(f"There is no dataset at {path}. Check the path.")
        if not (path := minari_root() / name).exists():
            raise FileNotFoundError(
                f"There is no dataset at {name}, nor one with that id in {minari_root()}. "
                f"If it is Minari's, run: {command_line('minari', 'download', name)}"
            )
    path = Path(os.path.abspath(path))  # noqa: PTH100  (resolve would leave a link's neighbours)

    is_part = path.match("part-*.arrow") or path.match("part-*.parquet")
    if is_part or path.name == METADATA:
        path = path.parent
    if path.name.isdecimal() and any(path.glob("part-*")):  # the folder of one episode
        path = path.parent
    if not path.is_dir():
        return path
    # Not hidden files: on other systems' disks, macOS puts a "._" twin beside each file.
    visible = (p for p in path.iterdir() if not p.name.startswith("."))
    files = sorted(p.name for p in visible if p.suffix.lower() in (*_HDF5_SUFFIXES, ".npz"))
    for folder in (path / "data", path):
        is_minaris = (folder / METADATA).is_file() and not (folder == path and files)
        if is_minaris or (folder / MAIN_FILE).is_file():
            return folder
    if len(files) == 1:
        return path / files[0]
    if files:
        raise ValueError(f"{path} holds several datasets, such as {files[:2]}. Name one of them.")
    raise FileNotFoundError(f"There is no dataset in the folder {path}. {_FORMATS}")


def datasets_within(folder: Path) -> list[Path]:
    """Its subfolders that are Minari datasets, as a recording has one for each group of agents."""
    return sorted(file.parents[1] for file in folder.glob(f"*/data/{METADATA}"))


@contextmanager
def opened_dataset(path: Path, wanted: Wanted) -> Iterator[Source]:
    """The reader of what `locate` found. Every refusal while it is open names `path`."""
    try:
        with ExitStack() as files:
            yield _open(path, files, wanted)
    except DatasetError as error:
        raise DatasetError(f"{path}: {error}") from error.__cause__


def checked_options(
    obs_spec: Any = None,
    action_spec: Any = None,
    max_episode_steps: Any = None,
    frame_stack: Any = 1,
) -> Wanted:
    if max_episode_steps is not None:
        max_episode_steps = whole_number("max_episode_steps", max_episode_steps, at_least=1)
    return Wanted(
        obs_spec=None if obs_spec is None else learnable_spec(obs_spec),
        action_spec=None if action_spec is None else as_spec(action_spec),
        max_episode_steps=max_episode_steps,
        frame_stack=whole_number("frame_stack", frame_stack, at_least=1),
    )


def _open(path: Path, files: ExitStack, wanted: Wanted) -> Source:
    if is_folder := path.is_dir():
        metadata = _metadata_in(path)
        container = metadata.get("data_format", "hdf5")
        if container in ("arrow", "parquet"):
            return MinariSource(ArrowEpisodes(path, container), container.title(), metadata, wanted)
        if container != "hdf5":
            raise DatasetError(
                f"Its data_format is {str(container)[:40]}. Convert it to hdf5, arrow or parquet."
            )
        if not (path := inside(path, MAIN_FILE)).exists():
            raise DatasetError(f"{MAIN_FILE} is missing. Copy or download the dataset again.")

    if _container_of(path) == "npz":
        return FlatSource(files.enter_context(opened_npz(path)), "npz", wanted)
    file = files.enter_context(opened_hdf5(path))
    episodes = Hdf5Episodes(file)
    if is_flat(file) or not (is_folder or episodes.numbers()):
        return FlatSource(file, "HDF5", wanted)
    if not is_folder:
        metadata = _metadata_in(path.parent)
    return MinariSource(episodes, "HDF5", metadata or file.attributes(METADATA_KEYS), wanted)


def _metadata_in(folder: Path) -> dict[str, Any]:
    path = inside(folder, METADATA)
    return read_json(path) if path.is_file() else {}


def _container_of(path: Path) -> str:
    if not path.is_file():
        raise DatasetError(f"It is not a regular file. {_FORMATS}")
    with path.open("rb") as file:
        opening = file.read(64)
    if not opening:
        raise DatasetError("The file is empty. Copy or download it again.")
    if opening[4:10] == b'\0\0\0\0{"':  # after the length of the header
        raise DatasetError(f"It is a safetensors file, as policies and buffers are. {_FORMATS}")
    if opening.startswith(b"PK"):
        return "npz"
    for signature, message in _OTHER_FORMATS.items():
        if opening.startswith(signature):
            raise DatasetError(f"It {message}")
    # An HDF5 file may start with a block of its user's own.
    if opening.startswith(b"\x89HDF") or path.suffix.lower() in _HDF5_SUFFIXES:
        return "hdf5"
    raise DatasetError(f"It is in no format that keelrl reads. {_FORMATS}")
