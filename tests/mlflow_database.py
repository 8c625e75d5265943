"""New MLflow databases as copies of one, since MLflow's migrations take over a second for each.

This replaces a private function of MLflow. Commands that start cold still make their databases themselves.
"""

import sqlite3
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

from mlflow.store.db import utils
from sqlalchemy import create_engine

_migrate = utils._initialize_tables


@cache
def empty_database():
    """Return the bytes of a database that MLflow's own migrations have made."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mlflow.db")
        engine = create_engine(f"sqlite:///{file}")
        _migrate(engine)
        engine.dispose()
        return file.read_bytes()


def copy_instead_of_migrating():
    utils._initialize_tables = _copy


def _copy(engine):
    with closing(sqlite3.connect(":memory:")) as source, closing(engine.raw_connection()) as target:
        source.deserialize(empty_database())
        source.backup(target.driver_connection)
