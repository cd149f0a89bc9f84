"""The record of what onward wrote in a folder. It deletes and replaces nothing else, whatever a file's name is."""

import itertools
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from onward import atomic_io, console

LEDGER = ".onward-files.json"
SET_ASIDE = "set-aside"


@dataclass(frozen=True)
class Ledger:
    """Names are paths within `folder`. Each is recorded before it is written, so that a kill leaves nothing unknown."""

    folder: Path

    @property
    def exists(self) -> bool:
        return (self.folder / LEDGER).is_file()

    def names(self) -> set[str]:
        try:
            listed = json.loads((self.folder / LEDGER).read_bytes())["files"]
            return {name for name in listed if is_within_folder(name)}
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, RecursionError):
            return set()

    def claim(self, *names: str) -> None:
        """Call this before writing. Whatever else has one of these names is moved out of the way."""
        for name in sorted(set(names) - self.names()):
            set_aside(self.folder, name)
        self.adopt(*names)

    def adopt(self, *names: str) -> None:
        """For files that another record, such as a checkpoint's manifest, shows to be onward's."""
        recorded = self.names()
        if not recorded.issuperset(names):
            self._write(recorded.union(names))

    def remove(self, *names: str) -> None:
        """Deletes those that are recorded. A recorded folder goes with all that it holds."""
        for name in sorted(self.names().intersection(names)):
            path = self.folder / name
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self.release(*names)

    def release(self, *names: str) -> None:
        """Forgets these names, and leaves their files as they are."""
        recorded = self.names()
        if recorded.intersection(names):
            self._write(recorded.difference(names))

    def _write(self, names: set[str]) -> None:
        if names:
            atomic_io.replace_file(self.folder / LEDGER, atomic_io.json_bytes({"files": sorted(names)}))
        else:
            (self.folder / LEDGER).unlink()


def is_within_folder(name: str) -> bool:
    """A record may come from anywhere, and must not lead a removal out of its folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def set_aside(folder: Path, name: str, because: str = "onward cannot confirm that it wrote it") -> None:
    """Moves `folder/name`, if there is one, to a place where it is in nobody's way, and says so."""
    if not os.path.lexists(folder / name):
        return
    suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    places = (folder / SET_ASIDE / f"{name}{suffix}" for suffix in suffixes)
    place = next(place for place in places if not os.path.lexists(place))
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(folder / name, place)
    console.note(f"Moved {folder / name} to {place}, since {because}.")
