import base64
import hashlib
import random

from boat_sdk import (
    FileFolderRequest,
    FileMoveRequest,
    FilePermissionsRequest,
    FileReplaceRequest,
    FileUrlRequest,
    FileWriteRequest,
)
from boat_sdk.boat_helpers import read_text, write_text

from support import eventually, refused, run


def test_text_and_bytes_come_back_as_they_went(api, box):
    written = write_text(api, box, "deep/er/é ?#.txt", "héllo\n")
    assert (written.path, written.size) == ("/home/user/deep/er/é ?#.txt", 7)
    assert read_text(api, box, written.path) == "héllo\n"
    write_text(api, box, "empty", "")
    assert read_text(api, box, "empty") == ""
    content = base64.b64encode(bytes(range(256))).decode()
    api.write_file(box, FileWriteRequest(path="/tmp/bytes", content=content, encoding="base64"))
    assert api.read_file(box, "/tmp/bytes", encoding="base64").content == content
    assert api.artifact(box, "/tmp/bytes") == bytes(range(256))


def test_bad_paths_and_sizes_are_refused(api, box):
    run(api, box, "ln -s /etc out; truncate -s 6M large")
    for path in ("/etc/passwd", "../../etc/passwd", "out/passwd"):
        with refused(400, "invalid_path"):
            api.read_file(box, path)
        with refused(400, "invalid_path"):
            api.create_upload_url(box, FileUrlRequest(path=path))
    with refused(400, "sandbox_direct_failed", "No such file or directory"):
        api.read_file(box, "missing")
    with refused(413, "file_too_large"):
        api.read_file(box, "large")
    with refused(413, "file_too_large"):
        write_text(api, box, "large", "x" * (5 << 20 | 1))
    with refused(400, "invalid_content"):
        api.write_file(box, FileWriteRequest(path="large", content="!", encoding="base64"))
    with refused(400, "invalid_mode"):
        api.set_file_permissions(box, FilePermissionsRequest(path="large", mode="rwx"))


def test_a_tree_is_listed_searched_changed_and_deleted(api, box):
    folder = api.create_folder(box, FileFolderRequest(path="tree/src", mode="750"))
    assert (folder.is_dir, folder.mode, folder.name) == (True, "0750", "src")
    write_text(api, box, "tree/a.py", "one\nx.y x.y\n")
    write_text(api, box, "tree/b.txt", "xzy\n")
    assert api.set_file_permissions(box, FilePermissionsRequest(path="tree/a.py", mode="0700")).mode == "0700"
    assert [entry.name for entry in api.list_files(box, "tree").files] == ["a.py", "b.txt", "src"]
    assert api.list_files(box).path == "/home/user"

    with refused(400, "sandbox_direct_failed"):
        api.move_file(box, FileMoveRequest(source="tree/a.py", destination="tree/b.txt"))
    moved = api.move_file(box, FileMoveRequest(source="tree/a.py", destination="tree/src/a.py"))
    assert api.get_file_info(box, moved.destination).size == 12
    assert api.search_files(box, "*.py", path="tree").files == [moved.destination]
    [found] = api.find_in_files(box, "x.y", path="tree").matches
    assert (found.file, found.line, found.content) == (moved.destination, 2, "x.y x.y")
    assert len(api.find_in_files(box, "x.y", path="tree", regex=True).matches) == 2

    request = FileReplaceRequest(paths=["tree/src/a.py", "tree/none"], pattern="x.y", new_value="z")
    assert [(done.success, done.replacements) for done in api.replace_in_files(box, request).results] == [
        (True, 2),
        (False, None),
    ]
    assert read_text(api, box, moved.destination) == "one\nz z\n"
    with refused(400, "sandbox_direct_failed"):
        api.delete_file(box, "tree")
    assert api.delete_file(box, "tree", recursive=True).path == "/home/user/tree"
    run(api, box, "test ! -e tree")


def test_a_signed_url_moves_one_file_one_way_until_it_expires(api, box, http):
    data = random.Random(1).randbytes(6 << 20)
    upload = api.create_upload_url(box, FileUrlRequest(path="signed/file"))
    assert (upload.method, upload.path) == ("PUT", "/home/user/signed/file")
    assert http.put(upload.url, data=data).status_code == 200
    assert run(api, box, "md5sum <signed/file").split()[0] == hashlib.md5(data).hexdigest()

    download = api.create_download_url(box, FileUrlRequest(path="signed/file"))
    assert hash(http.get(download.url).content) == hash(data)
    mixed = f"{download.url.rpartition('.')[0]}.{upload.url.rpartition('.')[2]}"
    wrong = [http.get(upload.url), http.put(download.url, data=b""), http.get(mixed)]
    assert [reply.status_code for reply in wrong] == [403, 403, 403]
    brief = api.create_upload_url(box, FileUrlRequest(path="signed/brief", ttl_seconds=1))
    eventually(lambda: "expired" in http.put(brief.url, data=b"").text)
