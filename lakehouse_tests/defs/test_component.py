import importlib

import dagster as dg

from lakehouse_tests.support.project import THREE_ROWS

DOWNSTREAM = """
import dagster as dg
from lakehouse import LakehouseSpark

@dg.asset(deps=["products"])
def low_stock(lakehouse_spark: LakehouseSpark) -> int:
    return lakehouse_spark.spark_session.table("products").where("quantity_available < 25").count()
"""


def test_another_project_loads_the_component_and_hangs_an_asset_downstream(project, monkeypatch):
    project.land(THREE_ROWS)
    folder = project.root / "their_project/defs"
    (folder / "lake").mkdir(parents=True)
    (folder / "lake/defs.yaml").write_text(
        "type: lakehouse.LakehouseComponent\nattributes: {config: ../../../lakehouse.yaml}"
    )
    (folder / "low_stock.py").write_text(DOWNSTREAM)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(project.root)
    tree = dg.ComponentTree.from_module(importlib.import_module("their_project.defs"), project.root)
    job = dg.define_asset_job("theirs", dg.AssetSelection.assets("low_stock").upstream())
    result = (
        dg.Definitions.merge(tree.build_defs(), dg.Definitions(jobs=[job]))
        .resolve_job_def("theirs")
        .execute_in_process()
    )
    assert result.output_for_node("low_stock") == 2
