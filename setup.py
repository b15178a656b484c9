"""Installs common/, csrc/ and the experiment scripts under one top-level name, `langguide`."""

import re
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildPackage(build_py):
    def run(self) -> None:
        super().run()
        package = Path(self.build_lib, "langguide")
        self.copy_tree("csrc", str(package / "csrc"))
        for script in Path().glob("exp_*.py"):
            source = script.read_text(encoding="utf-8")
            source = re.sub(r"^from common\b", "from langguide", source, flags=re.M)
            source = re.sub(r"^import exp_", "from langguide import exp_", source, flags=re.M)
            (package / script).write_text(source, encoding="utf-8")


setup(
    packages=["langguide", *(f"langguide.{name}" for name in find_packages("common"))],
    package_dir={"langguide": "common"},
    package_data={"": ["*.json", "*.toml", "*.html", "py.typed", "descriptions/*.json"]},
    cmdclass={"build_py": BuildPackage},
)
