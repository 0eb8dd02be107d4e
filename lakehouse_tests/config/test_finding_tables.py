"""Which tables a database's files give, and which names in its settings are refused. None of this needs Spark."""

import json

import pytest

from lakehouse.errors import ConfigError
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.news import look
from lakehouse.sources.lookup import Sources
from lakehouse_tests.support.project import FIRST, LOAD
from lakehouse_tests.support.shop import Shop

PEOPLE = "CREATE TABLE public.people (id int PRIMARY KEY, phone text); CREATE TABLE public.orders (id int PRIMARY KEY);"
PAYMENTS = """
    CREATE TABLE public.people (id int PRIMARY KEY);
    CREATE TABLE public.payments (id int PRIMARY KEY, card text, person int) PARTITION BY RANGE (id);
    CREATE TABLE public.payments_low PARTITION OF public.payments FOR VALUES FROM (0) TO (9) PARTITION BY RANGE (id);
    CREATE TABLE public.first_few PARTITION OF public.payments_low FOR VALUES FROM (0) TO (5);
"""
FIREHOSE = "2024/06/12/10/changes-1-2024-06-12-10-31-25-0b1c2d3e-1111-2222-3333-444455556666"


def make(folder, dump=None, **database):
    shop = Shop(folder, **{"defaults": {"source": {"settle_seconds": 0}}} | database, schema=dump and "schema.sql")
    (folder / "schema.sql").write_text(dump or "", encoding="utf-8")
    return shop


def event(table, op="c", **source):
    return json.dumps({"op": op, "after": {"id": 1}, "source": {"schema": "public", "table": table, **source}}) + "\n"


def sunk(topic, offset=0):
    return f"topics/{topic}/partition=0/{topic}+0+{offset:010}.json"


def tables(shop):
    return {table.name: table for table in Sources(Lake(shop.config)).select()}


def files(shop, name):
    sources = Sources(Lake(shop.config))
    return [file.path for file in sources.landing(sources.table(name)).files]


def people(folder, dump=PEOPLE, **database):
    shop = make(folder, dump, **database)
    shop.land(f"public/people/{FIRST}", content="op,id,phone\nI,1,555\n")
    shop.land(f"public/orders/{FIRST}", content="op,id\nI,1\n")
    return shop


def woken(shop, bookmark):
    news = look(Sources(Lake(shop.config)), shop.config.databases["shop"], bookmark)
    return set(news.work), news.bookmark


@pytest.mark.parametrize("name", ["people", "PUBLIC.People", "shop_public.people", "[public].[people]", "p*e", "*.p*"])
def test_every_setting_reads_a_name_alike(tmp_path, name):
    assert list(tables(people(tmp_path, exclude=[name]))) == ["shop_public.orders"]
    assert list(tables(people(tmp_path, include=[name]))) == ["shop_public.people"]
    found = tables(people(tmp_path, tables={name: {"exclude_columns": ["phone"]}}))
    assert [table.exclude_columns for table in found.values()] == [[], ["phone"]]


@pytest.mark.parametrize("dump", [PEOPLE, None], ids=["schema", "no schema"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("persons", {"exclude": ["persons"]}),
        ("pubic.*", {"exclude": ["pubic.*"]}),
        ("*.poeple*", {"exclude": ["*.poeple*"]}),
        ("public.order", {"include": ["public.order", "people"]}),
        ("public.persons", {"tables": {"public.persons": {"where": "id > 1"}}}),
        ("telephone", {"tables": {"public.people": {"mask": {"telephone": None}}}}),
        ("telephone", {"defaults": {"exclude_columns": ["telephone"]}}),
    ],
)
def test_a_name_that_matches_nothing_is_refused_unless_it_is_to_come(tmp_path, dump, name, settings):
    with pytest.raises(ConfigError, match="add the name to `not_yet`") as refusal:
        tables(people(tmp_path, dump, **settings))
    assert f"`{name}`" in str(refusal.value)
    assert "shop_public.people" in tables(people(tmp_path, dump, **settings, not_yet=[name]))


@pytest.mark.system
def test_a_slip_stops_a_table_that_is_synced_by_itself(jvm, tmp_path):
    people(tmp_path).sync()
    shop = people(tmp_path, tables={"persons": {"exclude_columns": ["phone"]}})
    with pytest.raises(ConfigError, match="matches no table"):
        Sources(Lake(shop.config)).table("shop_public.people")


def test_a_pattern_and_a_table_of_the_schema_may_wait_for_their_files(tmp_path):
    dump = PEOPLE + "CREATE TABLE public.cards (id int, pin text);"
    private = {"defaults": {"exclude_columns": ["pin"]}, "tables": {"cards": {"where": "id > 1"}}}
    assert len(tables(people(tmp_path, dump, exclude=["*._*", "*.tmp_*"], **private))) == 2


