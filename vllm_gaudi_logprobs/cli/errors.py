class CannotVerify(Exception):
    """No verdict is possible. The message names the cause."""
