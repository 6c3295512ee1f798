import pytest

from vmplan import InputError
from vmplan.drivers.libvirt.archive import Archive


def test_every_version_is_kept_once_and_only_its_owner_can_read_it(tmp_path):
    archive = Archive(tmp_path / "archive")
    first, second = archive.keep("..", "one"), archive.keep("..", "two")
    assert archive.keep("..", "one", {"snapshot-0001": "monday"}) == first
    assert set((tmp_path / "archive").iterdir()) == {first, second}
    assert [path.read_text() for path in sorted(first.iterdir())] == ["one", "monday"]
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "archive").touch()
    with pytest.raises(InputError, match=r"cannot be kept in .*archive: File exists"):
        Archive(tmp_path / "archive").keep("a", "one")
