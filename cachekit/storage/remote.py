"""The configured store, behind deadlines and breakers, so that its faults cost a bounded wait."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.errors import SettingsError, StoreError, ValueTooLarge
from cachekit.storage.breaker import Breaker
from cachekit.util.deadline import StoreClock, call_within
from cachekit.util.messages import error_text

T = TypeVar("T")
Found = TypeVar("Found", bound=Sequence[object])
Progress = Callable[[], None]

# A link is healthy if it moves this much per timeout.
HEALTHY_BYTES_PER_TIMEOUT = 256 * 1024
_WRITE_PAUSE_SECONDS = 60.0
_PATIENCE_OF_A_PROBE = 10  # Nobody waits for a probe, so it can wait longer for credentials.
_CHECK_STORE = "Check the URL, the network and the server"


def _any_read(store: Store, progress: Progress) -> object:
    return store.get(["cachekit:probe"], 1, progress)


def sign_in(store: Store, seconds: float) -> None:
    try:
        call_within(seconds, lambda _: store.sign_in())
    except TimeoutError:
        cause = f"its credentials did not come within {seconds:g} s"
        raise StoreError(cause, "Check the program or the service that issues them") from None


class RemoteStore:
    """Every method raises only `StoreError`. `report` hears of each fault."""

    def __init__(
        self,
        settings: Settings,
        open_store: Callable[[], Store],
        report: Callable[[StoreError], None],
    ) -> None:
        self._timeout = settings.timeout
        self._open_store = open_store
        self._report = report
        self._store: Store | None = None
        self._store_signed_in: Store | None = None
        self._lock = threading.Lock()
        self._outage = Breaker()
        self._slowness = Breaker()  # This stops only lookups, since nobody waits for an upload.
        self._time_left = settings.timeout
        self._refusal: tuple[StoreError, float] | None = None
        # During a write, this holds the time after which the write counts as stuck.
        self.write_allowance: list[float] | None = None

    @property
    def outage(self) -> StoreError | None:
        return self._outage.fault

    @property
    def is_degraded(self) -> bool:
        """Whether the store is down or too slow, so that nobody should wait for it."""
        return bool(self.outage or self._slowness.fault)

    @property
    def latency_seconds(self) -> float:
        """A lookup that finds nothing may take this long. The rest comes out of a shared budget."""
        return (self._store or Store).latency_seconds

    @property
    def batches_hints(self) -> bool:
        return (self._store or Store).batches_hints

    def open(self) -> None:
        """Open the store on the calling thread: its imports must not count against a deadline."""
        if not self.outage:
            try:
                self._opened()
            except Exception as error:  # noqa: BLE001 - a plugin may raise anything
                self.fail(self._as_fault(error))

    def for_background(self) -> Store | None:
        """The bare store, for a read that nobody waits for. None while lookups are stopped."""
        self.open()
        return None if self.is_degraded else self._store

    def read(self, call: Callable[[Store, Progress], Found], *, repeatable: bool = True) -> Found:
        self.open()
        found = self._wait_for(call, clock := StoreClock(), repeatable=repeatable)
        if any(isinstance(value, bytes) and value for value in found):
            self._time_left = self._timeout  # A hit saves far more than it costs.
        else:
            self._charge(clock)
        return found

    def write_and_wait(self, call: Callable[[Store], T], *, charged: bool) -> T:
        """A small write whose answer the caller waits for."""
        self._raise_if_refused()
        self.open()
        answer = self._wait_for(
            lambda store, _: call(store), clock := StoreClock(), repeatable=False
        )
        if charged:
            self._charge(clock)
        return answer

    def write(self, call: Callable[[Store], T], size: int = 0, despite_refusal: bool = False) -> T:
        """Run a write on the writer thread, which nobody waits for beyond its allowance."""
        if fault := self.outage:
            raise fault._detached()
        if not despite_refusal:
            self._raise_if_refused()
        try:
            store = self._signed_in()
            self.write_allowance = [
                store.latency_seconds + self._timeout * (1 + size / HEALTHY_BYTES_PER_TIMEOUT)
            ]
            return call(store)
        except MemoryError:
            fault = ValueTooLarge("this process has too little memory to send an entry")
            raise self.fail(fault) from None
        except Exception as error:  # noqa: BLE001 - a plugin may raise anything
            # This is cleared before the outage is announced, or the write would also be reported as
            # stuck.
            self.write_allowance = None
            raise self.fail(self._as_fault(error)) from None
        finally:
            self.write_allowance = None

    def fail(self, fault: StoreError, probe: Callable[[], object] | None = None) -> StoreError:
        if fault.writes_only or fault.some_keys:
            if not fault.some_keys:
                self._refusal = (fault._detached(), time.monotonic() + _WRITE_PAUSE_SECONDS)
            self._report(fault)
        elif self._outage.trip(fault, probe or self._probe):
            self._discard_store()
            self._report(fault)
        return fault

    def timed_out(self) -> StoreError:
        return StoreError(
            f"it did not answer within {self._timeout:g} s",
            f"{_CHECK_STORE}, or raise CACHEKIT_TIMEOUT",
        )

    def close(self) -> None:
        self._report = lambda _: None  # Closing cuts off a write in progress, which is no fault.
        self._outage.stop()
        self._slowness.stop()
        self._discard_store()

    def _wait_for(
        self, call: Callable[[Store, Progress], T], clock: StoreClock, *, repeatable: bool
    ) -> T:
        if fault := self.outage or self._slowness.fault:
            raise fault._detached()
        # If it can, the probe repeats this very call: a server that drips may answer a short one.
        probe = functools.partial(self._probe, call) if repeatable else self._probe
        time_left = self._time_left
        try:
            return self._attempt(call, time_left, clock)
        except MemoryError:
            raise  # Running out of memory is no fault of the store.
        except Exception as error:  # noqa: BLE001 - a plugin may raise anything
            self._charge(clock)
            if isinstance(error, TimeoutError) and time_left < self._timeout / 2:
                raise self._give_up_waiting(probe) from None
            raise self.fail(self._as_fault(error), probe) from None

    def _attempt(
        self, call: Callable[[Store, Progress], T], seconds: float, clock: StoreClock | None = None
    ) -> T:
        store = self._signed_in()
        return call_within(
            seconds + store.latency_seconds, lambda progress: call(store, progress), clock
        )

    def _charge(self, clock: StoreClock) -> None:
        cost = max(0.0, clock.seconds - self.latency_seconds)
        self._time_left = max(0.0, self._time_left - cost)

    def _raise_if_refused(self) -> None:
        if self._refusal and time.monotonic() < self._refusal[1]:
            raise self._refusal[0]._detached()

    def _give_up_waiting(self, probe: Callable[[], None]) -> StoreError:
        fault = StoreError(
            f"it answers so slowly that lookups have cost {self._timeout:g} s and found nothing",
            f"{_CHECK_STORE}, or raise CACHEKIT_TIMEOUT",
        )
        if self._slowness.trip(fault, probe):
            self._report(fault)
        return fault

    def _probe(self, call: Callable[[Store, Progress], object] = _any_read) -> None:
        try:
            self._signed_in(_PATIENCE_OF_A_PROBE)
            self._attempt(call, self._timeout)
        except Exception:
            if self.outage:  # Otherwise the writer is using this connection.
                self._discard_store()
            raise
        self._time_left = self._timeout

    def _opened(self) -> Store:
        with self._lock:
            if self._store is None:
                self._store = self._open_store()
            return self._store

    def _signed_in(self, patience: float = 1) -> Store:
        """Credentials come from elsewhere, so their time is not counted against the store."""
        store = self._opened()
        if store.sign_in_seconds and store is not self._store_signed_in:
            sign_in(store, store.sign_in_seconds * patience)
            self._store_signed_in = store
        return store

    def _discard_store(self) -> None:
        with self._lock:
            store, self._store = self._store, None
        if store is not None:
            with contextlib.suppress(Exception):
                call_within(0.05, lambda _: store.close())

    def _as_fault(self, error: Exception) -> StoreError:
        if isinstance(error, StoreError):
            return error
        if isinstance(error, TimeoutError):
            return self.timed_out()
        if isinstance(error, SettingsError):
            return StoreError(str(error), "Correct CACHEKIT_URL or TORCHINDUCTOR_REDIS_URL")
        return StoreError(error_text(error), _CHECK_STORE)
