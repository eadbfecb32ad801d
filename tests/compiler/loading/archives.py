"""Changing a saved file, into one that this machine could not have written."""

import zipfile


def rewrite(path, suffix, old, new):
    """Replace bytes in the members whose names end with `suffix`."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    changed = {name: data.replace(old, new) for name, data in members.items() if name.endswith(suffix)}
    assert any(data != members[name] for name, data in changed.items()), f"no {old} in {suffix}"
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | changed).items():
            archive.writestr(name, data)
