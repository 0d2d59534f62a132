from yaml_job import job  # noqa: F401
