"""The package versions that Lowlands requires on a machine.

This module runs where `import lowlands` may fail, so it imports only what comes with Python or Ray.
As a script it checks a job's head node against the submitter's versions in the job file.
"""

from __future__ import annotations

import functools
import importlib.metadata
import json
import sys
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

PYTHON_VERSION = (3, 14)  # as in pyproject.toml
# In a job, `lowlands.jobs.JOB_FILE` is beside the package.
_JOB_PATH = Path(__file__).absolute().parents[2] / "lowlands-job.json"
_PYPROJECT_PATH = Path(__file__).resolve().parents[1] / "pyproject.toml"  # in a checkout
# Another minor version may change results bitwise, or fail to read the arrays.
SAME_MINOR_VERSION_PACKAGES = ("numpy", "numba")


@functools.cache
def read_requirements() -> list[str]:
    """Return Lowlands' requirement strings. Those of an extra have an environment marker.

    A job runs a shipped copy of the package, which has no metadata or finds that of another
    version, so its job file takes precedence. A checkout that is not installed has pyproject.toml.
    For any other copy the list is empty, and no version bounds are checked.
    """
    if _JOB_PATH.exists():
        return json.loads(_JOB_PATH.read_text())["requirements"]
    try:
        return importlib.metadata.requires("lowlands") or []
    except importlib.metadata.PackageNotFoundError:
        return _read_checkout_requirements() if _PYPROJECT_PATH.exists() else []


def _read_checkout_requirements() -> list[str]:
    import tomllib  # not at module level: `main` must run on Python 3.10 to reject it

    project = tomllib.loads(_PYPROJECT_PATH.read_text())["project"]
    return project["dependencies"] + [
        f"{requirement.partition(';')[0]}; extra == '{extra}'"
        for extra, requirements in project["optional-dependencies"].items()
        for requirement in requirements
    ]


def list_required_packages() -> list[str]:
    """Return the names of the packages that every installation needs."""
    requirements = map(Requirement, read_requirements())
    names = {requirement.name for requirement in requirements if not requirement.marker}
    return sorted(names.union(SAME_MINOR_VERSION_PACKAGES))


def get_version_bounds(name: str) -> str:
    """Return the supported versions of the package `name`, as in ">=2.55,<3", or "" for any."""
    requirements = [item for item in map(Requirement, read_requirements()) if item.name == name]
    bounds = {str(bound) for requirement in requirements for bound in requirement.specifier}
    return ",".join(sorted(bounds, reverse=True))  # the lower bound first


def get_installed_versions(names: Iterable[str]) -> dict[str, str | None]:
    """Return the installed version of each package in `names`, or None if it is missing."""
    installed: dict[str, str | None] = {}
    for name in names:
        try:
            installed[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            installed[name] = None
    return installed


def is_supported_version(name: str, version: str) -> bool:
    """Return whether Lowlands supports `version` of the package `name`."""
    return SpecifierSet(get_version_bounds(name)).contains(version, prereleases=True)


def format_version_error(
    local_versions: dict[str, str | None], remote_versions: dict[str, str | None], location: str
) -> str | None:
    """Return a message that says what to install at `location`, or None if nothing.

    Each of `remote_versions` must be supported, and compatible with its entry in `local_versions`.
    """

    def get_major_minor(version: str | None) -> list[str]:
        return (version or "").split(".")[:2]

    mismatches = []
    install_specs = []
    for name, local_version in local_versions.items():
        remote_version = remote_versions[name]
        is_same_minor = get_major_minor(remote_version) == get_major_minor(local_version)
        is_compatible = is_same_minor or name not in SAME_MINOR_VERSION_PACKAGES
        if not (remote_version and is_compatible and is_supported_version(name, remote_version)):
            mismatches.append(f"{name} is {remote_version or 'missing'}")
            install_specs.append(
                f"{name}=={local_version.partition('+')[0]}" if local_version else name
            )
    if not mismatches:
        return None
    return (
        f"on {location}, {', '.join(mismatches)}; run there: pip install {' '.join(install_specs)}"
    )


def main() -> None:
    """Exit with a one-line error unless this machine can run the job that shipped this file."""
    if sys.version_info[:2] != PYTHON_VERSION:
        actual, expected = (
            "{}.{}".format(*version) for version in (sys.version_info, PYTHON_VERSION)
        )
        sys.exit(f"error: the cluster has Python {actual}, and Lowlands needs Python {expected}")
    submitter_versions = json.loads(_JOB_PATH.read_text())["versions"]
    node_versions = get_installed_versions(submitter_versions)
    if message := format_version_error(submitter_versions, node_versions, "the cluster's nodes"):
        sys.exit(f"error: {message}")


if __name__ == "__main__":
    main()
