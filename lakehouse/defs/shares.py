"""The asset that makes Lake Formation follow `shares:`."""

import dagster as dg

from lakehouse.aws import sharing
from lakehouse.config import Config
from lakehouse.defs import checks
from lakehouse.defs.steps import Events, step
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.checks.finding import Finding

NAME = "lakehouse_shares"


def shares_asset(config: Config) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        NAME,
        deps=sorted({share.table for share in config.shares.values()}),
        description="Lake Formation's grants, as `shares:` declares them.",
        group_name="sharing",
        kinds={"aws"},
    )

    @step(config, [spec], checks.specs(NAME, "no_drift"))
    def shares(context: dg.AssetExecutionContext, lake: Lake) -> Events:
        plan = sharing.plan(config)
        if context.selected_asset_keys:
            sharing.apply(config, plan)
            yield dg.MaterializeResult(asset_key=NAME, metadata={"changes": dg.MetadataValue.json(plan.changes)})
            plan = sharing.plan(config)
        yield from checks.results(context, NAME, [drift(plan)])

    return shares


def drift(plan: sharing.Plan) -> Finding:
    problems = [
        *([f"Run `lakehouse share apply` for: {'; '.join(plan.changes)}."] if plan.changes else []),
        *(f"Someone else granted {piece}. Revoke it in Lake Formation." for piece in plan.wider),
    ]
    return Finding("no_drift", not problems, " ".join(problems) or "No drift.")
