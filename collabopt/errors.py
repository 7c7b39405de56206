"""The errors that users see. Each says what was found, what was expected and what to do."""


class CollaboptError(Exception):
    """The base of every error that collabopt raises on purpose."""


class ConfigError(CollaboptError, ValueError):
    """An option, address or argument cannot work."""


class NetworkError(CollaboptError):
    """The peer could not start, reach the swarm or keep up with it."""


class MismatchError(CollaboptError):
    """This peer's model, settings or wire version differ from the run's."""


class RunNotFoundError(CollaboptError):
    """No peer holds the run, and this one may not found it."""


class AdmissionError(CollaboptError):
    """An owned run does not let this peer in, or something lacks its owner's signature."""


class StateError(CollaboptError):
    """A saved or downloaded state is damaged, too new, or made for another model."""
