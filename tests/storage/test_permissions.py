"""A store uses no folder and no file that another user can have written."""

import grp
import os
import pwd
import re
import subprocess
from types import SimpleNamespace

import pytest

import kvcache as kv
from tests.storage.test_folder import files
from tests.storage.test_store import new, once
from tests.support import serve, tokens


@pytest.fixture
def store(tmp_path):
    once(place := tmp_path / "my store", tokens(40))
    return place


def group_of(monkeypatch, store, name, members):
    """Say what the store's group is, which is the main group of the user `me`."""
    gid = store.stat().st_gid
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: SimpleNamespace(pw_name="me", pw_gid=gid))
    group = SimpleNamespace(gr_name=name, gr_mem=members, gr_gid=gid)
    monkeypatch.setattr(grp, "getgrgid", lambda gid: group)


def give_away(monkeypatch, path):
    """Only root can really do that, so for the others each `stat` of it is changed."""
    if os.geteuid() == 0:
        os.lchown(path, 54321, -1)
        return
    inode = path.lstat().st_ino
    for name in ("stat", "lstat", "fstat"):
        stock = getattr(os, name)

        def changed(*arguments, stock=stock, **options):
            status = stock(*arguments, **options)
            theirs = os.stat_result((*status[:4], 54321, *status[5:]))
            return theirs if status.st_ino == inode else status

        monkeypatch.setattr(os, name, changed)


@pytest.mark.parametrize("part", ["", "v1"])
@pytest.mark.parametrize("mode", [0o777, 0o1777, 0o702, 0o770])
@pytest.mark.parametrize("group", [("staff", []), ("me", ["you"])])
def test_a_folder_that_others_may_write_to_is_refused_with_the_way_out(
    store, monkeypatch, part, mode, group
):
    group_of(monkeypatch, store, *group)
    (store / part).chmod(mode)
    with pytest.raises(kv.InvalidInputError, match="can be written to by") as refusal:
        new(store)
    subprocess.run(re.search("`(.*)`", str(refusal.value))[1], shell=True, check=True)
    assert once(store, tokens(40)).length == 39


def test_a_refused_folder_is_left_empty_and_a_new_one_inside_it_opens(tmp_path):
    tmp_path.chmod(0o1777)
    with pytest.raises(kv.InvalidInputError, match="name a new folder"):
        new(tmp_path)
    assert not list(tmp_path.iterdir())
    assert [once(tmp_path / "mine", tokens(40)).length for _ in range(2)] == [0, 39]


@pytest.mark.parametrize("mode", [0o700, 0o750, 0o755, 0o775, 0o2775])
def test_folders_that_only_this_user_may_write_to_open(store, monkeypatch, mode):
    group_of(monkeypatch, store, "me", [])
    for path in (store, store / "v1", *files(store)):
        path.chmod(mode)
    assert once(store, tokens(40)).length == 39


def test_an_access_list_that_lets_another_user_write_is_refused(store, monkeypatch):
    group_of(monkeypatch, store, "me", [])
    store.chmod(0o770)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(os, "listxattr", lambda path: ["system.posix_acl_access"], raising=False)
    with pytest.raises(kv.InvalidInputError, match="access list"):
        new(store)


@pytest.mark.parametrize("part", ["", "v1"])
def test_another_users_folder_is_refused(store, monkeypatch, part):
    give_away(monkeypatch, store / part)
    with pytest.raises(kv.InvalidInputError, match=r"belongs to another user.*chown"):
        new(store)


@pytest.mark.parametrize("part", ["", "v1"])
def test_a_link_is_judged_by_its_owner_and_by_where_it_leads(store, tmp_path, monkeypatch, part):
    target = (store / part).rename(tmp_path / "elsewhere")
    (store / part).symlink_to(target)
    assert once(store, tokens(40)).length == 39
    target.chmod(0o777)
    with pytest.raises(kv.InvalidInputError, match="by anyone"):
        new(store)
    target.chmod(0o700)
    give_away(monkeypatch, store / part)
    with pytest.raises(kv.InvalidInputError, match="another user's link"):
        new(store)


@pytest.mark.parametrize("how", ["another's", "open to all", "a pipe"])
def test_a_file_that_another_user_may_have_left_is_a_miss_and_is_replaced(store, monkeypatch, how):
    path = max(files(store), key=lambda each: each.stat().st_size)
    os.link(path, store / "so that its inode is not used again")
    if how == "another's":
        give_away(monkeypatch, path)
    elif how == "a pipe":
        path.unlink()
        os.mkfifo(path)
    else:
        path.chmod(0o666)
        assert once(store, tokens(40)).length == 39  # nobody else can reach it yet
        store.chmod(0o755)
        path.parent.chmod(0o755)
    with new(store) as cache:
        assert serve(cache, tokens(40)).length == 0
    assert cache.stats().store_errors
    assert once(store, tokens(40)).length == 39
