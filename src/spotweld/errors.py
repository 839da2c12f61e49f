"""Exceptions and warnings that users may catch."""


class CompilerError(RuntimeError):
    """Spotweld could not compile a graph."""


class GraphTooLargeError(CompilerError):
    """The graph has more nodes than Spotweld accepts."""


class MismatchError(CompilerError):
    """With the option verify, a compiled graph disagreed with PyTorch's own ops."""


class TraceError(CompilerError):
    """A function has behaviour that spotweld.trace does not support, or a call is incompatible."""


class FallbackWarning(UserWarning):
    """A graph runs on PyTorch's own ops because Spotweld failed to compile it."""


class OverlappingInputsError(RuntimeError):
    """An input that the program overwrites shares memory with another. Nothing has run yet."""


class ExportError(CompilerError):
    """spotweld.export cannot cover some sizes of the declared range."""


class SaveError(CompilerError):
    """An exported program has behaviour that a saved program does not support."""


class SavedProgramError(ValueError):
    """A file is not a complete saved program, or cannot run on this machine."""
