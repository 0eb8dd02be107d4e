"""Random changes to single rows."""


class Changes:
    """Makes them in one session. Where a table has no row to change, or no key to spare, nothing happens."""

    def __init__(self, database, rng):
        self.database, self.rng, self.session = database, rng, database.connect()

    def any(self, table):
        actions = [self.insert, self.update, self.delete]
        if table.key:
            actions += [self.update, self.change_key]
        self.rng.choice([self.insert, *actions])(table)

    def insert(self, table, **given):
        row = {name: column.value(self.rng) for name, column in table.columns.items()} | given
        if table.key and not table.key.keys() <= given.keys():
            if not (key := self._pick_key(table, in_use=False)):
                return
            row |= zip(table.key, key, strict=True)
        marks = ", ".join("%s" for _ in row)
        self.session.run(f"INSERT INTO {table.name} ({', '.join(row)}) VALUES ({marks})", list(row.values()))

    def update(self, table, row=None):
        names = self.rng.sample(list(table.columns), self.rng.randint(1, max(1, len(table.columns) // 2)))
        self.set(table, row or self.pick_row(table), {name: table.columns[name].value(self.rng) for name in names})

    def change_key(self, table):
        if key := self._pick_key(table, in_use=False):
            self.set(table, self.pick_row(table), dict(zip(table.key, key, strict=True)))

    def delete(self, table, row=None):
        if row := row or self.pick_row(table):
            self.session.run(f"DELETE FROM {table.name} {self._where(table)}", row)

    def set(self, table, row, new):
        if row:
            assignments = ", ".join(f"{name} = %s" for name in new)
            self.session.run(f"UPDATE {table.name} SET {assignments} {self._where(table)}", [*new.values(), *row])

    def pick_row(self, table):
        """Return what tells a row from the others: its key, or else all its values."""
        if table.key:
            return self._pick_key(table, in_use=True)
        rows = sorted(self.session.run(f"SELECT * FROM {table.name}"), key=repr)
        return self.rng.choice(rows) if rows else None

    def _pick_key(self, table, in_use):
        used = set(self.session.run(f"SELECT {', '.join(table.key)} FROM {table.name}"))
        keys = [key for key in table.key_pool if (key in used) == in_use]
        return self.rng.choice(keys) if keys else None

    def _where(self, table):
        if table.key:
            return "WHERE " + " AND ".join(f"{name} = %s" for name in table.key)
        return self.database.where_one_equals(table)

    def close(self):
        self.session.close()
