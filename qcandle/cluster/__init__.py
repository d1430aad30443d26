"""Several machines, on Ray. Only `session` and `job` may be imported before Ray is set up."""
