"""Taking an artifact apart and zipping it again, as any zip tool would: with valid CRCs."""

import json
import zipfile
import zlib


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, members):
    path.unlink(missing_ok=True)  # The old file may still be mapped.
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def rewrite(path, edit):
    """Apply `edit` to the dict of the archive's members."""
    members = members_of(path)
    edit(members)
    write_members(path, members)


def renew_checksums(members):
    """Those of format 2, as someone would who edits on purpose."""
    if members.pop("checksums.json", None):
        crcs = {name: zlib.crc32(content) for name, content in members.items()}
        members["checksums.json"] = json.dumps(crcs).encode()


def set_in_manifest(path, place, value, *, member="manifest.json", renew=True):
    def edit(members):
        node = document = json.loads(members[member])
        *parents, last = [int(key) if key.isdigit() else key for key in place.split(".")]
        for key in parents:
            node = node[key]
        node[last] = value
        members[member] = json.dumps(document).encode()
        if renew:
            renew_checksums(members)

    rewrite(path, edit)
