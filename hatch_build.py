"""Builds the native kernels into the wheel, or beside the source for an editable install."""

import os
import runpy
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeKernels(BuildHookInterface):
    def initialize(self, version, build_data):
        script = runpy.run_path(str(Path(self.root, "bayes_jax/_kernels/native/build.py")))
        folder = script["LIBRARIES"]
        if not os.access(folder if folder.exists() else folder.parent, os.W_OK):
            self.scratch = tempfile.TemporaryDirectory()
            folder = Path(self.scratch.name)
        manifest = script["build"](folder)
        if version != "editable":
            build_data["force_include"][str(folder)] = "bayes_jax/_kernels/native/lib"
        if manifest["problem"]:
            self.app.display_warning(f"bayes_jax will run without native kernels: {manifest['problem']}.")
        elif version != "editable":
            # The libraries use nothing of Python's, so one wheel serves every version of it.
            build_data.update(pure_python=False, tag=f"py3-none-{script['wheel_platform']()}")
