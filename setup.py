"""Ships catalog.yaml, which lies at the root for its maintainers, inside the package."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithCatalog(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_file("catalog.yaml", f"{self.build_lib}/magnitude/catalog/catalog.yaml")


setup(cmdclass={"build_py": BuildWithCatalog})
