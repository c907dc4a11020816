"""Puts the optional decoder in the wheel, where there is a C compiler."""

import runpy
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeDecoder(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        native = runpy.run_path(str(Path(self.root, "packaging/native_library.py")))
        source, library = (Path(self.root, native[name]) for name in ("SOURCE", "LIBRARY"))
        try:
            native["build"](source, library)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Building without the C decoder, so large scans will be slower: {error}")
            return
        # It is loaded with ctypes, so it suits every Python on this kind of machine.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
        build_data["artifacts"].append(native["LIBRARY"])
