"""Builds the lite distribution from the packages of the full one, so that there is one copy of the code."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackagesHook(BuildHookInterface):
    """Includes the configured packages in the build, from the checkout or a source distribution."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project_directory = Path(self.root)
        # A source distribution contains the packages. In the checkout they are one level up.
        source_directory = project_directory if (project_directory / "PKG-INFO").exists() else project_directory.parent
        build_data["force_include"] |= {str(source_directory / name): name for name in self.config["packages"]}
