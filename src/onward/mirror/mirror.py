"""Keeps a run's mirror for one launch: takes its lease, fetches from it, and uploads to it."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from onward.errors import OnwardError, UsageError
from onward.format import Event
from onward.mirror import lease
from onward.mirror.bucket import Unreachable
from onward.mirror.connect import explained, folder_of, open_bucket
from onward.mirror.fetch import Fetch, read_indexes
from onward.mirror.index import Index
from onward.mirror.lease import Lease, LeaseLost
from onward.mirror.program_files import ProgramFiles
from onward.mirror.upload import Overtaken, Uploader
from onward.runs.folder import RunFolder
from onward.runs.launch import Launch
from onward.runs.lock import RunLock
from onward.runs.paths import RunPaths
from onward.runs.places import unwritable
from onward.runs.record import read_record

_LOOK_EVERY = 0.5  # for a new checkpoint
_REFRESH_EVERY = 30.0  # without one, for whoever looks at the run through its URL
_LONGEST_PAUSE = 10.0
_POLL = 0.05
_RELEASE_PATIENCE = 3.0


class Mirror:
    """Is the supervisor's one way to the bucket. A launch makes these calls, in order:

    1. `open` checks the store and takes the lease, which a thread renews from then on.
    2. `make_folder` returns the run's folder, with all that the mirror has beyond it.
    3. `follow` starts a thread that uploads from the opened folder. Training never waits for it.
    4. `flush` waits until the mirror has all that is saved.
    5. `close` lets the lease go.

    Steps 2 and 3 repeat if the script names another folder. A failure before step 3 is raised.
    After it, it is an outage: named once, and retried. If another launch has taken the lease
    meanwhile, `lost` says so, and the run has to end. `check` may raise to end steps 1 and 2.
    """

    def __init__(self, url: str, say: Callable[[str], None], check: Callable[[], None]) -> None:
        self.url, self._say, self._check = url, say, check
        with explained(url):
            self._bucket = open_bucket(url)
        self._lease = Lease(self._bucket, url)
        self._indexes: list[Index] = []
        self._folder: RunFolder | None = None
        self._uploader: Uploader | None = None
        self._uploading: threading.Thread | None = None
        self._wake, self._closed = threading.Event(), threading.Event()
        self._asked = self._done = 0  # calls of `flush`, and how many of them the mirror has met
        self._with_older = True
        self._noting = threading.Lock()
        self._failing: dict[str, str] = {}  # the cause, by what fails
        self._failing_since = math.inf
        self._announced: object = None
        self.lost: str | None = None

    def open(self) -> None:
        """Take the lease, and read what the mirror holds."""
        with explained(self.url):
            self._lease.take(self._say, self._check)
            threading.Thread(target=self._keep_lease, name="onward-lease", daemon=True).start()
            self._indexes = read_indexes(self._bucket, self._lease.head, self.url, self._say)

    # Before the folder is opened

    def make_folder(self, launch: Launch, keywords: Mapping[str, object]) -> tuple[Path, bool]:
        """Return the folder to launch in, up to date, and whether it held no run before.

        A URL stands for one run. So without `--dir`, its numbered folder is taken if it is here.
        """
        root = self._numbered_folder(launch, keywords) or launch.make_folder(keywords)
        run, inside = RunPaths(root), folder_of(self.url)
        is_new = not run.record.exists()
        if inside and inside.resolve().is_relative_to(root.resolve()):
            raise UsageError(
                f"The mirror {self.url} lies in the run folder. Choose one outside it."
            )
        if self._indexes and not is_new and _created(root) not in (None, self._indexes[0].created):
            if self._indexes[0].has_state:
                raise UsageError(
                    f"The mirror {self.url} holds another run than {root}. A URL is for one run: "
                    "give this one its own, or choose an empty --dir to go on with the mirror's."
                )
            self._indexes = []
        if self._indexes:
            self._fetch(run, launch)
        return root, is_new

    def _numbered_folder(self, launch: Launch, keywords: Mapping[str, object]) -> Path | None:
        if not self._indexes or "dir" in launch.given(keywords):
            return None
        folders = sorted(launch.numbered_runs(keywords).glob("[0-9]*"), reverse=True)
        return next((path for path in folders if _created(path) == self._indexes[0].created), None)

    def _fetch(self, run: RunPaths, launch: Launch) -> None:
        if not (run.record.exists() or run.journal.exists()):
            for path in (run.config, run.metrics):
                if path.exists() and not run.mirror_scratch.exists():
                    raise UsageError(
                        f"{run.root} is no run folder, and the mirror's run would overwrite its "
                        f"{path.name}. Choose a new or empty folder for --dir."
                    )
        fetch = Fetch(self._bucket, self.url, self._indexes, run, self._say, self._check)
        try:
            with explained(self.url), contextlib.ExitStack() as stack:
                stack.callback(RunLock(run).release)
                fetch.run(ProgramFiles.of(launch.command))
        except OSError as error:
            raise unwritable(error.filename or run.root, error) from None
        self._indexes = [fetch.index]

    # While the run is live

    @property
    def is_following(self) -> bool:
        return self._folder is not None

    def follow(self, folder: RunFolder) -> None:
        """Upload from this folder from now on."""
        if self._folder is folder:
            return
        self._folder, self._uploader = folder, self._uploader_for(folder)
        self._uploading = threading.Thread(
            target=self._upload, args=[self._uploader], name="onward-mirror", daemon=True
        )
        self._uploading.start()

    def _uploader_for(self, folder: RunFolder) -> Uploader:
        index = self._indexes[0] if self._indexes else Index(folder.record.created)
        return Uploader(self._bucket, self._lease, folder, index)

    def unfollow(self) -> None:
        """Stop uploading from a folder that is being given up."""
        uploader, self._uploader, self._folder = self._uploader, None, None
        if uploader and self._uploading:
            self._wake.set()
            self._uploading.join()
            self._indexes = [uploader.index] if uploader.index.has_state else []

    def _keep_lease(self) -> None:
        while not self._closed.wait(lease.RENEW_EVERY) and not self.lost:
            self._renew()

    def _renew(self) -> None:
        with self._watching("lease"):
            self._lease.renew()

    def _upload(self, uploader: Uploader) -> None:
        due_at, pause, has_more = 0.0, _LOOK_EVERY, False
        while uploader is self._uploader and not self.lost and not self._closed.is_set():
            self._wake.clear()
            asked, had_more, has_more = self._asked, has_more, False
            with self._noting:  # The end of an outage is journalled, which takes one more upload.
                is_well = not self._failing
            with self._watching("upload"), contextlib.suppress(Overtaken):
                is_due = asked > self._done or time.monotonic() >= due_at
                if is_due or had_more or uploader.has_news or "upload" in self._failing:
                    has_more = uploader.upload(self._with_older, is_due)
                    self._announce(uploader.index)
                    if is_due:
                        due_at = time.monotonic() + _REFRESH_EVERY
                    if asked > self._done and is_well and not has_more and not uploader.has_news:
                        self._done = asked
            if asked > self._done and self._failing.keys() == {"lease"}:
                self._renew()  # `flush` is not to wait until the next renewal is due.
            pause = min(2 * pause, _LONGEST_PAUSE) if "upload" in self._failing else _LOOK_EVERY
            if not has_more:
                self._wake.wait(pause)

    def _announce(self, index: Index) -> None:
        """Journal which checkpoint the mirror has, whenever that is another."""
        newest = index.saved_step, next(reversed(index.program), None)
        if newest != self._announced and self._folder:
            self._announced = newest
            self._log(Event.MIRRORED, step=newest[0], file=newest[1], url=self.url)

    def _log(self, event: str, **facts: object) -> None:
        if (folder := self._folder) and not folder.is_closed:
            folder.journal.write(event, **facts)

    @contextlib.contextmanager
    def _watching(self, work: str) -> Iterator[None]:
        """Note how one try has gone. An outage lasts until all that has failed works again."""
        try:
            yield
        except LeaseLost as holder:
            self.lost = f"{holder} has taken over the run at {self.url}"
        except Exception as error:  # Whatever it is, training goes on, and `flush` tells.
            is_worded = isinstance(error, Unreachable | OSError)
            self._note(work, str(error) if is_worded else repr(error))
        else:
            self._note(work, None)

    def _note(self, work: str, cause: str | None) -> None:
        with self._noting:
            was_failing = bool(self._failing)
            self._failing.pop(work, None)
            if cause:
                self._failing[work] = cause
            if bool(self._failing) == was_failing or self._closed.is_set():
                return
            step = self._folder.record.step if self._folder else None
            if cause:
                self._failing_since = time.monotonic()
                self._say(f"cannot update the mirror {self.url}: {cause}. It will be retried.")
                self._log(Event.MIRROR_FAILED, step=step, cause=cause, url=self.url)
            else:
                self._failing_since = math.inf
                self._say("the mirror works again")
                self._log(Event.MIRROR_RESTORED, step=step)
        if not cause:
            self._wake.set()

    # The end of the launch

    def flush(self, with_older: bool, gives_up: Callable[[float], bool]) -> str | None:
        """Wait until the mirror has the folder's newest state. If it does not, return why.

        `with_older` also waits for the older checkpoints. `gives_up` is asked all along, with the
        seconds of this wait that the present outage has taken.
        """
        assert self._uploader
        began = time.monotonic()
        self._uploader.is_ending, self._with_older = True, with_older
        self._asked += 1
        self._wake.set()
        while self._done < self._asked:
            if self.lost:
                return self.lost
            if gives_up(max(time.monotonic() - max(began, self._failing_since), 0)):
                return next(iter(self._failing.copy().values()), "the upload was cut short")
            time.sleep(_POLL)
        return self._uploader.damage

    def close(self) -> None:
        """End the threads, and let the lease go. If the store is away, it runs out by itself."""
        self._closed.set()
        self._wake.set()
        releasing = threading.Thread(target=self._release, daemon=True)
        releasing.start()
        releasing.join(_RELEASE_PATIENCE)

    def _release(self) -> None:
        with contextlib.suppress(OnwardError, LeaseLost):
            if not self.lost:
                self._lease.release()


def _created(root: Path) -> float | None:
    """Return what tells the folder's run from others, or None if its record cannot be read."""
    with contextlib.suppress(OnwardError):
        return read_record(RunPaths(root).record).created
    return None