def test_a_pattern_is_no_slip_for_a_table_that_has_its_word_elsewhere(tmp_path):
    dump = PEOPLE + "CREATE TABLE public.backup_codes (id int); CREATE TABLE public.order_hold (id int);"
    assert len(tables(people(tmp_path, dump, exclude=["*_backup", "*_old"]))) == 2


def test_the_copy_of_an_excluded_table_is_refused(tmp_path):
    shop = people(tmp_path, exclude=["people"])
    shop.land(f"public/_people_gho/{LOAD}", content="id,phone\n1,555\n")
    with pytest.raises(ConfigError, match="may be a copy"):
        tables(shop)


def test_files_that_give_no_table_are_an_error(tmp_path):
    shop = make(tmp_path)
    shop.land(LOAD, content="1\n")
    with pytest.raises(ConfigError, match="none of them is a table's"):
        tables(shop)


def test_partitions_are_their_parent_s_and_wake_it(jvm, tmp_path):
    shop = make(tmp_path, PAYMENTS, tables={"payments": {"exclude_columns": ["card"]}})
    shop.land(f"public/first_few/{LOAD}", content="1,a,1\n")
    assert [(name, table.exclude_columns) for name, table in tables(shop).items()] == [
        ("shop_public.payments", ["card"])
    ]
    shop.land(f"public/payments/{LOAD}", content="1,a,1\n")
    shop.sync()
    assert files(shop, "shop_public.payments") == [LOAD, f"_partitions/public/first_few/{LOAD}"]
    nobody, bookmark = woken(shop, {})
    shop.land(f"public/first_few/{FIRST}", content="U,1,b,1\n")
    assert (nobody, woken(shop, bookmark)[0]) == (set(), {"shop_public.payments"})


@pytest.mark.parametrize(
    ("settings", "table", "said"),
    [
        ({"exclude": ["first_few"]}, "first_few", "name public.payments instead"),
        ({"tables": {"first_few": {"mask": {"card": None}}}}, "first_few", "name public.payments instead"),
        ({}, "payments_new", "may be a partition of public.payments"),
        ({"include": ["payments"]}, "payments_new", "may be a partition of public.payments"),
    ],
)
def test_a_partition_cannot_go_its_own_way(tmp_path, settings, table, said):
    shop = make(tmp_path, PAYMENTS, **settings)
    shop.land(f"public/{table}/{LOAD}", content="1,a,1\n")
    with pytest.raises(ConfigError, match=said):
        tables(shop)


def test_a_partitioned_table_without_a_key_takes_one_load(tmp_path):
    shop = make(tmp_path, PAYMENTS.replace("PRIMARY KEY, card", ", card"))
    shop.land(f"public/payments/{LOAD}", f"public/first_few/{LOAD}", content="1,a,1\n")
    assert files(shop, "shop_public.payments") == [f"_partitions/public/first_few/{LOAD}"]


@pytest.mark.parametrize("dump", ['CREATE TABLE public."顧客" (id int); CREATE TABLE public."注文" (id int);', None])
def test_the_events_name_the_tables_that_a_topic_cannot(tmp_path, dump):
    shop = make(tmp_path, dump)
    shop.land(sunk("app.public.__"), content=event("顧客") + event("注文"))
    found = {name: table.source.table for name, table in tables(shop).items()}
    assert found == {"shop_public.顧客": "public.顧客", "shop_public.注文": "public.注文"}


@pytest.mark.parametrize(
    ("first", "later"),
    [
        ("app.public.people-0-9.gz", "app.public.people-0-10.gz"),
        (FIREHOSE, FIREHOSE.replace("-31-", "-32-")),
        (f"cdc/raw/{FIREHOSE}", f"cdc/raw/{FIREHOSE}".replace("-31-", "-32-")),
    ],
)
def test_aiven_s_and_firehose_s_names_are_found_and_watched(jvm, tmp_path, first, later):
    shop = make(tmp_path, PEOPLE)
    shop.land(first, content=event("people"))
    assert [(name, table.source.format) for name, table in tables(shop).items()] == [("shop_public.people", "debezium")]
    shop.sync()
    bookmark = woken(shop, woken(shop, {})[1])[1]
    assert woken(shop, bookmark)[0] == set()
    shop.land(later, content=event("people"))
    assert woken(shop, bookmark)[0] & {"*", "shop_public.people"}
    assert len(files(shop, "shop_public.people")) == 2


def test_a_table_gets_a_shared_file_that_has_only_its_truncate(tmp_path):
    shop = make(tmp_path, PEOPLE)
    shop.land(FIREHOSE, content=event("people") + event("orders"))
    truncate = event("people", "t").replace('{"id": 1}', "null")
    shop.land(FIREHOSE.replace("10-31", "10-32"), content=event("orders") + truncate)
    assert len(files(shop, "shop_public.people")) == 2


