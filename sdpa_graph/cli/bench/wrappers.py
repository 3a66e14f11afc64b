"""`bench wrappers`: programs with the names that CK's scripts search for. They must be files, not links."""

import argparse
import shlex
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="somewhere under the folder that CK's scripts are run from")


def run(options: argparse.Namespace) -> int:
    options.folder.mkdir(parents=True, exist_ok=True)
    for direction in ("fwd", "bwd"):
        path = options.folder / f"tile_example_fmha_{direction}"
        command = f' -m sdpa_graph bench {direction} "$@"\n'
        if path.is_symlink() or (path.exists() and not path.read_bytes().endswith(command.encode())):
            raise FileExistsError(f"{path} exists and is not one of these wrappers; move it, or choose another folder")
        path.write_text(f"#!/bin/sh\nexec {shlex.quote(sys.executable)}{command}")
        path.chmod(0o755)
        print(path)
    return 0
