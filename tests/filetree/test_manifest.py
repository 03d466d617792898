import marshal
import struct

from worktree_tools.filetree.manifest import load_manifest, save_manifest
from worktree_tools.filetree.sync import sync_tree


def pack_format_1_signature(path):
    status = path.lstat()
    fields = (status.st_ino, status.st_mode, status.st_size, status.st_mtime, status.st_ctime_ns)
    return struct.pack("<QIqdq", *fields)


def test_format_1_manifest_is_loaded_and_saved_unchanged(source, destination, tmp_path):
    source = source / "p0"
    sync_tree(source, destination)
    directories = {}
    for directory, subdirectories, names in source.walk():
        relative_path = directory.relative_to(source)
        sides = (directory, destination / relative_path)
        signatures = [b"".join(pack_format_1_signature(side / n) for n in names) for side in sides]
        groups = [("\0".join(names), *signatures, {})] if names else []
        prefix = f"{relative_path}/".removeprefix("./")
        directories[prefix] = (*map(pack_format_1_signature, sides), subdirectories, groups)
    path = tmp_path / "manifest"
    path.write_bytes(b"wtt manifest 1\n" + marshal.dumps((directories, True), 4))
    manifest = load_manifest(path)
    assert (manifest.is_cloned, manifest.entry_count) == (True, 28)
    assert sync_tree(source, destination, manifest) is manifest
    save_manifest(
        manifest.replace_directories({"": manifest.get_directory("")}, is_cloned=True), path
    )
    header, _, content = path.read_bytes().partition(b"\n")
    assert (header, marshal.loads(content)) == (b"wtt manifest 1", (directories, True))


def test_truncated_manifest_loads_as_none(source, destination, tmp_path):
    path = tmp_path / "manifest"
    save_manifest(sync_tree(source, destination), path)
    path.write_bytes(path.read_bytes()[:-40])
    assert load_manifest(path) is None
