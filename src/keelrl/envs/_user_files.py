"""Runs the user's file that holds an environment, with the imports that its author expects."""

import hashlib
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, module_from_spec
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


_loaded: dict[str, UserFile] = {}
running: list[Path] = []  # the files whose top level is being run at this moment


def run_file(path: Path) -> UserFile:
    """As a script would be; or, if its imports then fail, as a part of its project."""
    source = path.read_bytes()
    # Named for its contents too, so that an edit is picked up while a notebook keeps running.
    name = f"keelrl_env_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name not in _loaded:
        _import_also_from(path.parent)
        try:
            _run(path, source, name, ())
        except ImportError as error:
            # Only now, since more places to import from can change what a working file means.
            if (package := _widen_imports(path, error)) is None:
                raise
            _run(path, source, name, package)
    return _loaded[name]


def _run(path: Path, source: bytes, name: str, package: tuple[str, ...]) -> None:
    full_name = ".".join([*package, name])
    spec = ModuleSpec(full_name, SourceFileLoader(full_name, str(path)), origin=str(path))
    spec.has_location = True
    module = sys.modules[full_name] = module_from_spec(spec)
    file = _loaded[name] = UserFile(module, [])
    before = dict(gymnasium.registry)
    running.append(path)
    try:
        exec(compile(source, path, "exec"), vars(module))  # cached bytecode can miss a quick edit
    except BaseException:
        del sys.modules[full_name], _loaded[name]
        raise
    finally:
        running.remove(path)
    file.ids.extend(
        key for key, entry in gymnasium.registry.items() if entry is not before.get(key)
    )


def _widen_imports(path: Path, error: ImportError) -> tuple[str, ...] | None:
    """Puts within reach what `error` missed, and returns the file's package; or else None."""
    root = next((folder for folder in path.parents if not _is_package(folder)), path.parent)
    package = path.parent.relative_to(root).parts
    if isinstance(error, ModuleNotFoundError):
        if not any(reach_module_in(folder, error.name or "") for folder in (root, Path.cwd())):
            return None
    elif not (package and "relative import" in str(error)):
        return None
    if package:
        _import_also_from(root)
        found = find_spec(package[0])
        places = map(Path, (found and found.submodule_search_locations) or ())
        if not any(place.resolve() == root / package[0] for place in places):
            raise ImportError(
                f"{path} is in the package {package[0]!r}, but here that name means "
                f"{found and found.origin}. Rename one of them."
            ) from error
    return package


def reach_module_in(folder: Path, module: str) -> bool:
    """Lets imports look in `folder` too, if it has that module."""
    top = module.partition(".")[0]
    if is_there := bool(top) and ((folder / top).is_dir() or (folder / f"{top}.py").is_file()):
        _import_also_from(folder)
    return is_there


def _import_also_from(folder: Path) -> None:
    """Last, so that it hides nothing; and for good, since an environment may import late."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()
