"""What the graph layers tell other layers, without either importing the other."""

from collections.abc import Callable

from cachekit import Seams


class GraphActivity:
    """The state that layers share through `Cache.state`."""

    def __init__(self) -> None:
        # Kernels with no name of their own are named after the graph that was looked up last.
        self.latest_name = ""
        self._miss_listeners: list[Callable[[], None]] = []
        # This is called, on any thread, once it is known that the program will compile.
        self.on_compile_expected: Callable[[], None] = lambda: None
        self.leaves_triton_out = False  # The key that is being made does not hash Triton.

    def on_miss(self, seams: Seams, listener: Callable[[], None]) -> None:
        """Call `listener` before each real compile, until the layer that owns `seams` is off."""
        self._miss_listeners.append(listener)
        seams.on_undo(lambda: self._miss_listeners.remove(listener))

    def announce_miss(self) -> None:
        for listener in list(self._miss_listeners):
            listener()
