"""collabopt with other libraries. Each module imports its own library, and only when it is used."""
