"""The AWS services beside storage: Lake Formation, RAM, Athena and Glue's optimizer."""
