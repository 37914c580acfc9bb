"""Keeps an editable install working from a folder whose path is not ASCII.

hatchling writes that path into a .pth file as UTF-8. Before 3.12.4, Python reads the file in the
system's code page, and then either misses keelrl or cannot start at all. So we write a line of code
there instead, but not for a newer Python: PEP 829 retires such lines.
"""

import base64
import hashlib
import sys
import zipfile
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AsciiPathFile(BuildHookInterface):
    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable" or self.root.isascii() or sys.version_info >= (3, 12, 4):
            return
        with zipfile.ZipFile(artifact_path) as wheel:
            files = {name: wheel.read(name) for name in wheel.namelist()}
        (path_file,) = (name for name in files if name.endswith(".pth"))
        (record,) = (name for name in files if name.endswith("/RECORD"))

        before = files[path_file]
        after = f"import sys; sys.path.append({before.decode().rstrip()!a})\n".encode()
        files[path_file] = after
        files[record] = files[record].replace(_record_entry(before), _record_entry(after))
        with zipfile.ZipFile(artifact_path, "w") as wheel:
            for name, content in files.items():
                wheel.writestr(name, content)


def _record_entry(content: bytes) -> bytes:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
    return b"sha256=%b,%d" % (digest, len(content))
