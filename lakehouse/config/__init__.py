"""The typed model of lakehouse.yaml."""

from lakehouse.config.load import load_config
from lakehouse.config.project import Backoff, Config
from lakehouse.config.report import Report
from lakehouse.config.share import Share
from lakehouse.config.table import Source, Table

__all__ = ["Backoff", "Config", "Report", "Share", "Source", "Table", "load_config"]
