"""Iceberg's REST protocol, which S3 Tables also speaks."""

from functools import cached_property
from typing import Any

from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.table import Table as IcebergTable

from lakehouse.iceberg.catalogs.directory import Directory


class Rest(Directory):
    def load(self, namespace: str, name: str) -> IcebergTable | None:
        try:
            return self._catalog.load_table((namespace, name))
        except (NoSuchTableError, NoSuchNamespaceError):
            return None

    def names(self, prefix: str) -> list[str]:
        namespaces = [space for space in self._catalog.list_namespaces() if space[0].startswith(prefix)]
        return [".".join(table) for namespace in namespaces for table in self._catalog.list_tables(namespace)]

    @cached_property
    def _catalog(self) -> Catalog:
        properties: dict[str, Any] = {k: v for k, v in self.access.java.items() if not k.endswith("-impl")}
        return load_catalog(self.config.catalog.name, **properties | self.access.file_properties())
