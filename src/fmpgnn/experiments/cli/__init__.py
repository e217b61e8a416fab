"""The ``fmpgnn`` command."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fmpgnn.experiments.cli import commands
from fmpgnn.experiments.cli.parser import parse
from fmpgnn.experiments.training import processes


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command, and report a user's mistake in one line."""
    options = parse(argv)
    command = options.pop("command")
    os.environ.setdefault("FMPGNN_CACHE", str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "fmpgnn")))
    # Weight decay drives unused weights into denormal numbers, which are many times slower.
    torch.set_flush_denormal(True)
    try:
        if not processes.were_launched():
            command(**options)
        elif command is not commands.run_train:
            raise ValueError(
                "only train works across the processes of torchrun; start this command by itself"
            )
        else:
            with processes.joined(options.pop("device")) as device:
                command(**options, device=device, distributed=True)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, RuntimeError, ModuleNotFoundError) as error:
        if options.get("verbose"):
            raise
        sys.exit(f"fmpgnn: {error}")
    except KeyboardInterrupt:
        print("fmpgnn: interrupted; the same command resumes from the finished runs", file=sys.stderr)
        sys.exit(130)
    finally:
        torch.set_flush_denormal(False)
