"""Artifacts that several folders of tests use, and that one run compiles once."""

from filelock import FileLock

import xpuc


def compiled_once(run_folder, name, source, **options):
    """The path of `name`.xpu. `source` gives the model, and is passed a path beside that to save it under."""
    (folder := run_folder / "artifacts").mkdir(exist_ok=True)
    with FileLock(folder / f"{name}.lock"):
        if not (path := folder / f"{name}.xpu").exists():
            xpuc.compile(source(folder / name), targets=["cpu"], **options).save(path)
    return path
