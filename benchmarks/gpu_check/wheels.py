"""Fills the folder `wheels/` with the packages that a GPU machine without a network usually lacks.

Run it where `make install` has run. `make gpu-check` then takes these packages from that folder.
"""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER, LIMIT = Path("wheels"), 64 * 2**20
# An image for PyTorch is expected to have Lightning, transformers and the other dependencies.
HYDRA = "hydra-core", "omegaconf", "antlr4-python3-runtime"
PYDANTIC = "pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"
SERVER = "fastapi", "starlette", "opentelemetry-api", "uvicorn"
LACKING = *HYDRA, *PYDANTIC, *SERVER, "backports.zstd", "charset-normalizer", "llguidance"
WITHOUT_WHEEL = "antlr4-python3-runtime"  # It is pure Python, so one that is built here runs anywhere.


def pip(*arguments: str) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments, "--no-deps"]).returncode:
        sys.exit("pip failed, and wheels/ is as it was.")


def pinned(name: str) -> str:
    """Take the version that is installed here, which the tests pass with."""
    try:
        return f"{name}=={importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        sys.exit(f"{name} is not installed here, so its version is not known. Install it first.")


def checkout_size() -> int:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(listing, check=True, capture_output=True, text=True).stdout.split("\0")
    return sum(path.stat().st_size for path in map(Path, names) if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("more", nargs="*", help="further packages, without their dependencies")
    parser.add_argument("--python", default="3.12", help="the version on that machine")
    parser.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` prints it")
    arguments = parser.parse_args()
    names = [pinned(name) for name in (*LACKING, *arguments.more) if name != WITHOUT_WHEEL]
    # pip matches a platform exactly, so each version of glibc is named.
    platforms = [f"--platform=manylinux_2_{minor}_{arguments.machine}" for minor in range(17, 36)]
    platforms.append(f"--platform=manylinux2014_{arguments.machine}")
    with tempfile.TemporaryDirectory() as new:
        pip(
            "download",
            "--only-binary=:all:",
            f"--python-version={arguments.python}",
            *platforms,
            "-d",
            new,
            *names,
        )
        pip("wheel", "--wheel-dir", new, pinned(WITHOUT_WHEEL))
        wheels = list(Path(new).iterdir())
        size = checkout_size() + sum(wheel.stat().st_size for wheel in wheels)
        if size > LIMIT:
            sys.exit(
                f"With the checkout that would be {size / 2**20:.0f} MiB, past the limit of {LIMIT >> 20}."
            )
        for old in FOLDER.glob("*.whl"):
            old.unlink()
        FOLDER.mkdir(exist_ok=True)
        for wheel in wheels:
            shutil.copy(wheel, FOLDER)
    print(f"{FOLDER}/ has {len(wheels)} wheels. With the checkout that is {size / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
