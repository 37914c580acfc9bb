"""Runs the user's file that holds an environment, with the imports that its author expects."""

import hashlib
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

import gymnasium


@dataclass(frozen=True, slots=True)
class UserFile:
    module: ModuleType
    ids: list[str]  # what running it registered with Gymnasium

    def names(self) -> list[str]:
        """Those that could stand for an environment."""
        items = vars(self.module).items()
        defined = [key for key, value in items if not isinstance(value, ModuleType)]
        return [name for name in defined if not name.startswith("_")] + self.ids


_finished: dict[str, UserFile] = {}
running: list[Path] = []  # the files whose top level is being run at this moment


def run_file(path: Path) -> UserFile:
    source = path.read_bytes()
    root = next((folder for folder in path.parents if not _is_package(folder)), path.parent)
    # Named for its contents, so that an edit is picked up while a notebook keeps running.
    stem = f"keelrl_env_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    name = ".".join([*path.parent.relative_to(root).parts, stem])
    if name in _finished:
        return _finished[name]
    if name in sys.modules:  # the file names itself, as it runs
        return UserFile(sys.modules[name], [])

    for folder in (path.parent, root, Path.cwd()):
        import_also_from(folder)
    spec = ModuleSpec(name, SourceFileLoader(name, str(path)), origin=str(path))
    spec.has_location = True
    module = sys.modules[name] = module_from_spec(spec)
    before = dict(gymnasium.registry)
    running.append(path)
    try:
        exec(compile(source, path, "exec"), vars(module))  # cached bytecode can miss a quick edit
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        running.remove(path)
    ids = [key for key, entry in gymnasium.registry.items() if entry is not before.get(key)]
    _finished[name] = UserFile(module, ids)
    return _finished[name]


def import_also_from(folder: Path) -> None:
    """Last, so that it hides nothing; and for good, since an environment may import late."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()
