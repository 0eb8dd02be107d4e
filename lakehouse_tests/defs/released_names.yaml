# A check with ! is blocking.
without a prefix:
  assets:
    inventory_report:
      group: products
      after: [products]
      checks: [matches_table!]
    joined:
      group: reports
      after: [lakehouse_shop/cuts, products, shop_public/orders]
      checks: [matches_table!]
    lakehouse_shop/cuts:
      group: shop/internal
      after: [shop_public/orders]
      checks: [cut_advances]
    lakehouse_shop_public/orders_history:
      group: shop
      after: [shop_public/orders]
      checks: []
    lakehouse_shop_public/orders_quarantine:
      group: shop/internal
      after: [lakehouse_shop_public/orders_raw_cdc]
      checks: [is_empty]
    lakehouse_shop_public/orders_raw_cdc:
      group: shop/internal
      after: [shop/landed_files]
      checks: [columns_arrive, key_known, landing_not_emptied, no_held_files, purge_finished, source_not_reloaded]
    lakehouse_shop_public/orders_upkeep:
      group: shop/internal
      after: [shop_public/orders]
      checks: []
    products:
      group: products
      after: [products_raw_cdc]
      checks: [audit_passes!, changes_count, equals_source, file_health, in_step, input_is_sound, key_fits_load,
        keys_unique!, row_count!, snapshot_lineage!, values_known]
    products/landed_files:
      group: products/internal
      after: []
      checks: []
    products_compaction:
      group: products/internal
      after: [products]
      checks: []
    products_history:
      group: products
      after: [products]
      checks: []
    products_quarantine:
      group: products/internal
      after: [products_raw_cdc]
      checks: [is_empty]
    products_raw_cdc:
      group: products/internal
      after: [products/landed_files]
      checks: [columns_arrive, columns_declared, landing_not_emptied, no_held_files, purge_finished, source_not_reloaded]
    products_upkeep:
      group: products/internal
      after: [products]
      checks: []
    sales:
      group: shop
      after: [shop_public/orders]
      checks: [matches_table!]
    shop/landed_files:
      group: shop/internal
      after: []
      checks: []
    shop_compaction:
      group: shop/internal
      after: [shop_public/orders]
      checks: []
    shop_new_tables:
      group: shop/internal
      after: [shop/landed_files]
      checks: []
    shop_public/orders:
      group: shop
      after: [lakehouse_shop_public/orders_raw_cdc]
      checks: [audit_passes!, changes_count, equals_source, file_health, in_step, input_is_sound, key_fits_load,
        keys_unique!, row_count!, snapshot_lineage!, values_known]
  jobs:
    lakehouse_approve: []
    lakehouse_audit: []
    lakehouse_discard: []
    lakehouse_erase: []
    lakehouse_forget: []
    lakehouse_reload: []
    lakehouse_replay: []
    lakehouse_reports: [joined]
    lakehouse_rollback: []
    lakehouse_dismiss: []
    lakehouse_resync: []
    lakehouse_verify: []
    products_compaction_job: [products_compaction]
    products_sync: [inventory_report, joined, products, products_history, products_quarantine, products_raw_cdc,
      products_upkeep]
    shop_compaction_job: [shop_compaction]
    shop_database_audit: []
    shop_sync: [joined, lakehouse_shop/cuts, lakehouse_shop_public/orders_history, lakehouse_shop_public/orders_quarantine,
      lakehouse_shop_public/orders_raw_cdc, lakehouse_shop_public/orders_upkeep, sales, shop_new_tables, shop_public/orders]
  pools:
    products_compaction_job: [lakehouse_products]
    products_sync: [lakehouse_products]
  ops with settings: [lakehouse_approve_op, lakehouse_discard_op, lakehouse_dismiss_op, lakehouse_erase_op,
    lakehouse_reload_op, lakehouse_replay_op, lakehouse_resync_op, lakehouse_roll_back,
    lakehouse_verify_op, shop_tables]
  sensors: [lakehouse_failure_alert, lakehouse_forget_sensor, lakehouse_reports_sensor, products_sensor, shop_sensor]
  schedules: {lakehouse_audit_schedule: lakehouse_audit, products_compaction_schedule: products_compaction_job,
    shop_compaction_schedule: shop_compaction_job, shop_database_audit_schedule: shop_database_audit}
  resources: [lakehouse_s3, lakehouse_spark]
