"""Print the lowest versions that pyproject.toml allows, as constraints for pip. With a name, print only its version."""

import re
import sys
from pathlib import Path


def lowest_versions() -> dict[str, str]:
    # Python 3.10 has no TOML parser.
    text = (Path(__file__).parent.parent / "pyproject.toml").read_text()
    lists = re.findall(r"^(?:dependencies|onnx) = \[(.*?)\]$", text, re.MULTILINE | re.DOTALL)
    python = re.findall(r'^requires-(python) = ">=([\d.]+)', text, re.MULTILINE)
    return dict(python + re.findall(r'"([\w-]+)>=([\d.]+)', "".join(lists)))


if __name__ == "__main__":
    versions = lowest_versions()
    if sys.argv[1:]:
        print(versions[sys.argv[1]])
    else:
        print("\n".join(f"{name}=={version}" for name, version in versions.items() if name != "python"))
