"""Find the picture that a cell of a table names."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from lockstep.datasets.layout import Place
from lockstep.datasets.listing import portable
from lockstep.datasets.names import label_key, split_in
from lockstep.datasets.tables import Entry


class Index:
    """Finds a picture by its path or any end of it, in any letter case, with or without the extension."""

    def __init__(self, top_name: str, pictures: Iterable[str], places: Mapping[str, Place]) -> None:
        self._top_name = top_name
        self._places = places
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for picture in pictures:
            name = portable(os.path.basename(picture)).casefold()
            for key in {name, os.path.splitext(name)[0]}:
                self._by_name[key].append(picture)
        self._splits = {place.split for place in places.values()}
        self._names_repeat = any(
            self.place(named[0]).split != self.place(named[-1]).split
            for named in self._by_name.values()
            if len(named) > 1
        )
        # The folders that are a split or a class, that lead to one, or that hold pictures themselves.
        self._folders = {"", *places}
        for folder, place in places.items():
            while folder and (place.split or place.label):
                folder = os.path.dirname(folder)
                self._folders.add(folder)

    def place(self, picture: str) -> Place:
        return self._places[picture.rpartition("/")[0]]

    def has_name(self, cell: str) -> bool:
        return _parts(cell)[-1].casefold() in self._by_name

    def find(self, entry: Entry, table: str) -> list[str]:
        """Return the pictures that fit a row best. `table` is the table's path within the data set."""
        parts = _parts(entry.file)
        found = self._by_name.get(parts[-1].casefold(), [])

        # A table that lies among pictures is about those.
        folder = os.path.dirname(table)
        while folder not in self._folders:
            folder = os.path.dirname(folder)
        if folder:
            found = [picture for picture in found if picture.startswith(f"{folder}/")]

        # Each split's pictures are often numbered alike, and only the training ones have labels.
        split = entry.split or split_in(os.path.basename(table)) or "train"
        is_above_splits = not any(map(split_in, folder.split("/")))
        if self._names_repeat and len(parts) == 1 and is_above_splits and split in self._splits:
            found = [picture for picture in found if self.place(picture).split == split]

        fits: dict[tuple[bool, ...], list[str]] = defaultdict(list)
        for picture in found:
            path = [self._top_name, *portable(picture).split("/")]
            shared = list(zip(reversed(parts[:-1]), reversed(path[:-1]), strict=False))
            if all(a.casefold() == b.casefold() for a, b in shared):
                same_case = path[-1].startswith(parts[-1]) and all(a == b for a, b in shared)
                label = self.place(picture).label
                same_class = bool(label and entry.label and label_key(label) == label_key(entry.label))
                fits[same_case, parts in (path, path[1:]), same_class].append(picture)
        return fits[max(fits)] if fits else []


def _parts(cell: str) -> list[str]:
    return [part for part in portable(cell).replace("\\", "/").split("/") if part not in ("", ".", "..")] or [""]
