"""What each known C function reads. A call to any other C function makes the wrapped call run eagerly."""

import enum
import functools
import re

from taut.graph import switches


class Access(enum.Enum):
    """What a function reads or writes, beyond the Python code that it calls."""

    NOTHING = enum.auto()
    """It only stores or forwards its arguments, or only produces output."""
    TYPES = enum.auto()
    """The classes of its arguments."""
    RECEIVER = enum.auto()
    """The items of its first argument."""
    KEY = enum.auto()
    """The item of its first argument that its second one selects."""
    SHALLOW = enum.auto()
    """The items of each argument."""
    DEEP = enum.auto()
    """Its arguments, recursively."""
    MERGE = enum.auto()
    """The items of dicts, and other positional arguments recursively."""
    CALLBACKS = enum.auto()
    """As DEEP, and it calls the arguments that are callable."""
    GETTER = enum.auto()
    """Global state, without changing it, so a guard can call it again."""
    IDENTITY = enum.auto()
    """The address of its argument."""
    ADDRESS = enum.auto()
    """As DEEP, and the address of a tensor's memory."""
    GET_ATTRIBUTE = enum.auto()
    SET_ATTRIBUTE = enum.auto()
    NAMESPACE = enum.auto()
    """All attributes of its first argument."""
    FORMAT = enum.auto()
    CONTEXT_VARIABLE = enum.auto()
    WEAK_REFERENCE = enum.auto()
    LRU_CACHE = enum.auto()
    ABC_REGISTRY = enum.auto()
    WRAPPED_FUNCTION = enum.auto()
    AUTOGRAD_FUNCTION = enum.auto()
    DYNAMO_CALLBACK = enum.auto()
    CAPTURE_STATUS = enum.auto()


_MAPPINGS = r"dict|mappingproxy|collections\.(OrderedDict|defaultdict)"
_SEQUENCES = r"list|tuple|collections\.deque"
_NUMPY = r"numpy|numpy\._?core\._?multiarray(_umath)?"
_TORCH = r"torch\._C"
_TENSOR = r"torch\._C\.TensorBase"
_ANY = r"\w+"

