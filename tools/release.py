"""Check a release tag against its package: `python tools/release.py recsys-kernels-v0.2.0`.

Prints the package's name, version and folder as `key=value` lines, for a workflow's outputs.
"""

import re
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def describe(tag: str, root: Path) -> dict[str, str]:
    """The package that `tag` releases. Raises ValueError unless it has exactly that version."""
    match = re.fullmatch(r"(recsys-[a-z]+)-v(\d[0-9a-z.]*)", tag)
    if match is None:
        raise ValueError(f"{tag!r} is not a release tag such as recsys-kernels-v0.2.0")
    name, version = match.groups()
    for file in (*root.glob("packages/*/pyproject.toml"), root / "tools/pyproject.toml"):
        project = tomllib.loads(file.read_text())["project"]
        if project["name"] == name:
            if project["version"] != version:
                raise ValueError(
                    f"the tag says {version}, but {file.relative_to(root)} says "
                    f"{project['version']}"
                )
            return {"name": name, "version": version, "folder": str(file.parent.relative_to(root))}
    raise ValueError(f"there is no package named {name}")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        package = describe(sys.argv[1], Path(__file__).resolve().parents[1])
    except ValueError as error:
        sys.exit(f"Error: {error}")
    for key, value in package.items():
        print(f"{key}={value}")


if __name__ == "__main__":
    main()
