"""Every name that is stored in a run folder or hashed into a seed.

The strings here are released: changing one stops old runs from opening, or changes their random
draws. The Python names around them are free to change. File names are in `runs/paths.py`, and
`docs/formats.md` describes the files.
"""

from collections.abc import Mapping
from typing import Any, Final

# The version of everything in a run folder, checkpoints included.
FORMAT: Final = 2


class Fields:
    """The keys under which an object's attributes are stored, as `attribute="key"`, in order."""

    def __init__(self, **keys: str) -> None:
        self._keys = keys
        self._attributes = {key: attribute for attribute, key in keys.items()}

    def __contains__(self, key: str) -> bool:
        return key in self._attributes

    def dump(self, value: object, /, **replaced: Any) -> dict[str, Any]:
        """Return the object's attributes under their stored keys, some of them `replaced`."""
        return {
            key: replaced[attribute] if attribute in replaced else getattr(value, attribute)
            for attribute, key in self._keys.items()
        }

    def load(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Return stored values under their attribute names. An unknown key is a `KeyError`."""
        return {self._attributes[key]: value for key, value in stored.items()}


class JobKind:
    """`command.kind` in `run.json`: what `onward resume` launches."""

    SCRIPT: Final = "script"
    PROGRAM: Final = "program"
    CYCLE: Final = "cycle"
    SPLITS: Final = "splits"
    PIPELINE: Final = "pipeline"
    INTERACTIVE: Final = "interactive"  # a notebook or the like, with nothing to launch


class JobOption:
    """The keys of `command.options` in `run.json`."""

    CHECKPOINTS: Final = "checkpoints"
    RESUME_WITH: Final = "resume_with"
    OUTPUT: Final = "output"  # the folder in which `cycle` or `splits` has the program save
    # RITM's flags for a function, and when they were typed.
    KEYS: Final = "keys"
    ASKED_AT: Final = "asked_at"
    TEMP_MODEL_PATH: Final = "temp_model_path"


# The other options of `cycle` and `splits`, and the file that `splits` leaves for a finished shard.
CYCLE_OPTIONS = Fields(
    config="config",
    only_training="only_training",
    s3dis_gt_pcd="s3dis_gt_pcd",
    train="train",
    evaluate="evaluate",
    checkpoints="checkpoints",
    current="current",
    limit_file="limit_file",
    resume_with="resume_with",
    limit_with="limit_with",
    trained_code="trained_code",
    evaluated_code="evaluated_code",
    oom_code="oom_code",
    finished_code="finished_code",
)
SPLITS_OPTIONS = Fields(
    command_file="command_file",
    n_reps="n_reps",
    delete_old="delete_old",
    shuffle="shuffle",
    data_flag="data_flag",
    dump_flag="dump_flag",
    reload_flag="reload_flag",
    checkpoint="checkpoint",
)
SHARD_RECEIPT = Fields(
    shard="shard", checkpoint="checkpoint", command="command", experiment="experiment"
)


class Secret:
    """What stands for a secret in `run.json` and `config.yml`: the name of a variable."""

    IN_COMMAND: Final = "<secret:{}>"
    IN_CONFIG: Final = "${{oc.env:{}}}"
    AS_NUMBER: Final = "${{oc.decode:{}}}"
    OR_OFF: Final = "${{oc.env:{},off}}"  # for `notify`, which a resume can do without
    PREFIX: Final = "ONWARD_SECRET_"  # of the variable for a secret that had none


class Event:
    """`event` in a line of the journal."""

    LAUNCH: Final = "launch"
    ATTEMPT: Final = "attempt"
    MACHINES: Final = "machines"
    FAILURE: Final = "failure"
    RESTART: Final = "restart"
    REDONE: Final = "redone"
    REQUEUE: Final = "requeue"
    MOVED: Final = "moved"
    # For `onward fork`.
    FORKED: Final = "forked"
    CAUGHT_UP: Final = "caught_up"
    # For `--mirror`.
    FETCHED: Final = "fetched"
    MIRRORED: Final = "mirrored"
    OWN_CHECKPOINTS: Final = "own_checkpoints"  # a trainer's files, which it may read again
    MIRROR_FAILED: Final = "mirror_failed"
    MIRROR_RESTORED: Final = "mirror_restored"
    RECOVERED: Final = "recovered"
    # How a launch ended. These are also the values of `state` in `run.json`.
    FINISHED: Final = "finished"
    STOPPED: Final = "stopped"
    FAILED: Final = "failed"

    CHECKPOINT: Final = "checkpoint"
    SAVE_FAILED: Final = "save_failed"
    DAMAGED_CHECKPOINT: Final = "damaged_checkpoint"

    CHANGED: Final = "changed"
    SOURCE_CHANGED: Final = "source_changed"
    WEIGHTS: Final = "weights"
    UNSEEN_TRAINING: Final = "unseen_training"
    KEPT: Final = "kept"
    NOT_KEPT: Final = "not_kept"
    SCRIPT_PATHS: Final = "script_paths"
    SCRIPT_FILES_LOST: Final = "script_files_lost"
    INEXACT_DATA: Final = "inexact_data"

    # Decisions: they change the result, so a restart replays each at its step.
    OUT_OF_MEMORY: Final = "out_of_memory"
    UNREADABLE_SAMPLE: Final = "unreadable_sample"
    NONFINITE_UPDATE: Final = "nonfinite_update"
    SKIPPED_STEP: Final = "poisonous_step"
    DECISIONS_DROPPED: Final = "lessons_dropped"
    SPLIT: Final = "split"
    SPLIT_TESTED: Final = "split_tested"

    # For programs that write their own checkpoints.
    HANDED_OVER: Final = "handed_over"
    PASSED_OVER: Final = "passed_over"
    TRAINED: Final = "trained"
    MISCOUNTED: Final = "miscounted"
    RETURNED: Final = "returned"
    EVALUATING: Final = "evaluating"
    EVALUATED: Final = "evaluated"
    SHARD_FINISHED: Final = "shard_finished"

    REPLAYED: Final = "replayed"  # only in the scratch folder of `onward replay`


class FailedBy:
    """`kind` in the journal's `failure` event. Older journals do not have it."""

    KILLED: Final = "killed"
    SIGNAL: Final = "signal"
    HANG: Final = "hang"
    EXCEPTION: Final = "exception"
    EXIT_CODE: Final = "exit_code"
    DEVICE: Final = "device"
    MACHINE_LOST: Final = "machine_lost"
    SUPERVISOR: Final = "supervisor"


class Redone:
    """`result` in the journal's `redone` event: how redone steps compare with the first time."""

    MATCHED: Final = "matched"
    DIFFERED: Final = "differed"
    NOT_PROMISED: Final = "not_promised"
    NOT_COMPARED: Final = "not_compared"


VERDICT = Fields(
    result="result", resumed_at="step", matched="matched", at_step="at_step", cause="cause"
)
# The first line of `.fingerprints`.
FINGERPRINTS_HEADER = Fields(
    launch="launch",
    resumed_at="step",
    ranks="ranks",
    varies="varies",
    command="command",
    fixed="fixed",
)


class SplitVerdict:
    """`verdict` in the journal's `split_tested` event: whether a loss adds up over samples."""

    ADDS_UP: Final = "adds_up"
    DIFFERS: Final = "differs"
    SUMS: Final = "sums"
    VANISHES: Final = "vanishes"  # not tested, but single samples give no loss or no gradient
    UNTESTED: Final = "untested"


class Seed:
    """The names of the seed streams. Their `repr` is hashed, so they must stay plain strings."""

    START: Final = "start"
    EPOCH: Final = "epoch"
    STEP: Final = "step"
    UPDATE: Final = "update"
    AFTER_UPDATE: Final = "after update"
    AFTER_PASS: Final = "after"
    AFTER_LOOP: Final = "after loop"
    FORWARD: Final = "forward"
    FORWARD_BETWEEN_STEPS: Final = "forward between steps"
    ORDER: Final = "order"
    SAMPLES: Final = "samples"
    SHARD: Final = "shard"
    OWN: Final = "own"  # joins the script's own seeds to the run's
    HELD_GENERATOR: Final = "held generator"
    SPLIT_TEST: Final = "split test"
    TENSORFLOW: Final = "tensorflow"


class Tally:
    """What the position counts within a step. The forward passes count under their `Seed`."""

    UPDATE: Final = "update"
    VALIDATED_BATCH: Final = "validated batch"
    EVALUATED_BATCH: Final = "evaluated batch"
    VALIDATION_PASS: Final = "pass {loader}"


class Label:
    """Names that are made of other names. They go into seeds, the position and the journal."""

    TRAINING_LOADER: Final = "train"
    VALIDATION_LOADER: Final = "val"
    EVALUATED_LOADER: Final = "evaluated {name}"
    STEPS: Final = "steps"  # `run.steps` inside an epoch, as if it were a loader
    OCCURRENCE: Final = "{name}#{number}"
    VALIDATION_PASS: Final = "{loader}@{step}#{number}"
    EVALUATION: Final = "evaluate {loader}"
    IN_EPOCH: Final = "epoch {number} "
    BETWEEN_LOOPS: Final = "loop {number} "
    TRAINING_LIMIT: Final = "training {loader} {optimizer}"
    LOADER_SEED: Final = "loader {seed}"  # among the script's own seeds
    EVALUATION_LIMIT: Final = "evaluation {loader}"


class Tree:
    """The keys of the JSON tree in a state file."""

    OBJECTS: Final = "objects"
    EXTRAS: Final = "extras"
    CONSTRUCTORS: Final = "constructors"
    GENERATORS: Final = "generators"
    VALUES: Final = "values"
    PARTS: Final = "parts"
    RANKS: Final = "ranks"
    SAME_OBJECTS: Final = "anchored"
    SAME_TENSORS: Final = "anchored_tensors"
    LOOSE_PARAMETERS: Final = "loose_parameters"
    OPTIMIZER_SHARES: Final = "optimizer_shares"
    SHARED: Final = "shared"
    ALIASES: Final = "aliases"
    SHARDED: Final = "sharded"
    SCRIPT: Final = "script"


class ScriptKey:
    """The keys under `Tree.SCRIPT`: what the script has changed since its loop began."""

    LOOP: Final = "loop"
    EDITS: Final = "edits"
    MARKS: Final = "marks"
    REMADE: Final = "remade"
    GIVEN: Final = "given"
    FIRST_VALUES: Final = "first_values"
    NAMED: Final = "named"
    NEXT_HOOK: Final = "next_hook"
    # Of each mark.
    VALUES: Final = "values"
    COUNTS: Final = "counts"
    SITE: Final = "site"
    STEP: Final = "step"
    OPERANDS: Final = "operands"


class Moment:
    """The keys under `ScriptKey.MARKS`. The end of a pass goes by the pass's label."""

    NOW: Final = "now"
    TOP_OF_EPOCH: Final = "top"
    CUT: Final = "cut"  # where a bound on the steps cut a pass short


class EditKey:
    """The keys of each entry under `ScriptKey.EDITS`."""

    PATH: Final = "path"
    CLASS: Final = "class"
    ATTRIBUTES: Final = "attributes"
    REMOVED_ATTRIBUTES: Final = "removed_attributes"
    ITEMS: Final = "items"
    PAIRS: Final = "pairs"
    REMOVED_KEYS: Final = "removed_keys"
    VALUE: Final = "value"
    GRADIENT: Final = "gradient"
    COUNTS: Final = "counts"


class RestorePoint:
    """The keys under `Tree.SAME_OBJECTS`: where the script may stand when it is restored."""

    LOOP: Final = "loop"
    PASS: Final = "pass"


class Part:
    """The keys under `Tree.PARTS`: the state of Onward's own objects."""

    POSITION: Final = "position"
    METRICS: Final = "logbook"
    LOADERS: Final = "loaders"
    SKIPS: Final = "skips"
    LIMITS: Final = "limits"
    LOSS_SCALES: Final = "loss_scales"
    EVALUATIONS: Final = "evaluations"
    OWN_SEED: Final = "own_seed"
    FIT: Final = "fit"
    ACCELERATE: Final = "accelerate"
    TENSORFLOW: Final = "tensorflow"


class FitKey:
    """The keys under `Part.FIT`: the state of another library's training loop.

    What lies under `PROGRESS` and `TRAINER` goes by the names of that library's own attributes.
    """

    LOOP: Final = "loop"
    NOW: Final = "now"  # a moment, which has GENERATORS, PASSES and PROGRESS
    TOP_OF_EPOCH: Final = "top"  # another
    GENERATORS: Final = "generators"
    PASSES: Final = "passes"
    PROGRESS: Final = "progress"
    TRAINER: Final = "trainer"
    LOADERS: Final = "loaders"
    BATCHES: Final = "batches"
    OWN_CHECKPOINT: Final = "own_checkpoint"
    GRADIENT_ORDER: Final = "gradient_order"
    RESULT: Final = "result"


LOADER_READS = Fields(
    passes="passes",
    fetched="fetched",
    at_start="at_start",
    at_first_draw="at_first_draw",
    at_workers_start="at_workers_start",
)


class OwnSeedState:
    """The keys under `Part.OWN_SEED`. The script's seeds are by `GeneratorLibrary`."""

    AT_START: Final = "at_start"
    BY_LOOP: Final = "by_loop"
    IN_EPOCH: Final = "in_epoch"
    RESEEDED: Final = "reseeded"
    PASSES: Final = "passes"


class LoaderKey:
    """The keys of each loader under `Part.LOADERS`."""

    SOURCE: Final = "source"
    BATCH_SIZE: Final = "batch_size"
    SAMPLES: Final = "samples"


AVERAGE = Fields(val="val", sum="sum", count="count", history="history", epochs="epochs")
METRIC_LOG = Fields(_row="row", _latest="latest", _goal="goal", _best="best")
POSITION = Fields(
    step="step",
    epoch="epoch",
    epoch_began_at="epoch_began_at",
    loop="loop",
    loop_step="loop_step",
    loop_epoch="loop_epoch",
    loop_left="loop_left",
    within="within",
    cut="cut",
    loaders="loaders",
    steps_in_epoch="turns",
    tally="tally",
)
LOADER_PROGRESS = Fields(passes="passes", batches="batches", open="open")
CURSOR = Fields(
    number="number",
    first_batch="first_batch",
    batches="batches",
    samples="samples",
    exhausted="exhausted",
)
MEMORY_LIMIT = Fields(fitted="fitted", failed="failed", calm="calm", patience="patience")
LOSS_SCALE = Fields(scale="scale", good_updates="good_updates")
SKIPS = Fields(
    split_batches="split_batches",
    split_findings="split_findings",
    steps_left_out="steps_left_out",
    failed_updates="failed_updates",
    _nonfinite_count="nonfinite_count",
    _nonfinite_steps="nonfinite_steps",
    _samples="samples",
    _in_a_row="in_a_row",
)
EVALUATIONS = Fields(_in_epoch="in_epoch", _between_loops="between_loops")

# Keys within `Tree.EXTRAS`, and the stored fields of data sources.


class Extras:
    """The keys under `Tree.EXTRAS`: what is stored about the tracked objects beside their state."""

    CLASSES: Final = "classes"
    DECLARED: Final = "declared"
    SETTINGS: Final = "settings"
    ADDED_GROUPS: Final = "added_groups"
    HIDDEN: Final = "hidden"
    GRADIENTS: Final = "gradients"
    SAME_GRADIENTS: Final = "same_gradients"
    UNCHECKED: Final = "unchecked"
    RESIZED: Final = "resized"


class ProxyClass:
    """What `Extras.CLASSES` calls Onward's proxies for TensorFlow's objects."""

    VARIABLES: Final = "Variables"
    MODEL: Final = "Model"
    OPTIMIZER: Final = "Optimizer"


class Hidden:
    """The keys of one module under `Extras.HIDDEN`. `FROZEN` is under `Extras.SETTINGS` too."""

    EVALUATING: Final = "evaluating"
    FROZEN: Final = "frozen"
    BUFFERS: Final = "buffers"


class TensorPrefix:
    """How the names of stored tensors begin, where they belong to no tracked object."""

    EXTRAS: Final = "__extras__"
    CONSTRUCTORS: Final = "__constructors__"


# In a plain object's state: the names of the attributes that are objects too.
NESTED_OBJECTS: Final = "__nested__"


class Inner:
    """Keys that stand for what is no plain data within a tracked object's state."""

    # Each of these two is the only key of its dict.
    STATE: Final = "__object__"  # the state of an object within a container
    SAME_AS: Final = "__same_as__"  # the path of an object met before; None keeps the live one
    # These two are beside an object's attributes.
    CLASS: Final = "__class__"  # of an object that was made in training
    CONTENT: Final = "__content__"  # the members of a subclass of dict, list, set or deque


class Argument:
    """The only key of the dict that stands for a constructor's argument that is no plain value."""

    MADE_BY: Final = "__made_by__"  # the record of the registered constructor that made it
    CODE: Final = "__code__"  # the dotted name of a class or a function
    INSTANCE_OF: Final = "__instance_of__"  # the dotted name of its class, and nothing else


class ConstructorKey:
    """What a module's record under `Tree.CONSTRUCTORS` may hold for pytracking's files."""

    FUNCTION: Final = "function"  # the dotted name of the class or function that was called
    INFO: Final = "info"  # the module's attribute of that name


class NodeKey:
    """The keys of a node: the JSON object that stands for a value which JSON lacks."""

    KIND: Final = "t"
    VALUE: Final = "v"
    LIBRARY: Final = "kind"
    CLASS: Final = "class"
    METADATA: Final = "metadata"
    MAXLEN: Final = "maxlen"
    FACTORY: Final = "factory"
    SHAPE: Final = "shape"
    DTYPE: Final = "dtype"
    DEVICE: Final = "device"
    STRIDE: Final = "stride"
    LAYOUT: Final = "layout"
    COALESCED: Final = "coalesced"
    PARAMETER: Final = "parameter"
    REQUIRES_GRAD: Final = "requires_grad"
    ITEMS: Final = "items"
    HEX: Final = "hex"
    ONLY_WHOLE: Final = "only_whole"  # of an object that is not to be built without some member


class NodeKind:
    """The values of `NodeKey.KIND`."""

    SHARED: Final = "shared"
    TENSOR: Final = "tensor"
    SPARSE: Final = "sparse"
    ARRAY: Final = "array"
    NUMPY_SCALAR: Final = "scalar"
    TENSORFLOW: Final = "tensorflow"
    GENERATOR: Final = "generator"
    LIST: Final = "list"
    TUPLE: Final = "tuple"
    SET: Final = "set"
    FROZENSET: Final = "frozenset"
    SIZE: Final = "size"
    DEQUE: Final = "deque"
    DICT: Final = "dict"
    ORDERED_DICT: Final = "ordered"
    COUNTER: Final = "counter"
    CONFIG: Final = "config"
    DEFAULTDICT: Final = "defaultdict"
    ENUM: Final = "enum"
    NAMEDTUPLE: Final = "namedtuple"
    RECORD: Final = "record"
    # Only under `Tree.SCRIPT`.
    KNOWN: Final = "known"  # an object that the script had built when the loop began, by its path
    VIEW: Final = "view"  # of such a tensor
    MAPPED: Final = "mapped"  # an array in a file, by its place there
    OBJECT: Final = "object"
    NAME: Final = "name"  # of a module, a class or a function
    METHOD: Final = "method"
    WEAK_REFERENCE: Final = "weak"
    PARTIAL: Final = "partial"
    ITERATOR: Final = "iterator"
    NOT_STORED: Final = "not_stored"
    BYTES: Final = "bytes"
    BYTEARRAY: Final = "bytearray"
    COMPLEX: Final = "complex"
    RANGE: Final = "range"
    SLICE: Final = "slice"
    DECIMAL: Final = "decimal"
    FRACTION: Final = "fraction"
    DATETIME: Final = "datetime"
    DATE: Final = "date"
    TIMEDELTA: Final = "timedelta"
    PATH: Final = "path"
    DEVICE: Final = "device"
    DTYPE: Final = "dtype"
    NUMPY_DTYPE: Final = "numpy_dtype"


class GeneratorLibrary:
    """The values of `NodeKey.LIBRARY`: whose random generator a node holds."""

    TORCH: Final = "torch"
    NUMPY: Final = "numpy"
    NUMPY_LEGACY: Final = "legacy"
    PYTHON: Final = "python"


class SamplerState:
    """The state of a loader that has the script's own sampler."""

    BEFORE_PASS: Final = "before_pass"
    NOW: Final = "now"


class StreamState:
    """The state of a loader over a stream. Each pass is a list: marks, turn, attributes."""

    PASSES: Final = "passes"
    ATTRIBUTES: Final = "attributes"
    WORKERS: Final = "workers"
    SEEDS: Final = "seeds"
    NESTED: Final = "nested"
    SET_BY_SCRIPT: Final = "set_by_script"
    SEEN: Final = "seen"


class NestedState:
    """The keys under `StreamState.NESTED`: values deeper than a stream's attributes, by path."""

    NOW: Final = "now"
    BEFORE_PASS: Final = "before_pass"
    NEW_IN_PASS: Final = "new_in_pass"


class ShardsState:
    """The state of a loader over shards. Each mark is a tuple: index, start, length."""

    NAMES_DIGEST: Final = "shards"
    MARKS: Final = "marks"
    SEEN: Final = "seen"


STREAM_MARK = Fields(
    batches="batches", state="state", digest="digest", ended="ended", generators="generators"
)

# `run.json` and `manifest.json`.


class Header:
    """The keys that `run.json` and a manifest hold beside their own fields."""

    FORMAT: Final = "format"
    CHECKSUM: Final = "checksum"  # only in a manifest: of everything before it


RECORD = Fields(
    command="command",
    created="created",
    launches="launches",
    keywords="keywords",
    fixed="fixed",
    state="state",
    step="step",
    epoch="epoch",
    saved_step="saved_step",
    restarts="restarts",
    last_step="last_step",
    best="best",
    seconds="seconds",
    host="host",
    pid="pid",
    updated="updated",
    parent="parent",
)
PARENT = Fields(path="path", created="created", step="step")
COMMAND = Fields(kind="kind", words="words", cwd="cwd", options="options")

# `sweep.json`.
SWEEP = Fields(
    trial="trial",
    number="number",
    parameters="parameters",
    clock="clock",
    first="first",
    others="others",
)


class TrialKey:
    """The keys of a line of `trials.jsonl`, which holds one fact about a trial of Optuna's."""

    TRIAL: Final = "trial"  # how many the script had asked for before it
    STUDY: Final = "study"
    NUMBER: Final = "number"  # in that study
    ASKED_FOR: Final = "n_trials"  # of the call of `optimize` that it belongs to
    PARAMETER: Final = "parameter"
    DISTRIBUTION: Final = "distribution"
    GENERATORS: Final = "generators"  # the sampler's, after that suggestion
    STEP: Final = "step"  # of a report
    ATTRIBUTE: Final = "attribute"
    VALUE: Final = "value"  # of the parameter, the report or the attribute
    PRUNED: Final = "pruned"


class RunState:
    """`state` in `run.json`."""

    RUNNING: Final = "running"
    FINISHED: Final = Event.FINISHED
    STOPPED: Final = Event.STOPPED
    FAILED: Final = Event.FAILED


class Fixed:
    """The keys under `fixed` in `run.json`: what changes the result, and so stays as at first."""

    SEED: Final = "seed"
    LANES: Final = "lanes"
    THREADS: Final = "threads"
    HASH_SEED: Final = "hash_seed"
    FORMAT: Final = "format"  # under which the run was begun; format 1 did not write it


class Activity:
    """The keys under `seconds` in `run.json`: what the run has spent its time on."""

    STARTING: Final = "starting"
    RESTARTING: Final = "restarting"
    TRAINING: Final = "training"
    DATA: Final = "data"
    VALIDATION: Final = "validation"
    SAVING: Final = "saving"
    REPEATED: Final = "repeated"
    OTHER: Final = "other"


class Best:
    """The keys under `best` in `run.json`."""

    METRIC: Final = "metric"
    VALUE: Final = "value"
    STEP: Final = "step"


MANIFEST_FIELDS = Fields(
    step="step",
    epoch="epoch",
    epoch_ended="epoch_ended",
    name="name",
    time="time",
    metrics="metrics",
    files="files",
    fixed="fixed",
)


class FileEntry:
    """The keys of each entry under `files` in a manifest."""

    SIZE: Final = "bytes"
    CHECKSUM: Final = "xxh3"


class StateFileMetadata:
    """The keys of the metadata in a state file's safetensors header."""

    FRAMEWORK: Final = "format"
    WEIGHTS: Final = "weights"


# `source/launch-NNN/launch.json`.

LAUNCH_RECORD = Fields(
    number="launch",
    time="time",
    command="command",
    cwd="cwd",
    script="script",
    git="git",
    python="python",
    packages="packages",
    hardware="hardware",
    source="source",
)
GIT_CHECKOUT = Fields(commit="commit", branch="branch", remotes="remotes")
HARDWARE = Fields(
    host="host",
    system="system",
    cpu="cpu",
    cpu_count="cpu_count",
    memory_bytes="memory_bytes",
    gpus="gpus",
)
GPU_COLUMNS: Final = ("name", "memory", "driver")
SOURCES = Fields(folder="folder", complete="complete", checksums="files")

# What the command of `--notify` reads. `event` is that of the journal: a restart, or an end.
NOTIFICATION = Fields(
    event="event",
    text="text",
    run="run",
    mirror="mirror",
    host="host",
    time="time",
    step="step",
    saved_step="saved_step",
    cause="cause",
    exit_code="exit_code",
    count="count",
    restarts="restarts",
)

# A mirror.

PIECE_SIZE: Final = 8 << 20


class MirrorKey:
    """The keys of a mirror's objects, or what they begin with."""

    HEAD: Final = "head"
    FILES: Final = "files"
    INDEXES: Final = "indexes"
    INDEX: Final = "indexes/index.json"
    TRIALS: Final = "trials"  # only for a moment, at the start of a launch


MIRROR_HEAD = Fields(
    turn="turn",
    token="holder",
    host="host",
    pid="pid",
    pid_space="pid_space",
    writes="writes",
    indexes="indexes",
)
MIRROR_INDEX = Fields(
    created="created", files="files", checkpoints="checkpoints", program="program"
)
MIRROR_FILE = Fields(stem="key", size="bytes", modified="modified", pieces="pieces")

# `journal.jsonl`.

# In an `out_of_memory` decision: the batch is not held whole, but read and collated in pieces.
READ_IN_PIECES: Final = "read_in_pieces"
# The facts that the replay of each decision needs beside its step, with their JSON types.
DECISION_FACTS: Final[Mapping[str, Mapping[str, tuple[type, ...]]]] = {
    Event.OUT_OF_MEMORY: {
        "work": (int,),
        "first_sample": (int,),
        "samples": (int,),
        "size": (int, float),
    },
    Event.UNREADABLE_SAMPLE: {"pass": (str,), "batch": (int,), "place": (int,)},
    Event.NONFINITE_UPDATE: {"work": (int,), "cause": (str,)},
    Event.SKIPPED_STEP: {},
}