def test_a_table_keeps_its_name_when_another_sql_server_database_brings_a_namesake(jvm, tmp_path):
    shop = make(tmp_path, defaults={"key": ["id"], "columns": {"id": "int"}})
    shop.land(sunk("erp.north.dbo.items"), sunk("erp.south.dbo.items"), sunk("erp.north.dbo.users"))
    assert list(tables(shop)) == ["shop_dbo.users", "shop_north_dbo.items", "shop_south_dbo.items"]
    shop.sync()
    shop.land(sunk("erp.east.dbo.users"))
    folders = {name: table.folder for name, table in tables(shop).items() if "users" in name}
    assert folders == {
        "shop_dbo.users": "topics/erp.north.dbo.users",
        "shop_east_dbo.users": "topics/erp.east.dbo.users",
    }


def test_a_collection_s_key_is_its_id(tmp_path):
    shop = make(tmp_path)
    source = {"connector": "mongodb", "db": "app", "collection": "users"}
    shop.land(sunk("m.app.users"), content=json.dumps({"op": "c", "after": '{"_id": "a", "id": 4}', "source": source}))
    assert tables(shop)["shop_app.users"].key == ["_id"]


@pytest.mark.parametrize("copy", ["_people_gho", "people_2024"])
def test_a_copy_of_a_private_table_is_not_stored_unasked(tmp_path, copy):
    private = {"people": {"exclude_columns": ["phone"]}}
    shop = people(tmp_path, tables=private)
    shop.land(f"public/people_tags/{FIRST}", content="op,id,tag\nI,1,a\n")
    assert len(tables(shop)) == 3
    shop.land(f"public/{copy}/{FIRST}", content="op,id,phone\nI,1,555\n")
    with pytest.raises(ConfigError, match="whose privacy settings it lacks"):
        tables(shop)
    assert len(tables(people(tmp_path, tables=private | {copy: {}}))) == 4


@pytest.mark.parametrize(("path", "kind"), [(f"public/jobs/{LOAD}", "string"), (sunk("a.public.jobs"), "bigint")])
def test_an_interval_is_text_only_from_dms(tmp_path, path, kind):
    shop = make(tmp_path, "CREATE TABLE public.jobs (id int PRIMARY KEY, lasts interval);")
    shop.land(path)
    assert tables(shop)["shop_public.jobs"].source_schema.types["lasts"] == kind


def test_the_schema_topic_is_no_table_and_reaches_those_that_it_empties(jvm, tmp_path):
    shop = make(tmp_path, defaults={"key": ["id"], "columns": {"id": "int"}, "source": {"settle_seconds": 0}})
    shop.land(sunk("app.store.items"), sunk("app.store.users"), sunk("app"))
    shop.sync()
    nobody, bookmark = woken(shop, {})
    statement = {"source": {"snapshot": "false"}, "databaseName": "store", "ddl": "TRUNCATE items"}
    shop.land(sunk("app", 1), content=json.dumps(statement))
    assert (nobody, woken(shop, bookmark)[0]) == (set(), {"*"})
    assert {name: len(files(shop, name)) for name in tables(shop)} == {"shop_store.items": 2, "shop_store.users": 1}


@pytest.mark.parametrize("place", ["defaults", "tables"])
def test_a_sink_s_key_files_are_read_in_the_table_s_encoding(tmp_path, place):
    settings = {"source": {"encoding": "latin-1"}}
    shop = make(tmp_path, **{place: settings if place == "defaults" else {"public.people": settings}})
    stem = "topics/shop.public.people/partition=0/shop.public.people+0+0000000000"
    shop.land(f"{stem}.json", content=event("people"))
    shop.path(f"{stem}.keys.json").write_text('{"id": "café"}\n', "latin-1")
    assert [table.key for table in Sources(Lake(shop.config)).select()] == [["id"]]


@pytest.mark.parametrize(
    ("load", "source"), [("LOAD00000001.csv", {}), ("all_full.csv", {"full_loads": ["*_full.csv"]})]
)
def test_a_keyless_table_that_is_loaded_under_its_own_name_and_its_partition_s_counts_once(tmp_path, load, source):
    dump = PAYMENTS.replace("id int PRIMARY KEY, card", "id int, card")
    defaults = {"key": [], "source": {"settle_seconds": 0, **source}}
    shop = make(tmp_path, dump, include=["public.payments"], defaults=defaults)
    shop.land(f"public/payments/{load}", f"public/first_few/{load}", content="1,a,1\n")
    assert len(files(shop, "shop_public.payments")) == 1
