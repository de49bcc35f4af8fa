"""Names such as `{2}` for the folders of a build, which each machine has in other places."""

import os
import re

# A compiler knows these by itself, and treats a flag that names one differently.
_SYSTEM = re.compile(r"/|(/usr(/local)?)?(/(include|lib\d*)(/[\w-]+-linux-gnu)?)?")
_NAMED = re.compile(r"\{(\d+)\}(.*)", re.DOTALL)


class FolderNames:
    """Folders are numbered in the order in which the commands mention them."""

    def __init__(self, cwd: str) -> None:
        self.cwd = cwd
        self.folders: list[str] = []
        self.roots: list[str] = []  # A tool finds further folders below these by itself.

    def add(self, folder: str, *, is_root: bool = False) -> str:
        folder = self._absolute(folder)
        if _SYSTEM.fullmatch(folder):
            return folder
        if folder not in self.folders:
            self.folders.append(folder)
        if is_root and folder not in self.roots:
            self.roots.append(folder)
        return f"{{{self.folders.index(folder)}}}"

    def add_file(self, path: str) -> str:
        folder, name = os.path.split(path)
        return f"{self.add(folder)}/{name}"

    def path(self, name: str) -> str:
        """Where this machine has it."""
        if match := _NAMED.fullmatch(name):
            return self.folders[int(match[1])] + match[2]
        return os.path.join(self.cwd, name)

    def names_of(self, folder: str, unnamed: str) -> list[str]:
        """Every name under which a build can have come to a folder that one of its tools reports.

        `unnamed` is the text of the commands, with the paths that have been left as they are.
        """
        path = self._absolute(folder)
        names = [f"{{{self.folders.index(path)}}}"] if path in self.folders else []
        names += [
            f"{{{self.folders.index(root)}}}{path[len(root) :]}"
            for root in self.roots
            if path.startswith(f"{root}/")
        ]
        if not names or (folder.rstrip("/") or "\0") in unnamed:
            names.append(path if os.path.isabs(folder) else os.path.join(".", folder))
        return names

    def _absolute(self, folder: str) -> str:
        # After a link, `..` does not lead back, so it has to stay.
        parts = os.path.join(self.cwd, folder).split("/")
        return "/" + "/".join(part for part in parts if part not in ("", "."))
