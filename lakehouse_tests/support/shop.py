"""A project with one database."""

import yaml

from lakehouse import load_config, sync


class Shop:
    def __init__(self, root, top=None, **database):
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.file = root, root / "lakehouse.yaml"
        defaults = {"key": ["id"], "columns": {"id": "int"}, "source": {"settle_seconds": 0}}
        shop = {"path": "landing", "defaults": defaults} | database
        self.file.write_text(yaml.safe_dump({"databases": {"shop": shop}, **(top or {})}))

    @property
    def config(self):
        return load_config(self.file)

    def path(self, name):
        return self.root / "landing" / name

    def land(self, *names, content=""):
        for name in names:
            self.path(name).parent.mkdir(parents=True, exist_ok=True)
            self.path(name).write_text(content)

    def sync(self):
        """Its test needs the `jvm` fixture."""
        errors = [error for table in sync(self.config).tables.values() for error in table.errors]
        assert not errors, errors
