"""The kinds of job that a study has, one to a file. docs/architecture.md says how to add one."""
