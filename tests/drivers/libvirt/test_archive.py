import pytest

from vmplan import InputError
from vmplan.drivers.libvirt.archive import Archive
from vmplan.drivers.libvirt.old_copies import OldCopies


def test_every_version_is_kept_once_and_only_its_owner_can_read_it(tmp_path):
    archive = Archive(tmp_path / "archive")
    first, second = archive.save("..", "one"), archive.save("..", "two")
    assert archive.save("..", "one", {"snapshot-0001": "monday"}) == first
    assert set((tmp_path / "archive").iterdir()) == {first, second}
    assert [path.read_text() for path in sorted(first.iterdir())] == ["one", "monday"]
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_marks_follow_the_domain_and_are_left_alone_by_a_call_without_them(tmp_path):
    archive = Archive(tmp_path)
    folder = archive.save("a", "one", marks={"autostart": "", "current-snapshot": "wednesday"})
    archive.save("a", "one", marks={"autostart": None, "current-snapshot": "monday"})
    archive.save("a", "one")
    found = {path.name: path.read_text() for path in folder.iterdir()}
    assert found == {"domain.xml": "one", "current-snapshot": "monday"}


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "archive").touch()
    with pytest.raises(InputError, match=r"cannot be kept in .*archive: File exists"):
        Archive(tmp_path / "archive").save("a", "one")


@pytest.mark.real_time
@pytest.mark.parametrize("text", ["[{", "[1]", '[{"host": "h1"}]'])
async def test_a_damaged_list_of_old_copies_is_not_taken_for_an_empty_one(tmp_path, text):
    (tmp_path / "old-copies.json").write_text(text)
    with pytest.raises(InputError, match=r"old-copies\.json is damaged"):
        await OldCopies(Archive(tmp_path)).load()
