"""Generated trees, random changes to them, and the state by which two trees are compared."""

import os
import shutil
import stat


def read_tree_state(root):
    """Return the mode, mtime and content of every entry, except sockets and FIFOs."""
    state = {}
    for directory, subdirectories, file_names in os.walk(root):
        paths = (os.path.join(directory, name) for name in subdirectories + file_names)
        for path in [directory, *paths]:
            status = os.lstat(path)
            content = None
            if stat.S_ISLNK(status.st_mode):
                content = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    content = file.read()
            elif not stat.S_ISDIR(status.st_mode):
                continue
            state[os.path.relpath(path, root)] = (status.st_mode, status.st_mtime_ns, content)
    return state


def generate_packages(root, package_count, files_per_package):
    for package_index in range(package_count):
        directory = root / f"p{package_index % 5}" / f"package {package_index}é"
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(files_per_package):
            (directory / f"f{index}.js").write_text(f"{package_index}.{index}\n" * (index % 4))


def mutate_tree(root, generator, change_count=6):
    for _ in range(change_count):
        entries = sorted(root.rglob("*"))
        directories = [root, *(path for path in entries if path.is_dir(follow_symlinks=False))]
        path = generator.choice(generator.choice([entries, directories[1:] or entries]))
        unused_path = generator.choice(directories) / f"new{generator.getrandbits(24)}"
        generator.choice(_MUTATIONS)(path, unused_path, generator)


def overwrite_keeping_size_and_mtime(path, content=None):
    status = path.stat()
    path.write_bytes(b"x" * status.st_size if content is None else content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _delete_entry(path, *_):
    shutil.rmtree(path) if path.is_dir(follow_symlinks=False) else path.unlink()


def _overwrite_file(path, _, generator):
    if path.is_file(follow_symlinks=False):
        overwrite_keeping_size_and_mtime(path, generator.randbytes(path.stat().st_size))


def _add_file(_, unused_path, generator):
    unused_path.write_bytes(generator.randbytes(generator.randrange(9000)))


def _rename_entry(path, unused_path, _):
    if not unused_path.is_relative_to(path):
        path.rename(unused_path)


def _change_mode(path, _, generator):
    if not path.is_symlink():
        path.chmod(generator.choice([0o700, 0o777, 0o755] + [0o640, 0o4755] * path.is_file()))


def _add_hard_link(path, unused_path, _):
    if path.is_file(follow_symlinks=False):
        os.link(path, unused_path)


def _replace_with_directory(path, *_):
    _delete_entry(path)
    path.mkdir()
    (path / "inner").write_text("inner")


def _replace_with_file(path, *_):
    _delete_entry(path)
    path.write_text("replacement")


def _replace_with_symlink(path, _, generator):
    _delete_entry(path)
    path.symlink_to(generator.choice(["nowhere", "f1.js", "a/b"]))


def _replace_with_fifo(path, *_):
    _delete_entry(path)
    os.mkfifo(path)


_MUTATIONS = [_overwrite_file] * 4 + [
    _add_file,
    _replace_with_fifo,
    _replace_with_file,
    _replace_with_directory,
    _replace_with_symlink,
    _change_mode,
    _delete_entry,
    _add_hard_link,
    _rename_entry,
]
