"""The command line of the GPU check. It imports little, since the bundle is not yet unpacked."""

import argparse
import os
import signal
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from hotstage.errors import SetupError
from hotstage.tools.gpu_check import bundle
from hotstage.tools.gpu_check.phases import PARTS, PHASES


def main() -> None:
    parser = argparse.ArgumentParser("gpu-check", description="Check and measure the GPU path.")
    runs = {name: [phase] for name, phase in PHASES.items()} | PARTS
    choices = ", ".join([*PARTS, *PHASES])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{choices}; by default each part")
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="for the results")
    parser.add_argument("--bundle", type=Path, help="the folder that make gpu-bundle wrote")
    parser.add_argument("--model", choices=("8b", "1b", "toy"), help="the shape to serve and time")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, in small")
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(runs):
        parser.error(f"{', '.join(sorted(unknown))} is no part or phase. Give one of {choices}.")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the scratch folder goes.
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        _prepare_imports(flags.bundle, Path(scratch, "packages"))
        from hotstage.tools.gpu_check.check import run_phases
        from hotstage.tools.gpu_check.results import exit_status
        from hotstage.tools.gpu_check.scale import ON_GPU, REHEARSAL

        scale = REHEARSAL if flags.rehearse else ON_GPU
        scale = replace(scale, model=flags.model or scale.model, scratch=Path(scratch))
        results = []
        for name in flags.names or PARTS:
            results += run_phases(runs[name], scale, flags.out / f"{name}.json")
    sys.exit(exit_status(results))


def _prepare_imports(bundle_folder: Path | None, packages: Path) -> None:
    """For this process and all that it starts. The project need not be installed."""
    paths = [str(bundle.REPOSITORY)]
    if bundle_folder:
        bundle.unpack(bundle_folder, packages)
        paths.append(str(packages))
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("The check was stopped. The results so far are in its files.")
