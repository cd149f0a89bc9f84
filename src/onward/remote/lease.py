"""One writer. The lease and the commit are one act: creating the index's next version, which only one launch can do.

Each launch uploads below a folder of its own, and deletes only what its own commit has dropped. So one that has lost
the lease, and does not know it yet, can neither change nor remove what its successor needs.
"""

import secrets
import time
from collections.abc import Callable, Collection
from typing import Any

from onward import console
from onward.checkpoint.manifest import MANIFEST
from onward.errors import InputError, OnwardError
from onward.remote.index import LAUNCHES, Index, launch_number, read_index, read_version, version_key, versions
from onward.remote.store import Missing, Store

_VERSIONS_KEPT = 3


class LeaseLost(OnwardError):
    """Not exit 75, after which a scheduler would restart this launch, and the two would take turns for ever."""


def loss_of(address: str) -> LeaseLost:
    return LeaseLost(
        f"A newer launch has taken over {address}, so this one ends and mirrors nothing more.",
        "If the two are different runs, give each a remote_dir of its own.",
    )


class Lease:
    def __init__(self, store: Store, admit: Callable[[Index], None]) -> None:
        """Takes the lease at once. `admit` may refuse the mirror by raising, which leaves its writer undisturbed."""
        self.store, self.is_lost, self._is_conditional = store, False, True
        while True:
            latest, found = read_index(store)
            if not latest:
                _refuse_foreign(store)
            admit(found)
            self.launch = f"{launch_number(found.holder) + 1:06d}-{secrets.token_hex(6)}"
            self._version = latest + 1
            self.index = found.model_copy(update={"holder": self.launch, "is_released": False, "written": time.time()})
            if self._create(self._version, self.index) and versions(store)[-1] == self._version:
                break
        store.delete([f"{self.folder}/probe"])  # an account that cannot delete would otherwise fail only hours later
        # Some stores take the condition and ignore it.
        if not self._is_conditional or store.create(version_key(self._version), self.index.to_bytes()) is not False:
            self._is_conditional = False
            console.warn(
                f"{store.address} has no conditional writes, so two launches that write at the same instant could "
                "damage the mirror. Make sure yourself that only one runs."
            )

    @property
    def folder(self) -> str:
        return f"{LAUNCHES}/{self.launch}"

    def _create(self, version: int, index: Index) -> bool:
        key, content = version_key(version), index.to_bytes()
        created = self.store.create(key, content) if self._is_conditional else None
        if created is None:
            self._is_conditional = False
            self.store.write(key, content)
            return True
        try:
            return created or self.store.read(key) == content  # a retry may have met its own first attempt
        except Missing:
            return False

    def check(self) -> int:
        """Raises if another launch has the lease. Gives the newest version. Any thread may call it."""
        while not self.is_lost:
            known, latest = self._version, max(versions(self.store), default=0)
            if latest == known:
                return latest
            if latest < known:
                raise InputError(
                    f"The index of {self.store.address} was removed while this run was using it.",
                    "Empty that place, then stop the run and repeat its command, which mirrors it anew.",
                )
            try:
                newest = read_version(self.store, latest)
            except Missing:
                continue
            if newest and newest.holder == self.launch:  # a commit that is under way, or whose answer was lost
                return latest
            self.is_lost = True
        raise loss_of(self.store.address)

    def commit(self, **fields: Any) -> None:
        index = self.index.model_copy(update={**fields, "written": time.time()})
        version = self.check() + 1
        while not self._create(version, index):
            version = self.check() + 1
        self._version = version
        self.check()  # after a long pause, the number may have been free only because it was old
        self.index = index

    def sweep(self, unfinished: Collection[str]) -> None:
        """After a commit, deletes what it does not refer to. `unfinished` are keys and folders still in use."""
        index, own_number = self.index, launch_number(self.launch)
        used = {*unfinished, *(one.folder for one in index.checkpoints)}
        used |= {piece.key for pieces in index.files.values() for piece in pieces}

        def is_spent(key: str) -> bool:
            launch = key.split("/")[1]
            is_superseded = launch == self.launch or 0 < launch_number(launch) < own_number
            return is_superseded and key not in used and key.rpartition("/")[0] not in used

        spent = set(filter(is_spent, self.store.sizes(LAUNCHES)))
        manifests = {key for key in spent if key.endswith(f"/{MANIFEST}")}
        self.store.delete(manifests)
        old = [version_key(version) for version in versions(self.store) if version <= self._version - _VERSIONS_KEPT]
        self.store.delete([*(spent - manifests), *old])


def _refuse_foreign(store: Store) -> None:
    names = [name for name in store.top_level() if not name.startswith(".") and name != "lost+found"]
    if names and not versions(store) and store.sizes(""):
        raise InputError(
            f"remote_dir {store.address} holds something other than an onward run's mirror: {', '.join(names[:4])}.",
            "Choose a new or empty place. onward replaces no objects but its own.",
        )