# Each row has a pattern for the module or class, which is empty for a built-in, and patterns for names in it. The name
# of a class stands for its constructor. The first match applies, and None marks an exception to a later row.
ACCESS_TABLE: list[tuple[Access | None, str, str]] = [
    # Attributes, classes and identity.
    (Access.GET_ATTRIBUTE, "", "getattr hasattr"),
    (Access.GET_ATTRIBUTE, ".*", "__getattribute__"),
    (Access.SET_ATTRIBUTE, "", "setattr delattr"),
    (Access.SET_ATTRIBUTE, ".*", "__setattr__ __delattr__"),
    (Access.NAMESPACE, "", "vars"),
    (Access.NAMESPACE, "object", "__reduce__ __reduce_ex__ __getstate__"),
    (Access.IDENTITY, "", "id"),
    (Access.IDENTITY, "object", "__hash__ __repr__"),
    (Access.IDENTITY, "weakref", "ReferenceType"),
    (Access.TYPES, "", "type isinstance issubclass callable"),
    (Access.TYPES, "type", "__instancecheck__ __subclasscheck__ mro"),
    (Access.ABC_REGISTRY, "_abc", "_abc_instancecheck _abc_subclasscheck get_cache_token"),
    (Access.NOTHING, "", "object globals super slice property staticmethod classmethod method mappingproxy"),
    (Access.NOTHING, "object", "__init__ __new__"),
    (Access.NOTHING, "function|property|classmethod|staticmethod", "__get__"),
    (Access.NOTHING, ".*", "__class_getitem__ __subclasshook__"),
    (Access.NOTHING, "", r"\w*(Error|Exception|Warning|Exit|Iteration)(\.\w+)?"),
    # Containers and values.
    (Access.KEY, _MAPPINGS, "get pop setdefault __getitem__ __setitem__ __delitem__ __contains__ __missing__"),
    (Access.RECEIVER, _SEQUENCES, "append appendleft insert"),
    (Access.SHALLOW, "", "len bool list tuple iter next reversed enumerate zip"),
    (Access.SHALLOW, f"{_MAPPINGS}|{_SEQUENCES}", r"keys values items copy clear extend pop\w* reverse"),
    (Access.SHALLOW, f"{_MAPPINGS}|{_SEQUENCES}", "__iter__ __len__ __reversed__"),
    (Access.SHALLOW, "generator", "send throw close __next__"),
    (Access.MERGE, "", r"(dict|collections\.OrderedDict|types\.SimpleNamespace)(\.(update|__init__))?"),
    (Access.FORMAT, "str", "format format_map"),
    (Access.CALLBACKS, "", r"map filter sorted min max list\.sort collections\.defaultdict"),
    (Access.DEEP, "", "abs all any ascii bin chr divmod format hash hex oct ord pow print repr round sum"),
    (Access.DEEP, "", rf"({_MAPPINGS}|{_SEQUENCES}|dict_\w+|set|frozenset|slice|range)(\.\w+)?"),
    (Access.DEEP, "", r"(int|float|complex|str|bytes)(\.\w+)? object\.__(eq|ne|str|format)__"),
    # The standard library.
    (Access.SHALLOW, "itertools", "chain islice repeat zip_longest product"),
    (Access.CALLBACKS, "itertools", ".*"),
    (Access.CALLBACKS, "_functools", "reduce"),
    (Access.CALLBACKS, r"re\.Pattern", "sub subn"),
    (None, "_operator", "call is_ is_not"),
    (Access.DEEP, r"math|cmath|_bisect|_heapq|_operator|decimal\.Decimal|re\.Pattern", _ANY),
    (Access.DEEP, "", r"_struct\.(pack|unpack|calcsize) posix\.fspath operator\.itemgetter(\.__call__)?"),
    (Access.NOTHING, "", r"functools\.partial types\.GenericAlias _typing\._idfunc _contextvars\.copy_context"),
    (Access.NOTHING, "sys", "exc_info exception intern getfilesystemencoding"),
    (Access.NOTHING, "_warnings", r"warn _filters_mutated\w*"),
    (Access.NOTHING, "_thread", r"allocate_lock (lock|RLock)(\.(__enter__|__exit__|acquire|release))?"),
    (Access.GETTER, "", r"_thread\.get_ident posix\.getpid sys\.getrecursionlimit"),
    (Access.CONTEXT_VARIABLE, r"_contextvars\.ContextVar", "get set reset"),
    (Access.WEAK_REFERENCE, r"weakref\.ReferenceType", "__call__"),
    (Access.LRU_CACHE, r"functools\._lru_cache_wrapper", "__call__"),
    # NumPy, without numpy.random.
    (None, _NUMPY, "fromfile datetime64"),
    (None, r"numpy\.ndarray", "tofile dump resize setflags"),
    (Access.DEEP, _NUMPY, r"\w+ (ndarray|generic|ufunc|dtype|\w+\d+|_ArrayFunctionDispatcher)\.\w+"),
    # PyTorch's operators, which the Observer checks, and other functions of their arguments alone.
    (None, r"torch\._VariableFunctionsClass", "from_file"),
    (None, _TENSOR, "apply_ map_ map2_ retain_grad detach_"),
    (Access.ADDRESS, _TENSOR, "data_ptr is_set_to untyped_storage"),
    (Access.DEEP, rf"{_TENSOR}|torch\.(_VariableFunctionsClass|DispatchKeySet|FunctionSchema)", _ANY),
    (Access.DEEP, rf"{_TORCH}\._(nn|fft|linalg|special|sparse|nested)|torch\._ops", ".*"),
    (Access.DEEP, "torch", r"(Size|device|dtype|finfo|iinfo|return_types)(\.\w+)?"),
    (Access.DEEP, _TORCH, r"TensorBase _infer_size _storage_address _storage_id _group_tensors_by_device_and_dtype"),
    (Access.DEEP, _TORCH, r"_disabled_torch_(function|dispatch)_impl _DispatchOperatorHandle\.redispatch_boxed"),
    (Access.DEEP, _TORCH, r"_any_requires_grad _any_output_is_alias_to_input_or_output _SDPAParams _can_use_\w+"),
    (Access.DEEP, _TORCH, r"_EngineBase\.run_backward _autograd\._make_saved_tensor _current_graph_task_id"),
    (Access.DEEP, rf"{_TORCH}\._functorch", "_vmap_(in|de)crement_nesting _(add|remove)_batch_dim unwrap_if_dead"),
    (Access.DEEP, rf"{_TORCH}\._PyObject(Dispatch|Redispatch)Func", "__call__"),
    (Access.AUTOGRAD_FUNCTION, _TORCH, r"_FunctionBase\.apply"),
    (Access.TYPES, _TORCH, "_has_torch_function_unary _has_torch_function_variadic"),
    (Access.SHALLOW, _TORCH, "_has_torch_function"),
    (Access.CAPTURE_STATUS, _TORCH, "_cuda_isCurrentStreamCapturing"),
    (Access.DYNAMO_CALLBACK, rf"{_TORCH}\._dynamo\.eval_frame", "set_eval_frame"),
    # PyTorch's state: switches, which are compared before and after the call, scopes, and streams, which are captured.
    (Access.NOTHING, _TORCH, " ".join(switches.SETTER_PATTERNS)),
    (Access.NOTHING, _TORCH, r"(DisableTorchFunction\w*|_InferenceMode|_AutoDispatchBelow\w+|_\w+KeyGuard)(\.\w+)?"),
    (Access.NOTHING, _TORCH, "_stash_obj_in_tls _remove_obj_from_tls clear_autocast_cache"),
    (Access.NOTHING, _TORCH, r"_log_api_usage_once _nvtx\.\w+ _profiler\._RecordFunctionFast(\.\w+)?"),
    (Access.NOTHING, _TORCH, r"_(cuda|accelerator)_(synchronize\w*|setStream|setDevice|\w*xchangeDevice)"),
    (Access.NOTHING, _TORCH, r"_Cuda(Stream|Event)Base(\.\w+)? StorageBase\.(data_ptr|nbytes|size)"),
    (Access.NOTHING, "torch", r"(Stream|Event)(\.\w+)? cuda\._get_device_properties"),
    (Access.GETTER, _TORCH, r"_autocast_supported_devices _(cuda|accelerator|dispatch)_(is|get|has)[_A-Z]\w*"),
    (Access.GETTER, rf"{_TORCH}(\._(functorch|autograd|dynamo\.eval_frame))?", r"_?(is|get|has|are|len|peek|top)_\w+"),
    # Triton's launcher, and Taut's own functions.
    (Access.DEEP, "__triton_launcher|cuda_utils|hip_utils", "launch"),
    (Access.DEEP, r"triton\._C\.libtriton", "native_specialize_impl"),
    (Access.GETTER, r"triton\._C\.libtriton", r"getenv\w*"),
    (Access.WRAPPED_FUNCTION, r"taut\._native\.graph", r"Function\.__call__"),
    (Access.NOTHING, r"taut\._native", r"sphere\..* graph\.Buckets\.route"),
]
_COMPILED_TABLE = [
    (access, re.compile((rf"({owner})\." if owner else "") + f"({'|'.join(names.split())})"))
    for access, owner, names in ACCESS_TABLE
]


@functools.lru_cache(maxsize=4096)
def find_access(qualified_name: str) -> Access | None:
    return next((access for access, pattern in _COMPILED_TABLE if pattern.fullmatch(qualified_name)), None)
