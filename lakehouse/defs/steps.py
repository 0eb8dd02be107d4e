"""How every asset here is declared, so that each can be read as its few lines of the story."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dagster as dg

from lakehouse.config import Config
from lakehouse.defs.resources import resource_keys, spark_of
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import failures
from lakehouse.iceberg.lake import Lake

KINDS = {"spark", "iceberg"}
# Marks the daily runs, so that dagster.yaml can keep them from filling the queue's slots.
DAILY = {"lakehouse/daily": "true"}
Events = Iterator[Any]
Body = Callable[[dg.AssetExecutionContext, Lake], Events]


def step(
    config: Config,
    specs: Sequence[dg.AssetSpec],
    checks: Sequence[dg.AssetCheckSpec] = (),
    name: str | None = None,
    **options: Any,
) -> Callable[[Body], dg.AssetsDefinition]:
    """Declare an asset with its checks, as one step. Run without the asset, the checks are a full audit."""

    def declare(body: Body) -> dg.AssetsDefinition:
        @dg.multi_asset(
            name=name or specs[0].key.to_python_identifier(),
            specs=specs,
            check_specs=checks,
            can_subset=True,
            required_resource_keys=resource_keys(config),
            **options,
        )
        def assets(context: dg.AssetExecutionContext) -> Events:
            with plain_failures():
                for event in body(context, spark_of(context).lake):
                    if not isinstance(event, dg.MaterializeResult) or event.asset_key in context.selected_asset_keys:
                        yield event

        return assets

    return declare


@contextmanager
def plain_failures() -> Iterator[None]:
    """Our errors say what to do, so the UI shows their message and no traceback."""
    try:
        yield
    except LakehouseError as error:
        raise dg.Failure(str(error), metadata={"error": type(error).__name__}) from None
    except Exception as error:
        if not failures.is_from_spark(error):
            raise
        raise dg.Failure(failures.brief(error)) from error