eu:
  assets:
    eu/inventory_report:
      group: eu_products
      after: [eu/products]
      checks: [matches_table!]
    eu/joined:
      group: eu_reports
      after: [eu/lakehouse_shop/cuts, eu/products, eu/shop_public/orders]
      checks: [matches_table!]
    eu/lakehouse_shop/cuts:
      group: eu_shop/internal
      after: [eu/shop_public/orders]
      checks: [cut_advances]
    eu/lakehouse_shop_public/orders_history:
      group: eu_shop
      after: [eu/shop_public/orders]
      checks: []
    eu/lakehouse_shop_public/orders_quarantine:
      group: eu_shop/internal
      after: [eu/lakehouse_shop_public/orders_raw_cdc]
      checks: [is_empty]
    eu/lakehouse_shop_public/orders_raw_cdc:
      group: eu_shop/internal
      after: [eu/shop/landed_files]
      checks: [columns_arrive, key_known, landing_not_emptied, no_held_files, purge_finished, source_not_reloaded]
    eu/lakehouse_shop_public/orders_upkeep:
      group: eu_shop/internal
      after: [eu/shop_public/orders]
      checks: []
    eu/products:
      group: eu_products
      after: [eu/products_raw_cdc]
      checks: [audit_passes!, changes_count, equals_source, file_health, in_step, input_is_sound, key_fits_load,
        keys_unique!, row_count!, snapshot_lineage!, values_known]
    eu/products/landed_files:
      group: eu_products/internal
      after: []
      checks: []
    eu/products_compaction:
      group: eu_products/internal
      after: [eu/products]
      checks: []
    eu/products_history:
      group: eu_products
      after: [eu/products]
      checks: []
    eu/products_quarantine:
      group: eu_products/internal
      after: [eu/products_raw_cdc]
      checks: [is_empty]
    eu/products_raw_cdc:
      group: eu_products/internal
      after: [eu/products/landed_files]
      checks: [columns_arrive, columns_declared, landing_not_emptied, no_held_files, purge_finished, source_not_reloaded]
    eu/products_upkeep:
      group: eu_products/internal
      after: [eu/products]
      checks: []
    eu/sales:
      group: eu_shop
      after: [eu/shop_public/orders]
      checks: [matches_table!]
    eu/shop/landed_files:
      group: eu_shop/internal
      after: []
      checks: []
    eu/shop_compaction:
      group: eu_shop/internal
      after: [eu/shop_public/orders]
      checks: []
    eu/shop_new_tables:
      group: eu_shop/internal
      after: [eu/shop/landed_files]
      checks: []
    eu/shop_public/orders:
      group: eu_shop
      after: [eu/lakehouse_shop_public/orders_raw_cdc]
      checks: [audit_passes!, changes_count, equals_source, file_health, in_step, input_is_sound, key_fits_load,
        keys_unique!, row_count!, snapshot_lineage!, values_known]
  jobs:
    eu_lakehouse_approve: []
    eu_lakehouse_audit: []
    eu_lakehouse_discard: []
    eu_lakehouse_erase: []
    eu_lakehouse_forget: []
    eu_lakehouse_reload: []
    eu_lakehouse_replay: []
    eu_lakehouse_reports: [eu/joined]
    eu_lakehouse_rollback: []
    eu_lakehouse_dismiss: []
    eu_lakehouse_resync: []
    eu_lakehouse_verify: []
    eu_products_compaction_job: [eu/products_compaction]
    eu_products_sync: [eu/inventory_report, eu/joined, eu/products, eu/products_history, eu/products_quarantine,
      eu/products_raw_cdc, eu/products_upkeep]
    eu_shop_compaction_job: [eu/shop_compaction]
    eu_shop_database_audit: []
    eu_shop_sync: [eu/joined, eu/lakehouse_shop/cuts, eu/lakehouse_shop_public/orders_history, eu/lakehouse_shop_public/orders_quarantine,
      eu/lakehouse_shop_public/orders_raw_cdc, eu/lakehouse_shop_public/orders_upkeep, eu/sales, eu/shop_new_tables,
      eu/shop_public/orders]
  pools:
    eu_products_compaction_job: [eu_lakehouse_products]
    eu_products_sync: [eu_lakehouse_products]
  ops with settings: [eu_lakehouse_approve_op, eu_lakehouse_discard_op, eu_lakehouse_dismiss_op, eu_lakehouse_erase_op,
    eu_lakehouse_reload_op, eu_lakehouse_replay_op, eu_lakehouse_resync_op, eu_lakehouse_roll_back,
    eu_lakehouse_verify_op, eu_shop_tables]
  sensors: [eu_lakehouse_failure_alert, eu_lakehouse_forget_sensor, eu_lakehouse_reports_sensor, eu_products_sensor,
    eu_shop_sensor]
  schedules: {eu_lakehouse_audit_schedule: eu_lakehouse_audit, eu_products_compaction_schedule: eu_products_compaction_job,
    eu_shop_compaction_schedule: eu_shop_compaction_job, eu_shop_database_audit_schedule: eu_shop_database_audit}
  resources: [eu_lakehouse_s3, eu_lakehouse_spark]
