"""Writes the cases to a scratch folder, and takes their figures, each in a fresh process."""

from __future__ import annotations

import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from cases import write_case
from meter import MeasureError, fresh_process


@dataclass
class Harness:
    root: Path
    threads: int
    seconds: float = 1.0
    """How long each process repeats a warm run."""
    notes: list[str] = field(default_factory=list)
    failed: bool = False

    def prepare(self, name: str) -> bool:
        """Writes a case with ONNX Runtime's result, against which all others are checked. False if it is left out."""
        try:
            write_case(name, self.root / name)
        except MeasureError as error:
            self.notes.append(f"{name} is left out: {error}")
            return False
        self.take("expected", "ort", name)
        return (self.root / name / "expected.npy").exists()

    def take(self, figure: str, runtime: str, name: str, inplace: bool = True, cold: bool = False) -> float | None:
        """Seconds or bytes; or None, with a note, if the process fails or its result is wrong."""
        if sys.stderr.isatty():
            print(f"\r\033[K{name}: {figure} on {runtime}", end="\r", file=sys.stderr, flush=True)
        arguments = [figure, runtime, self.root / name, "--threads", self.threads, "--seconds", self.seconds]
        cache = tempfile.mkdtemp(dir=self.root) if cold else str(self.root / "cache")
        try:
            return fresh_process(
                Path(__file__).with_name("measure.py"),
                arguments if inplace else [*arguments, "--no-inplace"],
                self.threads,
                metered=figure == "memory",
                environment={"PIR_CACHE_DIR": cache},
            )
        except MeasureError as error:
            self.fail(f"{name} failed on {runtime}: {error}")
            return None
        finally:
            if sys.stderr.isatty():
                print("\033[K", end="", file=sys.stderr, flush=True)

    def fail(self, note: str) -> None:
        self.notes.append(note)
        self.failed = True

    def finish(self) -> int:
        """Prints the notes, and gives the exit status."""
        if self.notes:
            print("\n" + "\n".join(f"- {note}" for note in dict.fromkeys(self.notes)))
        return int(self.failed)


def least(figures: list[float | None], scale: float = 1) -> float | None:
    """The best of several rounds, times `scale`; None if any round failed."""
    taken = [figure for figure in figures if figure is not None]
    return min(taken) * scale if taken and len(taken) == len(figures) else None
