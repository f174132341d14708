"""Text from a file, made safe to print."""


def printable(text: str, most: int = 300) -> str:
    """One line, without control or direction characters."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:most])
    return shown + "..." * (len(text) > most)
