"""What Dagster's pages would show, read from its instance by the rules that its UI follows."""

import asyncio

import dagster as dg
from dagster._core.definitions.data_version import CachingStaleStatusResolver
from dagster._core.loader import LoadingContextForTest


class Pages:
    def __init__(self, daemon):
        self.definitions, self.instance = daemon.definitions, daemon.instance

    def of(self, asset):
        """The metadata of the asset's last materialization."""
        event = self.instance.get_latest_materialization_event(dg.AssetKey.from_user_string(asset))
        return {key: entry.value for key, entry in event.asset_materialization.metadata.items()}

    def column(self, asset, name):
        return [record.data[name] for record in self.of(asset)["preview"].records]

    def failed_checks(self):
        return {name: said for name, (status, said) in self._checks().items() if status.endswith("FAILED")}

    def unevaluated_checks(self):
        return {name: status for name, (status, _) in self._checks().items() if status not in ("SUCCEEDED", "FAILED")}

    def not_green(self):
        """Each asset that is missing, unsynced or short of a partition, and each check that has not passed."""
        graph = self.definitions.resolve_asset_graph()
        stale = CachingStaleStatusResolver(self.instance, graph, LoadingContextForTest(self.instance))
        found = {name: status for name, (status, _) in self._checks().items() if status != "SUCCEEDED"}
        for node in graph.asset_nodes:
            days = set(node.partitions_def.get_partition_keys()) if node.partitions_def else set()
            if days - self.instance.get_materialized_partitions(node.key):
                found[node.key.to_user_string()] = "partitions are missing"
            elif not self.instance.get_latest_materialization_event(node.key):
                found[node.key.to_user_string()] = "never materialized"
            elif causes := stale.get_stale_causes(node.key):
                found[node.key.to_user_string()] = [f"{one.reason}: {one.dependency_asset_key}" for one in causes]
        return found

    def _checks(self):
        keys = self.definitions.resolve_asset_graph().asset_check_keys
        records = self.instance.event_log_storage.get_latest_asset_check_execution_by_key(list(keys))

        async def shown(record):
            loader = LoadingContextForTest(self.instance)
            if not (record and await record.targets_latest_materialization(loader)):
                return "NOT_EVALUATED", ""
            said = getattr(record.evaluation, "description", "") or ""
            return (await record.resolve_status(loader)).name, said.replace("\\", "")

        return {f"{key.asset_key.to_user_string()}, {key.name}": asyncio.run(shown(records.get(key))) for key in keys}
