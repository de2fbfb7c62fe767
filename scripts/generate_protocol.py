"""Write wlab/protocol/*_pb2.py from proto/, or with --check fail if they are out of date. Run by `make proto`.

It needs grpcio-tools 1.66.2: code from that release loads on protobuf 5.27 and later, while the newest one's does not.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# ExperimentService has no package, so a second copy of it in the default pool (the user's own) would raise.
PRIVATE_POOL = {
    "from google.protobuf import descriptor_pool as _descriptor_pool": "from wlab.protocol.pool import POOL as _POOL",
    "_descriptor_pool.Default()": "_POOL",
    "from google.protobuf import wrappers_pb2 as google_dot_protobuf_dot_wrappers__pb2": (
        "import wlab.protocol.wrappers"
    ),
    **{f"import {p.stem}_pb2 as": f"from wlab.protocol import {p.stem}_pb2 as" for p in ROOT.glob("proto/*.proto")},
}


def generate() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as out:
        sources = sorted(path.name for path in (ROOT / "proto").glob("*.proto"))
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--python_out={out}", f"--pyi_out={out}"]
        subprocess.run([*protoc, *sources], cwd=ROOT / "proto", check=True)
        files = {ROOT / "wlab" / "protocol" / path.name: path.read_text() for path in Path(out).iterdir()}
    for old, new in PRIVATE_POOL.items():
        files = {path: text.replace(old, new) for path, text in files.items()}
    return files


if __name__ == "__main__":
    stale = {path: text for path, text in generate().items() if not path.exists() or path.read_text() != text}
    if stale and "--check" in sys.argv:
        sys.exit(f"Out of date, run `make proto`: {', '.join(path.name for path in stale)}")
    for path, text in stale.items():
        path.write_text(text)
