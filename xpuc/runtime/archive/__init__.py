"""An artifact's file: a zip archive whose members are checked as they are read."""

from xpuc.runtime.archive.container import reading_archive, write_archive

__all__ = ["reading_archive", "write_archive"]
