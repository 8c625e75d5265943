"""Python runs this as it starts. It gives the simulated device its values as soon as torch is imported."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class AfterTorch:
    """An import hook, so that a process which never imports torch stays as light as it is."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        assert spec and spec.loader
        import_torch = spec.loader.exec_module

        def import_and_install(module: ModuleType) -> None:
            import_torch(module)
            from simulator import groups, kernels, operators

            groups.install()
            kernels.install(interpret=with_values)
            if with_values:
                operators.install()

        spec.loader.exec_module = import_and_install
        return spec


with_values = os.environ.get("SIMULATOR_VALUES") == "1"
if os.environ.get("CUDA_VISIBLE_DEVICES"):
    sys.meta_path.insert(0, AfterTorch())
