"""The methods of training that an engine can run."""
