"""Files that are written again, moved or made by hand lose no change and repeat none."""

import os
import time

import pytest

from lakehouse import stream_changes
from lakehouse_tests.support.project import FIRST, FOURTH, LOAD, NOTES, SECOND, THIRD

REPLACING = NOTES | {"source": {"on_reload": "replace"}}


def test_the_plan_of_a_reload_names_the_undone_changes_that_it_brings_back(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,good\n"})
    good = project.snapshot()
    project.merge({FIRST: "U,1,bad\n"})
    assert "brings back" not in project.run("reload", "products", status=2).output
    project.run("rollback", "products", "--to", good, "--yes")
    assert f"rolled back or discarded, from {FIRST}" in project.run("reload", "products", status=2).output
    project.path(FIRST).unlink()
    said = project.run("reload", "products", "--yes").output
    assert "brings back" not in said and f"1 file now gone: {FIRST}" in said
    assert project.rows() == [(1, "good")]


def later(project, name):
    os.utime(project.path(name), (time.time() + 60,) * 2)


def move(project, old, new):
    """As on S3, where the object gets a new time."""
    project.land({new: project.path(old).read_bytes()})
    project.path(old).unlink()


@pytest.mark.system
def test_a_load_that_is_mended_or_uploaded_again_keeps_the_later_changes(make_project):
    project = make_project(REPLACING)
    project.merge({LOAD: "1,a\n2,b\nx,c\n"})
    project.merge({FIRST: "U,2,changed\nI,4,added\n"})
    expected = [(1, "a"), (2, "changed"), (3, "c"), (4, "added")]
    assert project.failed_checks({LOAD: "1,a\n2,b\n3,c\n"}) == {}
    assert project.rows() == expected and not project.quarantine()
    project.merge({LOAD: "1,a\r\n2,b\r\n3,c\r\n"})
    assert project.rows() == expected and not project.held()

    assert "do not show that it is newer" in project.failed_checks({LOAD: "1,A\n2,B\n3,c\n"})["no_held_files"]
    assert project.rows() == expected
    assert "applies 1 change file from before" in project.run("reload", "products", "--yes").output
    assert project.rows() == [(1, "A"), *expected[1:]]


@pytest.mark.parametrize("key", [["id"], []])
def test_a_load_that_shows_the_changes_replaces_them_and_keeps_those_that_land_with_it(make_project, key):
    project = make_project(REPLACING | {"key": key})
    project.merge({LOAD: "1,a\n2,b\n3,c\n", FIRST: "I,4,d\nI,5,e\nI,6,deleted unseen\n"})
    project.merge({SECOND: "I,7,after the load\n", LOAD: "1,a\n2,b\n3,c\n4,d\n5,e\n"})
    assert [row[0] for row in project.rows()] == [1, 2, 3, 4, 5, 7] and not project.held()


def test_no_change_is_passed_over_for_its_time_alone(make_project):
    project = make_project(REPLACING)
    project.merge({LOAD: "1,a\n", FIRST: "I,2,b\nI,3,c\n"})
    project.land({SECOND: "I,4,copied before its load\n", LOAD: "1,a\n2,b\n3,c\n"})
    later(project, LOAD)
    project.merge()
    assert len(project.rows()) == 4 and "do not show" in project.held()[LOAD]


def test_files_that_go_and_come_back_are_no_truncate(make_project):
    project = make_project(REPLACING)
    files = {LOAD: "1,a\n", FIRST: "U,1,changed\n"}
    project.merge(files)
    for name in files:
        project.path(name).unlink()
    project.merge()
    assert "truncate" in project.failed_checks({LOAD: files[LOAD]})["source_not_reloaded"]
    assert project.failed_checks(files) == {} and project.rows() == [(1, "changed")]


def test_a_file_counts_once_wherever_it_is_moved_or_copied(make_project):
    project = make_project(REPLACING | {"key": []})
    project.merge({LOAD: "1,a\n", FIRST: "I,2,b\nI,x,c\nI,4,d\n", f"backup/{LOAD}": "1,a\n"})
    project.path(f"backup/{LOAD}").unlink()
    move(project, LOAD, f"archive/{LOAD}")
    move(project, FIRST, f"archive/done-{FIRST}")
    project.merge({SECOND: "I,5,e\n"})
    assert [row[0] for row in project.rows()] == [1, 2, 4, 5]

    project.path("archive").rename(project.path("2024"))
    project.merge({f"2024/{SECOND}": "I,5,e\n"})
    project.merge({f"2024/done-{FIRST}": "I,2,b\nI,3,c\nI,4,d\n"})
    assert [row[0] for row in project.rows()] == [1, 2, 3, 4, 5] and not project.quarantine()
    project.run("reload", "products", "--yes")
    assert project.json("status")[0]["pending_files"] == 0

    for name in (SECOND, f"2024/{SECOND}"):
        project.path(name).unlink()
    assert project.failed_checks({THIRD: "I,5,e\n"}) == {}  # another file, which only says the same
    assert [row[0] for row in project.rows()] == [1, 2, 3, 4, 5, 5]


def test_a_renamed_file_keeps_its_place_and_a_hand_made_one_needs_a_time(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,a\n", "early.csv": "U,1,by hand\n"})
    project.merge({FIRST: "U,1,first\n", SECOND: "U,1,second\n"})
    project.path(FIRST).rename(project.path("seen.csv"))
    project.merge({"fix.csv": "U,1,fixed\n"})
    project.run("replay", status=3)
    assert project.rows() == [(1, "second")] and list(project.held()) == ["fix.csv"]
    project.path("fix.csv").rename(project.path(THIRD.replace(".csv", "-fix.csv")))
    project.merge()
    assert project.rows() == [(1, "fixed")]
    project.merge({FOURTH: "U,1,last\n"})
    assert project.rows() == [(1, "last")]


def test_a_reload_by_hand_does_not_let_old_changes_beat_a_new_load(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,a\n", FIRST: "U,1,b\nI,2,b\n"})
    project.land({LOAD: "1,c\n2,b\n"})
    assert "Pass --latest" in project.run("reload", "products", "--yes", status=2).output
    assert f"up to {FIRST}" in project.run("reload", "products", "--latest", "--yes").output
    assert project.rows() == [(1, "c"), (2, "b")]


def test_a_stream_keeps_changes_that_share_an_offset_and_says_where_it_cannot_tell_repeats(make_project):
    project = make_project(NOTES | {"key": []})
    topic = project.root / "topic"
    topic.mkdir()

    def stream(checkpoint, offset):
        changes = project.lake.spark.readStream.schema("at long, id int, note string").csv(str(topic))
        query = stream_changes(
            changes if offset else changes.drop("at"),
            "products",
            checkpoint=str(project.root / checkpoint),
            offset=offset,
            trigger_seconds=0.1,
            config=project.file,
        )
        query.processAllAvailable()
        query.stop()

    (topic / "1.csv").write_text("7,1,a\n")
    stream("first", "at")
    (topic / "2.csv").write_text("7,2,b\n")
    stream("second", "at")
    assert project.rows() == [(1, "a"), (2, "b")]
    stream("third", None)
    project.path("").mkdir(parents=True, exist_ok=True)
    assert "new checkpoint" in project.failed_checks()["in_step"]


def test_large_objects_that_get_other_etags_as_they_move_count_once(make_project, aws):
    project = make_project(
        REPLACING | {"key": [], "source": REPLACING["source"] | aws.source}, aws=aws.warehouse["aws"]
    )
    files = {LOAD: f"1,{'a' * 1000}\n" * 300, FIRST: f"I,2,{'b' * 1000}\n" * 300}
    aws.land(files)
    project.merge()
    for name, text in files.items():
        place = {"Bucket": aws.bucket, "Key": f"dms/products/archive/{name}"}
        place["UploadId"] = aws.s3.create_multipart_upload(**place)["UploadId"]
        part = {"ETag": aws.s3.upload_part(**place, PartNumber=1, Body=text)["ETag"], "PartNumber": 1}
        aws.s3.complete_multipart_upload(**place, MultipartUpload={"Parts": [part]})
        aws.s3.delete_object(Bucket=aws.bucket, Key=f"dms/products/{name}")
    assert project.failed_checks() == {}
    assert project.sql("SELECT id, count(*) FROM products GROUP BY id ORDER BY id") == [(1, 300), (2, 300)]
    assert project.json("status")[0]["pending_files"] == 0
