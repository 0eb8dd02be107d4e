"""A connection to either database."""

from contextlib import contextmanager


class Session:
    """Takes a connection in autocommit mode, so that transactions are spelt out."""

    def __init__(self, connection):
        self.connection = connection

    def run(self, statement, parameters=None):
        """Return the rows, if the statement gives any."""
        with self.connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall()) if cursor.description else []

    @contextmanager
    def transaction(self, end="COMMIT"):
        self.run("BEGIN")
        yield
        self.run(end)

    def close(self):
        self.connection.close()
