from tests.studies.conftest import slurm  # noqa: F401
