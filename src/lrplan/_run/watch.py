"""Noticing that a plan file was edited, without ever acting on half an edit."""

import os
import time

from lrplan._errors import PlanError, warn
from lrplan._plan.files import PlanFile

INTERVAL = 0.5  # seconds between looks, and for which a file must have stood still


class Watcher:
    overridden = PlanFile.overridden  # for those in pickles of format 1

    def __init__(self, file: PlanFile) -> None:
        self.path = file.folder / file.path
        self.handled = file.text  # the text that was last applied, or reported
        self.overridden = file.overridden
        self._seen = file.text
        self._problem = ""
        self._due = 0.0

    def poll(self) -> str | None:
        """The file's text, if it is new and its writer seems done. Mostly a look at the clock."""
        now = time.monotonic()
        if now < self._due:
            return None
        self._due = now + INTERVAL
        try:
            text = PlanFile.read(self.path).text
            status = os.stat(self.path)
        except (PlanError, OSError) as problem:
            if str(problem) != self._problem:
                self._problem = str(problem)
                report_ignored(problem)
            return None
        age = time.time() - max(status.st_mtime, status.st_ctime)
        settled = text == self._seen or age > INTERVAL
        self._seen, self._problem = text, ""
        return text if settled and text != self.handled else None


def report_ignored(problem: Exception) -> None:
    warn(f"the edited plan file was not applied, and training goes on as before: {problem}")
