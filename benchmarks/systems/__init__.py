"""The systems compared, as objects for a `Crew`'s workers. Each imports its library in the worker."""
