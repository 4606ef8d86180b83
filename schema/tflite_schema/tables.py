"""The format's tables, as data.

A table is its fields in slot order. A field is `name:type` or `name:type=default`, and a bare name is an int32.
`[type]` is a vector. A union takes two slots, its tag and then its value. Enumerations appear as the integers that
store them. tests/schema/test_tables.py holds all this against LiteRT's own bindings.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

#: The `struct` and NumPy letter of each scalar type.
SCALARS = {"bool": "?", "i8": "b", "u8": "B", "u16": "H", "i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f"}

_ACTIVATION = "fused_activation_function:i8"
_ASYMMETRIC = "asymmetric_quantize_inputs:bool"
_BIAS_TYPE = "quantized_bias_type:i8"
_STRIDES = "padding:i8 stride_w stride_h"
_DILATIONS = "dilation_w_factor=1 dilation_h_factor=1"
_LSTM = f"{_ACTIVATION} cell_clip:f32 proj_clip:f32"
_CORNERS = "align_corners:bool half_pixel_centers:bool"
_LOOP = "cond_subgraph_index body_subgraph_index"

_STRUCTURE = {
    "Model": """version:u32 operator_codes:[OperatorCode] subgraphs:[SubGraph] description:str buffers:[Buffer]
        metadata_buffer:[i32] metadata:[Metadata] signature_defs:[SignatureDef]
        external_buffer_groups:[ExternalBufferGroup] external_buffers:[ExternalBuffer]""",
    "OperatorCode": "deprecated_builtin_code:i8 custom_code:str version=1 builtin_code",
    "SubGraph": "tensors:[Tensor] inputs:[i32] outputs:[i32] operators:[Operator] name:str debug_metadata_index=-1",
    "Tensor": """shape:[i32] type:i8 buffer:u32 name:str quantization:QuantizationParameters is_variable:bool
        sparsity:SparsityParameters shape_signature:[i32] has_rank:bool variant_tensors:[VariantSubType]
        external_buffer:u32""",
    "Operator": """opcode_index:u32 inputs:[i32] outputs:[i32] builtin_options:BuiltinOptions custom_options:[u8]
        custom_options_format:i8 mutating_variable_inputs:[bool] intermediates:[i32] large_custom_options_offset:u64
        large_custom_options_size:u64 builtin_options_2:BuiltinOptions2 debug_metadata_index=-1""",
    "Buffer": "data:[u8] offset:u64 size:u64",
    "Metadata": "name:str buffer:u32",
    "SignatureDef": "inputs:[TensorMap] outputs:[TensorMap] signature_key:str deprecated_tag:str subgraph_index:u32",
    "TensorMap": "name:str tensor_index:u32",
    "ExternalBufferGroup": "name:str",
    "ExternalBuffer": "id:u32 group:u32 offset:u64 length:u64 packing:str",
    "VariantSubType": "shape:[i32] type:i8 has_rank:bool",
    "QuantizationParameters": """min:[f32] max:[f32] scale:[f32] zero_point:[i64] details:QuantizationDetails
        quantized_dimension""",
    "SparsityParameters": "traversal_order:[i32] block_map:[i32] dim_metadata:[DimensionMetadata]",
    "DimensionMetadata": "format:i8 dense_size array_segments:SparseIndexVector array_indices:SparseIndexVector",
}

# A union's members in the order of their tags, from 1. Names end in "Options" where the union's does.
_QUANTIZATION_DETAILS = {
    "CustomQuantization": "custom:[u8]",
    "BlockwiseQuantization": "scales zero_points block_size block_shape:[i32]",
    "MultiAxisQuantization": "scales zero_points block_size quantized_dimensions:[i32]",
}
_SPARSE_INDICES = {"Int32Vector": "values:[i32]", "Uint16Vector": "values:[u16]", "Uint8Vector": "values:[u8]"}

_OPTIONS_ORDER = """
    Conv2D DepthwiseConv2D ConcatEmbeddings LSHProjection Pool2D SVDF RNN FullyConnected Softmax Concatenation Add
    L2Norm LocalResponseNormalization LSTM ResizeBilinear Call Reshape SkipGram SpaceToDepth EmbeddingLookupSparse Mul
    Pad Gather BatchToSpaceND SpaceToBatchND Transpose Reducer Sub Div Squeeze SequenceRNN StridedSlice Exp TopKV2
    Split LogSoftmax Cast Dequantize MaximumMinimum ArgMax Less Neg PadV2 Greater GreaterEqual LessEqual Select Slice
    TransposeConv SparseToDense Tile ExpandDims Equal NotEqual Shape Pow ArgMin FakeQuant Pack LogicalOr OneHot
    LogicalAnd LogicalNot Unpack FloorDiv Square ZerosLike Fill BidirectionalSequenceLSTM BidirectionalSequenceRNN
    UnidirectionalSequenceLSTM FloorMod Range ResizeNearestNeighbor LeakyRelu SquaredDifference MirrorPad Abs SplitV
    Unique ReverseV2 AddN GatherNd Cos Where Rank ReverseSequence MatrixDiag Quantize MatrixSetDiag HardSwish If While
    DepthToSpace NonMaxSuppressionV4 NonMaxSuppressionV5 ScatterNd SelectV2 Densify SegmentSum BatchMatMul Cumsum
    CallOnce BroadcastTo Rfft2d Conv3D Hashtable HashtableFind HashtableImport HashtableSize VarHandle ReadVariable
    AssignVariable Random Bucketize Gelu DynamicUpdateSlice UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin
    UnsortedSegmentSum ATan2 Sign Bitcast BitwiseXor RightShift
