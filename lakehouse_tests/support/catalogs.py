"""A project's catalog as another program opens it."""

import sqlite3

from pyiceberg.catalog.glue import GlueCatalog
from pyiceberg.catalog.sql import SqlCatalog
from sqlalchemy import NullPool, create_engine

from lakehouse.iceberg.catalogs import sqlite
from lakehouse.iceberg.catalogs.access import Access


def pyiceberg_catalog(config):
    access = Access(config)
    properties = access.file_properties() | {"warehouse": config.warehouse}
    if config.catalog.type == "glue":
        return GlueCatalog(config.catalog.name, **properties, **{"glue.endpoint": access.java["glue.endpoint"]})
    catalog = SqlCatalog(config.catalog.name, uri="sqlite://", **properties)
    catalog.engine.dispose()  # a URL cannot spell every path
    file = sqlite.catalog_file(config)
    catalog.engine = create_engine("sqlite://", creator=lambda: sqlite3.connect(file), poolclass=NullPool)
    return catalog
