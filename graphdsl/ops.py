"""Every op class, under its OP_NAME."""

from graphdsl import variables
from graphdsl._util.exports import declare_exports
from graphdsl.array import reductions
from graphdsl.array.arithmetic import (
    Abs as Abs,
    Add as Add,
    Clip as Clip,
    Divide as Divide,
    FloorDivide as FloorDivide,
    Maximum as Maximum,
    Minimum as Minimum,
    Multiply as Multiply,
    Negative as Negative,
    Positive as Positive,
    Pow as Pow,
    Reciprocal as Reciprocal,
    Remainder as Remainder,
    Sign as Sign,
    Sqrt as Sqrt,
    Square as Square,
    Subtract as Subtract,
    TruncateDivide as TruncateDivide,
    TruncateRemainder as TruncateRemainder,
)
from graphdsl.array.assertions import Assert as Assert, CheckSetting as CheckSetting
from graphdsl.array.callback import PyFunc as PyFunc
from graphdsl.array.casts import Bitcast as Bitcast, Cast as Cast
from graphdsl.array.contraction import Einsum as Einsum, Tensordot as Tensordot, Vecdot as Vecdot
from graphdsl.array.creation import Full as Full, FullLike as FullLike
from graphdsl.array.cumulative import (
    CumulativeProd as CumulativeProd,
    CumulativeSum as CumulativeSum,
    Diff as Diff,
)
from graphdsl.array.dynamic_slices import (
    DynamicSlice as DynamicSlice,
    DynamicUpdateSlice as DynamicUpdateSlice,
)
from graphdsl.array.exponential import (
    Erf as Erf,
    Erfc as Erfc,
    Exp as Exp,
    Expm1 as Expm1,
    Log as Log,
    Log1p as Log1p,
    Log2 as Log2,
    Log10 as Log10,
    Logaddexp as Logaddexp,
)
from graphdsl.array.floats import (
    CheckNumerics as CheckNumerics,
    Copysign as Copysign,
    Isfinite as Isfinite,
    Isinf as Isinf,
    Isnan as Isnan,
    Nextafter as Nextafter,
    Signbit as Signbit,
)
from graphdsl.array.gradient_ops import (
    ChainProduct as ChainProduct,
    MultiplyNoNan as MultiplyNoNan,
    Recurrence as Recurrence,
    SumLike as SumLike,
    Unslice as Unslice,
)
from graphdsl.array.grids import Eye as Eye, Meshgrid as Meshgrid, Tril as Tril, Triu as Triu
from graphdsl.array.indexing import Gather as Gather, Take as Take, TakeAlongAxis as TakeAlongAxis
from graphdsl.array.joins import (
    Concat as Concat,
    Split as Split,
    SplitAt as SplitAt,
    Stack as Stack,
    Unconcat as Unconcat,
    Unstack as Unstack,
)
from graphdsl.array.linalg import MatMul as MatMul
from graphdsl.array.logic import (
    BitwiseAnd as BitwiseAnd,
    BitwiseInvert as BitwiseInvert,
    BitwiseLeftShift as BitwiseLeftShift,
    BitwiseOr as BitwiseOr,
    BitwiseRightShift as BitwiseRightShift,
    BitwiseXor as BitwiseXor,
    Equal as Equal,
    Greater as Greater,
    GreaterEqual as GreaterEqual,
    Less as Less,
    LessEqual as LessEqual,
    LogicalAnd as LogicalAnd,
    LogicalNot as LogicalNot,
    LogicalOr as LogicalOr,
    LogicalXor as LogicalXor,
    NotEqual as NotEqual,
    Where as Where,
)
from graphdsl.array.padding import Pad as Pad
from graphdsl.array.permutations import Flip as Flip, Roll as Roll
from graphdsl.array.ranges import (
    Arange as Arange,
    ArangeByTensor as ArangeByTensor,
    Linspace as Linspace,
)
from graphdsl.array.reductions import (
    All as All,
    Max as Max,
    Mean as Mean,
    Min as Min,
    Prod as Prod,
    Sum as Sum,
)
from graphdsl.array.repetition import (
    Repeat as Repeat,
    RepeatByTensor as RepeatByTensor,
    Tile as Tile,
)
from graphdsl.array.reshapes import (
    BroadcastArrays as BroadcastArrays,
    BroadcastTo as BroadcastTo,
    EnsureShape as EnsureShape,
    ExpandDims as ExpandDims,
    MatrixTranspose as MatrixTranspose,
    Moveaxis as Moveaxis,
    Reshape as Reshape,
    Squeeze as Squeeze,
    Transpose as Transpose,
)
from graphdsl.array.rounding import Ceil as Ceil, Floor as Floor, Round as Round, Trunc as Trunc
from graphdsl.array.scatters import (
    Scatter as Scatter,
    ScatterAdd as ScatterAdd,
    SegmentSum as SegmentSum,
)
from graphdsl.array.search import (
    Argmax as Argmax,
    Argmin as Argmin,
    Nonzero as Nonzero,
    Searchsorted as Searchsorted,
    Unique as Unique,
)
from graphdsl.array.sharding import Shard as Shard
from graphdsl.array.slicing import Slice as Slice
from graphdsl.array.sorting import Sort as Sort, TopK as TopK
from graphdsl.array.sources import (
    Identity as Identity,
    IdentityN as IdentityN,
    StopGradient as StopGradient,
)
from graphdsl.array.statistics import (
    CountNonzero as CountNonzero,
    Logsumexp as Logsumexp,
    Std as Std,
    Var as Var,
)
from graphdsl.array.subscript import BooleanMask as BooleanMask, Index as Index
from graphdsl.array.trigonometry import (
    Acos as Acos,
    Acosh as Acosh,
    Asin as Asin,
    Asinh as Asinh,
    Atan as Atan,
    Atan2 as Atan2,
    Atanh as Atanh,
    Cos as Cos,
    Cosh as Cosh,
    Hypot as Hypot,
    Sin as Sin,
    Sinh as Sinh,
    Tan as Tan,
    Tanh as Tanh,
)
from graphdsl.control.cond import Cond as Cond
from graphdsl.control.function import Call as Call
from graphdsl.control.scan import Scan as Scan
from graphdsl.control.while_loop import While as While
from graphdsl.data.cache import (
    AnonymousMemoryCache as AnonymousMemoryCache,
    CacheDataset as CacheDataset,
    CacheDatasetV2 as CacheDatasetV2,
    DeleteMemoryCache as DeleteMemoryCache,
    DummyMemoryCache as DummyMemoryCache,
)
from graphdsl.data.groups import (
    BatchDatasetV2 as BatchDatasetV2,
    RepeatDataset as RepeatDataset,
    TakeDataset as TakeDataset,
)
from graphdsl.data.iterators import (
    AnonymousIterator as AnonymousIterator,
    IteratorGetNext as IteratorGetNext,
    IteratorV2 as IteratorV2,
    MakeIterator as MakeIterator,
)
from graphdsl.data.maps import MapDataset as MapDataset
from graphdsl.data.prefetch import PrefetchDataset as PrefetchDataset
from graphdsl.data.shuffle import (
    DummySeedGenerator as DummySeedGenerator,
    ShuffleDatasetV3 as ShuffleDatasetV3,
)
from graphdsl.data.sources import (
    RangeDataset as RangeDataset,
    TensorSliceDataset as TensorSliceDataset,
)
from graphdsl.debug.copies import Copy as Copy, CopyHost as CopyHost
from graphdsl.debug.taps import (
    DebugIdentity as DebugIdentity,
    DebugNanCount as DebugNanCount,
    DebugNumericSummary as DebugNumericSummary,
)
from graphdsl.embedding.enqueue_ops import (
    EnqueueTPUEmbeddingArbitraryTensorBatch as EnqueueTPUEmbeddingArbitraryTensorBatch,
    EnqueueTPUEmbeddingIntegerBatch as EnqueueTPUEmbeddingIntegerBatch,
    EnqueueTPUEmbeddingSparseBatch as EnqueueTPUEmbeddingSparseBatch,
)
from graphdsl.embedding.layer_ops import (
    EmbeddingLookup as EmbeddingLookup,
    EmbeddingUpdate as EmbeddingUpdate,
    StartEmbedding as StartEmbedding,
)
from graphdsl.embedding.setup_ops import (
    CollateTPUEmbeddingMemory as CollateTPUEmbeddingMemory,
    ConfigureTPUEmbedding as ConfigureTPUEmbedding,
    ConfigureTPUEmbeddingHost as ConfigureTPUEmbeddingHost,
    ConfigureTPUEmbeddingMemory as ConfigureTPUEmbeddingMemory,
    ConnectTPUEmbeddingHosts as ConnectTPUEmbeddingHosts,
    ExecuteTPUEmbeddingPartitioner as ExecuteTPUEmbeddingPartitioner,
    FinalizeTPUEmbedding as FinalizeTPUEmbedding,
    FinalizeTPUEmbeddingV2 as FinalizeTPUEmbeddingV2,
    IsTPUEmbeddingInitialized as IsTPUEmbeddingInitialized,
)
from graphdsl.embedding.step_ops import (
    RecvTPUEmbeddingActivations as RecvTPUEmbeddingActivations,
    SendTPUEmbeddingGradients as SendTPUEmbeddingGradients,
)
from graphdsl.embedding.transfer_ops import (
    LoadTPUEmbeddingAdagradParameters as LoadTPUEmbeddingAdagradParameters,
    LoadTPUEmbeddingADAMParameters as LoadTPUEmbeddingADAMParameters,
    LoadTPUEmbeddingFTRLParameters as LoadTPUEmbeddingFTRLParameters,
    LoadTPUEmbeddingStochasticGradientDescentParameters as LoadTPUEmbeddingStochasticGradientDescentParameters,
    RetrieveTPUEmbeddingAdagradParameters as RetrieveTPUEmbeddingAdagradParameters,
    RetrieveTPUEmbeddingADAMParameters as RetrieveTPUEmbeddingADAMParameters,
    RetrieveTPUEmbeddingFTRLParameters as RetrieveTPUEmbeddingFTRLParameters,
    RetrieveTPUEmbeddingStochasticGradientDescentParameters as RetrieveTPUEmbeddingStochasticGradientDescentParameters,
)
from graphdsl.ir.opdef.builtin import (
    Const as Const,
    Parameter as Parameter,
    Placeholder as Placeholder,
    SizeValue as SizeValue,
)
from graphdsl.nn.activations import (
    Gelu as Gelu,
    LogSoftmax as LogSoftmax,
    Relu as Relu,
    Sigmoid as Sigmoid,
    Softmax as Softmax,
)
from graphdsl.nn.attention import Attention as Attention
from graphdsl.nn.convolution import (
    Conv as Conv,
    ConvKernel as ConvKernel,
    ConvTranspose as ConvTranspose,
)
from graphdsl.nn.labels import CrossEntropy as CrossEntropy, OneHot as OneHot
from graphdsl.nn.masks import MaskedMatMul as MaskedMatMul
from graphdsl.nn.normalisation import BatchNorm as BatchNorm, LayerNorm as LayerNorm
from graphdsl.nn.pooling import (
    AvgPool as AvgPool,
    MaxPool as MaxPool,
    MaxPoolArgmax as MaxPoolArgmax,
)
from graphdsl.queues.infeed import (
    InfeedDequeue as InfeedDequeue,
    InfeedDequeueTuple as InfeedDequeueTuple,
    InfeedEnqueue as InfeedEnqueue,
    InfeedEnqueuePrelinearizedBuffer as InfeedEnqueuePrelinearizedBuffer,
    InfeedEnqueueTuple as InfeedEnqueueTuple,
    Prelinearize as Prelinearize,
    PrelinearizeTuple as PrelinearizeTuple,
)
from graphdsl.queues.outfeed import (
    OutfeedDequeue as OutfeedDequeue,
    OutfeedDequeueTuple as OutfeedDequeueTuple,
    OutfeedDequeueTupleV2 as OutfeedDequeueTupleV2,
    OutfeedDequeueV2 as OutfeedDequeueV2,
    OutfeedEnqueue as OutfeedEnqueue,
    OutfeedEnqueueTuple as OutfeedEnqueueTuple,
)
from graphdsl.random.distributions import (
    RandomIntegers as RandomIntegers,
    RandomNormal as RandomNormal,
    RandomUniform as RandomUniform,
)
from graphdsl.random.keys import RandomBits as RandomBits, RandomKey as RandomKey
from graphdsl.variables import (
    Assign as Assign,
    AssignAdd as AssignAdd,
    AssignScatter as AssignScatter,
    AssignScatterAdd as AssignScatterAdd,
    NoOp as NoOp,
    ReadVariable as ReadVariable,
)

Any = reductions.AnyTrue
Variable = variables.VariableOp

declare_exports(globals())