"""
_OPTIONS_2_ORDER = """
    StablehloConcatenate StablehloBroadcastInDim StablehloSlice StablehloConvolution StablehloCustomCall
    StablehloReduce StablehloScatter StablehloCompare StablehloDynamicSlice StablehloPad StablehloIota
    StablehloDotGeneral StablehloReduceWindow StablehloSort StablehloWhile StablehloGather StablehloTranspose Dilate
    StablehloRngBitGenerator ReduceWindow StableHLOComposite StablehloShiftLeft StablehloCase
"""

# Options that are not listed here have no fields.
_OPTIONS = {
    "Conv2D": f"{_STRIDES} {_ACTIVATION} {_DILATIONS} {_BIAS_TYPE}",
    "Conv3D": f"padding:i8 stride_d stride_w stride_h {_ACTIVATION} dilation_d_factor=1 {_DILATIONS}",
    "DepthwiseConv2D": f"{_STRIDES} depth_multiplier {_ACTIVATION} {_DILATIONS}",
    "TransposeConv": f"{_STRIDES} {_ACTIVATION} {_BIAS_TYPE}",
    "Pool2D": f"{_STRIDES} filter_width filter_height {_ACTIVATION}",
    "FullyConnected": f"{_ACTIVATION} weights_format:i8 keep_num_dims:bool {_ASYMMETRIC} {_BIAS_TYPE} quant_spec:[u8]",
    "BatchMatMul": f"adj_x:bool adj_y:bool {_ASYMMETRIC}",
    "SVDF": f"rank {_ACTIVATION} {_ASYMMETRIC}",
    "RNN": f"{_ACTIVATION} {_ASYMMETRIC}",
    "SequenceRNN": f"time_major:bool {_ACTIVATION} {_ASYMMETRIC}",
    "BidirectionalSequenceRNN": f"time_major:bool {_ACTIVATION} merge_outputs:bool {_ASYMMETRIC}",
    "LSTM": f"{_LSTM} kernel_type:i8 {_ASYMMETRIC}",
    "UnidirectionalSequenceLSTM": f"{_LSTM} time_major:bool {_ASYMMETRIC} diagonal_recurrent_tensors:bool",
    "BidirectionalSequenceLSTM": f"{_LSTM} merge_outputs:bool time_major:bool=1 {_ASYMMETRIC}",
    **dict.fromkeys(("Add", "Sub"), f"{_ACTIVATION} pot_scale_int16:bool=1"),
    **dict.fromkeys(("Mul", "Div", "L2Norm"), _ACTIVATION),
    **dict.fromkeys(("SpaceToDepth", "DepthToSpace"), "block_size"),
    **dict.fromkeys(("Split", "SplitV"), "num_splits"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "output_type:i8"),
    "Softmax": "beta:f32",
    "LeakyRelu": "alpha:f32",
    "Gelu": "approximate:bool",
    "LocalResponseNormalization": "radius bias:f32 alpha:f32 beta:f32",
    "Reducer": "keep_dims:bool",
    "Cumsum": "exclusive:bool reverse:bool",
    "ResizeBilinear": f"deprecated_new_height deprecated_new_width {_CORNERS}",
    "ResizeNearestNeighbor": _CORNERS,
    "Concatenation": f"axis {_ACTIVATION}",
    "Reshape": "new_shape:[i32]",
    "Squeeze": "squeeze_dims:[i32]",
    "Gather": "axis batch_dims",
    "StridedSlice": "begin_mask end_mask ellipsis_mask new_axis_mask shrink_axis_mask offset:bool",
    "Pack": "values_count axis",
    "Unpack": "num axis",
    "OneHot": "axis",
    "MirrorPad": "mode:i8",
    "ReverseSequence": "seq_dim batch_dim",
    "Cast": "in_data_type:i8 out_data_type:i8",
    "Shape": "out_type:i8",
    "Unique": "idx_out_type:i8=2",
    "SparseToDense": "validate_indices:bool",
    "FakeQuant": "min:f32 max:f32 num_bits narrow_range:bool",
    "Bucketize": "boundaries:[f32]",
    "Random": "seed:i64 seed2:i64",
    "ConcatEmbeddings": "num_channels num_columns_per_channel:[i32] embedding_dim_per_channel:[i32]",
    "EmbeddingLookupSparse": "combiner:i8",
    "LSHProjection": "type:i8",
    "SkipGram": "ngram_size max_skip_size include_all_ngrams:bool",
    "Hashtable": "table_id key_dtype:i8 value_dtype:i8",
    "VarHandle": "container:str shared_name:str",
    "Call": "subgraph:u32",
    "CallOnce": "init_subgraph_index",
    "If": "then_subgraph_index else_subgraph_index",
    "While": _LOOP,
    "ReduceWindow": "reduce_function",
    "StableHLOComposite": """name:str decomposition_subgraph_index composite_attributes:[u8]
        composite_attributes_format:i8 version""",
    "StablehloWhile": _LOOP,
    "StablehloCase": "branch_subgraph_indices:[i32]",
    "StablehloConcatenate": "dimension:i64",
    "StablehloBroadcastInDim": "broadcast_dimensions:[i64]",
    "StablehloSlice": "start_indices:[i64] limit_indices:[i64] strides:[i64]",
    "StablehloDynamicSlice": "slice_sizes:[i64]",
    "StablehloTranspose": "permutation:[i64]",
    "StablehloPad": "edge_padding_low:[i64] edge_padding_high:[i64] interior_padding:[i64]",
    "StablehloIota": "iota_dimension:i64",
    "StablehloCompare": "comparison_direction:u32 compare_type:u32",
    "StablehloRngBitGenerator": "algorithm:i8",
    "StablehloSort": "dimension:i64 is_stable:bool comparator_subgraph_index",
    "StablehloReduce": "dimensions:[i64] body_subgraph_index",
    "StablehloReduceWindow": """window_dimensions:[i64] window_strides:[i64] base_dilations:[i64]
        window_dilations:[i64] padding:[i64] body_subgraph_index""",
    "StablehloGather": """offset_dims:[i64] collapsed_slice_dims:[i64] start_index_map:[i64] index_vector_dim:i64
        slice_sizes:[i64] indices_are_sorted:bool""",
    "StablehloScatter": """indices_are_sorted:bool update_window_dims:[i64] inserted_window_dims:[i64]
        scatter_dims_to_operand_dims:[i64] index_vector_dim:i64 unique_indices:bool
        update_computation_subgraph_index""",
    "StablehloDotGeneral": """lhs_batching_dimensions:[i64] rhs_batching_dimensions:[i64]
        lhs_contracting_dimensions:[i64] rhs_contracting_dimensions:[i64] precision_config:[u32]""",
    "StablehloConvolution": """window_strides:[i64] padding:[i64] lhs_dilation:[i64] rhs_dilation:[i64]
        window_reversal:[bool] input_batch_dimension:i64 input_feature_dimension:i64 input_spatial_dimensions:[i64]
        kernel_input_feature_dimension:i64 kernel_output_feature_dimension:i64 kernel_spatial_dimensions:[i64]
        output_batch_dimension:i64 output_feature_dimension:i64 output_spatial_dimensions:[i64]
        feature_group_count:i64 batch_group_count:i64 precision_config:[u32]""",
    "StablehloCustomCall": """call_target_name:str has_side_effect:bool backend_config:str api_version
        called_computations:[i32] custom_attributes:[u8]""",
}

UNIONS = {
    "QuantizationDetails": list(_QUANTIZATION_DETAILS),
    "SparseIndexVector": list(_SPARSE_INDICES),
    "BuiltinOptions": [f"{name}Options" for name in _OPTIONS_ORDER.split()],
    "BuiltinOptions2": [f"{name}Options" for name in _OPTIONS_2_ORDER.split()],
}

TABLES = {
    **_STRUCTURE,
    **_QUANTIZATION_DETAILS,
    **_SPARSE_INDICES,
    **{f"{name}Options": _OPTIONS.get(name, "") for name in (_OPTIONS_ORDER + _OPTIONS_2_ORDER).split()},
}


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    slot: int  # of the value; a union's tag is in the slot before
    type: str
    is_vector: bool
    default: Any  # None for anything but a scalar

    @property
    def is_scalar(self) -> bool:
        return self.default is not None


@cache
def fields(table: str) -> tuple[Field, ...]:
    result, slot = [], 0
    for text in TABLES[table].split():
        declaration, _, default = text.partition("=")
        name, _, written = declaration.partition(":")
        kind = written.strip("[]") or "i32"
        slot += kind in UNIONS
        is_vector = written.startswith("[")
        python_type = {"bool": bool, "f32": float}.get(kind, int)
        value = python_type(int(default or 0)) if kind in SCALARS and not is_vector else None
        result.append(Field(name, slot, kind, is_vector, value))
        slot += 1
    return tuple(result)


@cache
def defaults(table: str) -> dict[str, Any]:
    return {field.name: field.default for field in fields(table)}


class Record(dict[str, Any]):
    """The fields that one table holds. Indexing gives the default of an absent one: None unless it is a scalar.

    Strings are `str`, int32 vectors are tuples, other scalar vectors are arrays, and tables are records.
    """

    __slots__ = ("table",)

    def __init__(self, table: str, /, **values: Any) -> None:
        if values:
            self.update(values)
        self.table = table

    def __missing__(self, name: str) -> Any:
        return defaults(self.table)[name]

    def replace(self, /, **values: Any) -> "Record":
        copy = Record(self.table)
        copy.update(self, **values)
        return copy
