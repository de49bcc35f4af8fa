"""The review of Dynamo's `VariableTracker` classes, in torch 2.11 to 2.16.

A trace is stored only if each tracker that it made is of a covered kind. The names here leave out
the ending `Variable`. To support a new torch, read each class that the tests name, and file it.
"""

import enum
from typing import NamedTuple

from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace


class Cover(enum.Enum):
    """What is described of the value that a tracker with a source stands for."""

    WHOLE = "all of it"
    SOURCES = "its type and its form, since its parts are read through sources of their own"
    DERIVED = "nothing, since its source follows from another tracker's"


class Covered(NamedTuple):
    """Kinds of which a reader checks all that Dynamo can have read."""

    cover: Cover
    why: str
    names: str


class Refused(NamedTuple):
    """Kinds that read or change something that a reader cannot check."""

    cause: str
    advice: str
    names: str


REVIEW: list[Covered | Refused] = [
    Covered(
        Cover.WHOLE,
        "Dynamo folds over the value, so all of it is described, and each lookup is repeated.",
        """BoolConstant ByteArray BytesConstant ComplexConstant Constant ConstantLike ContextVar
        DictKeySet DispatchKeySet EllipsisConstant Enum FloatConstant IntConstant
        NoneConstant NumpyDType Object Placement Sentinel StrConstant TorchVersion Typing
        UserDefinedComplex UserDefinedConstant UserDefinedFloat UserDefinedInt UserDefinedStr
        VariableTracker""",
    ),
    Covered(
        Cover.WHOLE,
        "It copies its settings from an existing context manager, which is described whole. The "
        "state that it puts back is in the thread's state or the graph's facts.",
        """AcceleratorDeviceIndex AutocastMode CUDADevice CatchWarningsCtxManager
        ContextWrapping DisabledSavedTensorsHooks DualLevelContextManager DynamoConfigPatch
        ErrorOnGraphBreak FxTracebackAnnotate GenericDevice GradIncrementNestingCtxManager
        GradInplaceRequiresGradCtxManager GradMode InferenceMode
        JvpIncrementNestingCtxManager NullContext PreserveVersionContext ProfilerContext
        ProfilerRecordFunctionContext RecordFunction SDPAKernel
        SetFwdGradEnabledContextManager TemporarilyPopInterpreterStackCtxManager
        TorchFunctionDisable VmapIncrementNestingCtxManager XPUDevice""",
    ),
    Covered(
        Cover.WHOLE,
        "A generator that exists already is read without sources. It cannot be described, so only "
        "one that the traced code has made is accepted.",
        """ContextlibContextManagerLocalGeneratorObject LocalGeneratorObject""",
    ),
    Covered(
        Cover.SOURCES,
        "It stands for a class, a function or a module. Those are described with their code, "
        "their marks in Dynamo's tables and all members that the trace names.",
        """AutogradFunction BaseUserFunction ClassMethod ClassMethodDescriptor
        CollectionsNamedTupleFunction CollectiveFunctionRewrite
        CreateTMADescriptorExperimental CreateTMADescriptorStable Debugging Descriptor
        FunctionDecoratedByContextlibContextManager FunctionWrapper FunctoolsPartial
        FunctoolsWraps GetSetDescriptor IgnoredFunction InspectSignature Itertools
        LocalGeneratorFunction LruCacheWrapper MemberDescriptor MethodDescriptor
        MethodWrapper Numpy OrderedSetClass PlacementClass Property PyTreeGetNodeTypeFunction
        PyTreeTreeIsLeafFunction PythonModule SparseTensorCreationSkip StaticMethod
        SysFunction TensorSubclass TreeMapOnlyFunction TritonKernel TritonSetAllocatorSkip
        TupleGetter UserDefinedClass UserDefinedEnumClass UserDefinedExceptionClass
        UserFunction WrapperDescriptor WrapperUserFunction""",
    ),
    Covered(
        Cover.SOURCES,
        "Dynamo may run it on real objects. Such a call is repeated, or its arguments are "
        "described whole, or it is refused.",
        """BaseBuiltin BaseTorch BoolBuiltin Builtin ByteArrayBuiltin BytesBuiltin
        ComplexBuiltin Comptime DictBuiltin FloatBuiltin FrozenSetBuiltin GetAttrBuiltin
        HasAttrBuiltin IntBuiltin IterBuiltin ListBuiltin PolyfilledFunction SetAttrBuiltin
        SetBuiltin SkipFunction StrBuiltin StringFormat TorchCtxManagerClass
        TorchInGraphFunction TupleBuiltin Type""",
    ),
    Covered(
        Cover.SOURCES,
        "Its bodies are traced like any function. A region that Dynamo reuses is described for "
        "each use, and a checkpoint's policy is a condition of the graph.",
        """AssociativeScanHigherOrder AutoFunctionalizeHigherOrder AutogradFunctionApply BaseHOP
        CheckpointHigherOrder CondHigherOrder FlexAttentionBackwardHighOrder
        FlexAttentionHigherOrder FlexGemmHigherOrder FunctionalCall FunctorchHigherOrder
        HintsWrapperHigherOrder InlineAsmElementwiseHigherOrder InvokeSubgraphHigherOrder
        MapHigherOrder OutDtypeHigherOrder PrintHigherOrder ReparametrizeModuleCall
        RunWithRNGStateHigherOrder ScanHigherOrder SwitchHigherOrder TorchHigherOrderOperator
        WhileLoopHigherOrder WhileLoopStackOutputHigherOrder WrapHigherOrder
        WrapOperatorHigherOrder WrapWithAutocastHigherOrder WrapWithSetGradEnabledHigherOrder""",
    ),
    Covered(
        Cover.SOURCES,
        "It stands for a tensor or a number that is an input of the graph. What Dynamo folds of "
        "it is guarded, described or refused.",
        """DataPtr FakeItem NumpyNdarray SDPAParams SymNode TMADescriptorExperimental
        TMADescriptorStable Tensor TensorWithTFOverride UnspecializedPython UntypedStorage""",
    ),
    Covered(
        Cover.SOURCES,
        "It is a mesh or a group, which is described with the rank. Any other opaque object is "
        "refused, and so is any stream but the current one.",
        """CudaStream CustomClass CustomClassObject DeviceMesh Distributed OpaqueObjectClass
        ProcessGroup Stream TorchScriptObject WorldMetaClass XpuStream""",
    ),
    Covered(
        Cover.SOURCES,
        "Each field that is read has a source or is looked up again, and code that Dynamo runs on "
        "it is noticed. A reader prepares an optimizer as Dynamo does.",
        """AutogradFunctionContext DefaultDict FSDPManagedNNModule
        FSDPParamGroupUseTrainingState FrozenDataClass GenericContextWrapping Inspect
        KeyedJaggedTensor LoggingLogger MutableMapping NamedTuple Optimizer
        OptimizerCapturable RepararametrizeModuleContext SimpleNamespace StructSequence
        TorchFunctionMode TorchFunctionModeStack UnspecializedBuiltinNNModule
        UnspecializedNNModule UserDefined UserDefinedDefaultDict UserDefinedDeque
        UserDefinedDict UserDefinedExceptionObject UserDefinedFrozenset UserDefinedList
        UserDefinedObject UserDefinedOrderedDict UserDefinedSet UserDefinedTuple WeakRef""",
    ),
    Covered(
        Cover.SOURCES,
        "Each item has a source, and the length, the keys and their order are described. A trace "
        "that reveals the order of a set is refused.",
        """BaseList BaseListIterator BaseSet ByteArrayIterator Chain CommonListMethods ConstDict
        CountIterator Deque DequeIterator DequeReverseIterator DictItems DictItemsIterator
        DictIterator DictKeys DictKeysIterator DictValues DictValuesIterator DictView
        DictViewIterator Filter Frozenset Iterator List ListIterator ListReverseIterator Map
        MappingProxy NNModuleHooksDict ObjectIterator OrderedDict OrderedDictItemsIterator
        OrderedSet Range RangeIterator RepeatIterator Set SetIterator Size Slice Tuple
        TupleIterator Zip ZipLongest""",
    ),
    Covered(
        Cover.DERIVED,
        "It pairs an object with the name of an attribute, or wraps another tracker. Those have "
        "their own sources.",
        """BoundBuiltinMethod BuiltinMethod CallMethod ClassAttrClassMethod
        ContextWrappedFunctionMixin DunderDict GetAttr Lambda Super UserMethod
        WithEnterFunction WithExitFunction WrappedMethodDescriptor WrappedNestedUserFunction
        WrappedSkipFunction WrappedUserFunction WrappedUserMethod WrapperUserMethod
        _WrappedSkipFunctionMethodDescriptorCommon""",
    ),
    Covered(
        Cover.DERIVED,
        "Nothing has been read of its value yet. Once something is, another tracker stands for it.",
        """ComputedLazyConstant LazyConstant LazyVariableTracker""",
    ),
    Covered(
        Cover.DERIVED,
        "The traced code has made it from other trackers. A line number, and arithmetic on an "
        "address, are refused.",
        """AttributeError Cell DelayGraphBreak Deleted Exception FakeId Frame FrameSummary
        FuncTorchInterpreter NameError NestedUserFunction NewGlobal Null RemovableHandle
        StopIteration Traceback Unknown _KwargAttrException""",
    ),
    Refused(
        "it uses `random`, whose state Dynamo reads and changes while it traces",
        "Draw the numbers outside the compiled code, or with torch",
        """Random RandomClass""",
    ),
    Refused(
        "it uses a stream, an event or a memory pool, which Dynamo keeps in a table of this "
        "process",
        "Switch streams and pools outside the compiled code",
        """CUDAMemPool CUDAMemPoolContext Event StreamContext""",
    ),
    Refused(
        "Dynamo takes a module of it for a constant",
        "Leave `inline_inbuilt_nn_modules` and `install_free_tensors` at their defaults",
        """NNModule SourcelessGraphModule""",
    ),
    Refused(
        "it overrides the use of CUDA graphs",
        "Choose that with the `mode` of torch.compile",
        """CudagraphOverride""",
    ),
    Refused(
        "it sets Triton's allocator",
        "Call triton.set_allocator outside the compiled code",
        """TritonSetAllocator""",
    ),
    Refused(
        "it hands an untraced function or a mesh to a subgraph",
        "Call that function outside the compiled code",
        """DynamoBypassingWrapperHigherOrder LocalMapWrappedHigherOrder""",
    ),
    Refused(
        "it uses a part of export, TorchScript, compiled autograd or `compile_on_one_rank`",
        "Compile this function without it",
        """AutogradEngine BackwardHook CallTorchbindHigherOrder CurrentDevice
        CurrentDeviceContext CustomFunctionHigherOrderOperator
        ExecutorchCallDelegateHigherOrder ExportTracepointHigherOrder IntWrapper
        StrictModeHigherOrder TraceWrappedHigherOrderOperator""",
    ),
]
_BY_NAME = {name: group for group in REVIEW for name in group.names.split()}


def name_of(kind: type) -> str:
    return kind.__name__.removesuffix("Variable")


def review_of(kind: type) -> Covered | Refused | None:
    """A class of the program's own is not reviewed, whatever it is called."""
    return _BY_NAME.get(name_of(kind)) if kind.__module__.startswith("torch._dynamo.") else None


def cover_of(kind: type) -> Cover:
    """Raise `UncacheableTrace` unless the kind is covered."""
    review = review_of(kind)
    if isinstance(review, Covered):
        return review.cover
    cause = review.cause if review else f"Dynamo tracks a value as a {kind.__name__}"
    advice = review.advice if review else "A later cachekit may know that class"
    raise UncacheableTrace(SkipReason.UNCOVERED_VALUE, cause, advice)
