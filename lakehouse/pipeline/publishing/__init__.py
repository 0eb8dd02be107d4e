"""Bring a table up to date: plan, merge, audit, and plan again whenever another writer gets there first."""
