// The operators that the MLU borrows from the CPU: those of a transformer's training step.
#include "borrowed.h"
#include "device.h"
#include "paddle/phi/core/custom_kernel.h"
#include "paddle/phi/kernels/abs_kernel.h"
#include "paddle/phi/kernels/activation_grad_kernel.h"
#include "paddle/phi/kernels/activation_kernel.h"
#include "paddle/phi/kernels/add_n_kernel.h"
#include "paddle/phi/kernels/arange_kernel.h"
#include "paddle/phi/kernels/arg_min_max_kernel.h"
#include "paddle/phi/kernels/assign_kernel.h"
#include "paddle/phi/kernels/bitwise_kernel.h"
#include "paddle/phi/kernels/cast_kernel.h"
#include "paddle/phi/kernels/clip_grad_kernel.h"
#include "paddle/phi/kernels/clip_kernel.h"
#include "paddle/phi/kernels/compare_kernel.h"
#include "paddle/phi/kernels/concat_grad_kernel.h"
#include "paddle/phi/kernels/concat_kernel.h"
#include "paddle/phi/kernels/contiguous_kernel.h"
#include "paddle/phi/kernels/cross_entropy_grad_kernel.h"
#include "paddle/phi/kernels/cross_entropy_kernel.h"
#include "paddle/phi/kernels/cum_kernel.h"
#include "paddle/phi/kernels/elementwise_add_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_add_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_divide_kernel.h"
#include "paddle/phi/kernels/elementwise_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_multiply_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_grad_kernel.h"
#include "paddle/phi/kernels/elementwise_subtract_kernel.h"
#include "paddle/phi/kernels/embedding_grad_kernel.h"
#include "paddle/phi/kernels/embedding_kernel.h"
#include "paddle/phi/kernels/expand_grad_kernel.h"
#include "paddle/phi/kernels/expand_kernel.h"
#include "paddle/phi/kernels/fill_kernel.h"
#include "paddle/phi/kernels/full_kernel.h"
#include "paddle/phi/kernels/gather_kernel.h"
#include "paddle/phi/kernels/gelu_grad_kernel.h"
#include "paddle/phi/kernels/gelu_kernel.h"
#include "paddle/phi/kernels/isfinite_kernel.h"
#include "paddle/phi/kernels/layer_norm_grad_kernel.h"
#include "paddle/phi/kernels/layer_norm_kernel.h"
#include "paddle/phi/kernels/logical_kernel.h"
#include "paddle/phi/kernels/matmul_grad_kernel.h"
#include "paddle/phi/kernels/matmul_kernel.h"
#include "paddle/phi/kernels/mean_all_grad_kernel.h"
#include "paddle/phi/kernels/mean_all_kernel.h"
#include "paddle/phi/kernels/norm_kernel.h"
#include "paddle/phi/kernels/p_norm_grad_kernel.h"
#include "paddle/phi/kernels/p_norm_kernel.h"
#include "paddle/phi/kernels/pad_kernel.h"
#include "paddle/phi/kernels/reduce_all_kernel.h"
#include "paddle/phi/kernels/reduce_any_kernel.h"
#include "paddle/phi/kernels/reduce_max_kernel.h"
#include "paddle/phi/kernels/reduce_mean_grad_kernel.h"
#include "paddle/phi/kernels/reduce_mean_kernel.h"
#include "paddle/phi/kernels/reduce_min_kernel.h"
#include "paddle/phi/kernels/reduce_sum_grad_kernel.h"
#include "paddle/phi/kernels/reduce_sum_kernel.h"
#include "paddle/phi/kernels/scale_kernel.h"
#include "paddle/phi/kernels/slice_grad_kernel.h"
#include "paddle/phi/kernels/slice_kernel.h"
#include "paddle/phi/kernels/softmax_grad_kernel.h"
#include "paddle/phi/kernels/softmax_kernel.h"
#include "paddle/phi/kernels/split_kernel.h"
#include "paddle/phi/kernels/squared_l2_norm_kernel.h"
#include "paddle/phi/kernels/squeeze_grad_kernel.h"
#include "paddle/phi/kernels/squeeze_kernel.h"
#include "paddle/phi/kernels/stack_grad_kernel.h"
#include "paddle/phi/kernels/stack_kernel.h"
#include "paddle/phi/kernels/strided_copy_kernel.h"
#include "paddle/phi/kernels/swiglu_grad_kernel.h"
#include "paddle/phi/kernels/swiglu_kernel.h"
#include "paddle/phi/kernels/tile_kernel.h"
#include "paddle/phi/kernels/transpose_grad_kernel.h"
#include "paddle/phi/kernels/transpose_kernel.h"
#include "paddle/phi/kernels/tril_triu_grad_kernel.h"
#include "paddle/phi/kernels/tril_triu_kernel.h"
#include "paddle/phi/kernels/unsqueeze_grad_kernel.h"
#include "paddle/phi/kernels/unsqueeze_kernel.h"
#include "paddle/phi/kernels/where_grad_kernel.h"
#include "paddle/phi/kernels/where_kernel.h"

// The function gives only the signature. The code is what Paddle has registered under the name for the CPU.
#define BORROW(job, name, ...) \
  Entries<__LINE__, decltype(__VA_ARGS__)>::RegisterAll(#name, job, std::make_index_sequence<std::size(kDtypes)>())
#define COMPUTES(name, function) BORROW(Job::kComputes, name, phi::function##Kernel<float, phi::CPUContext>)
#define MOVES(name, function) BORROW(Job::kMoves, name, phi::function##Kernel<float, phi::CPUContext>)
#define MOVES_ANY(name, function) BORROW(Job::kMoves, name, phi::function##Kernel<phi::CPUContext>)

namespace emulated {
namespace {

// Paddle has no working fallback for these, or none in half precision.
void BorrowEssentials() {
  MOVES_ANY(assign_raw, AssignRaw);
  MOVES(cast, Cast);
  MOVES(contiguous, Contiguous);
  MOVES(full, Full);
  MOVES(split, Split);
  MOVES(split_with_num, SplitWithNum);
  COMPUTES(add, Add);
  COMPUTES(add_grad, AddGrad);
  COMPUTES(embedding_grad, EmbeddingGrad);
  COMPUTES(matmul, Matmul);
  COMPUTES(matmul_grad, MatmulGrad);
  COMPUTES(multiply, Multiply);
  COMPUTES(squared_l2_norm, SquaredL2Norm);
}

void BorrowMoves() {
  MOVES_ANY(assign, Assign);
  MOVES(concat, Concat);
  MOVES(concat_grad, ConcatGrad);
  MOVES(embedding, Embedding);
  MOVES(expand, Expand);
  MOVES(fill, Fill);
  MOVES(full_like, FullLike);
  MOVES(gather, Gather);
  MOVES(pad, Pad);
  MOVES(slice, Slice);
  MOVES(slice_grad, SliceGrad);
  MOVES(squeeze, Squeeze);
  MOVES(squeeze_grad, SqueezeGrad);
  MOVES(stack, Stack);
  MOVES(stack_grad, StackGrad);
  MOVES(strided_copy, StridedCopy);
  MOVES(tile, Tile);
  MOVES(transpose, Transpose);
  MOVES(transpose_grad, TransposeGrad);
  MOVES(tril, Tril);
  MOVES(tril_grad, TrilGrad);
  MOVES(triu, Triu);
  MOVES(unsqueeze, Unsqueeze);
  MOVES(unsqueeze_grad, UnsqueezeGrad);
  MOVES(where, Where);
  MOVES(where_grad, WhereGrad);
}

void BorrowArithmetic() {
  COMPUTES(abs, Abs);
  COMPUTES(add_n, AddN);
  COMPUTES(arange, Arange);
  COMPUTES(arange_tensor, ArangeTensor);
  COMPUTES(clip, Clip);
  COMPUTES(clip_grad, ClipGrad);
  COMPUTES(cos, Cos);
#if __has_include("paddle/phi/kernels/linear_v2_kernel.h")  // Paddle 3.3
  COMPUTES(div_scale, DivScale);
#endif
  COMPUTES(divide, Divide);
  COMPUTES(divide_grad, DivideGrad);
  COMPUTES(elementwise_pow, ElementwisePow);
  COMPUTES(exp, Exp);
  COMPUTES(exp_grad, ExpGrad);
  COMPUTES(log, Log);
  COMPUTES(log_grad, LogGrad);
  COMPUTES(maximum, Maximum);
  COMPUTES(maximum_grad, MaximumGrad);
  COMPUTES(minimum, Minimum);
  COMPUTES(multiply_grad, MultiplyGrad);
  COMPUTES(pow, Pow);
  COMPUTES(pow_grad, PowGrad);
  COMPUTES(rsqrt, Rsqrt);
  COMPUTES(rsqrt_grad, RsqrtGrad);
  COMPUTES(scale, Scale);
  COMPUTES(sin, Sin);
  COMPUTES(sqrt, Sqrt);
  COMPUTES(square, Square);
  COMPUTES(square_grad, SquareGrad);
  COMPUTES(subtract, Subtract);
  COMPUTES(subtract_grad, SubtractGrad);
  for (auto& [key, kernel] : phi::CustomKernelMap::Instance().Kernels()["arange_tensor"]) {
    for (int bound : {0, 1, 2}) kernel.InputAt(bound).SetBackend(phi::Backend::ALL_BACKEND);
  }
}

void BorrowComparisons() {
  COMPUTES(bitwise_and, BitwiseAnd);
  COMPUTES(bitwise_or, BitwiseOr);
  COMPUTES(equal, Equal);
  COMPUTES(greater_equal, GreaterEqual);
  COMPUTES(greater_than, GreaterThan);
  COMPUTES(isfinite, Isfinite);
  COMPUTES(less_equal, LessEqual);
  COMPUTES(less_than, LessThan);
  COMPUTES(logical_and, LogicalAnd);
  COMPUTES(logical_not, LogicalNot);
  COMPUTES(logical_or, LogicalOr);
  COMPUTES(not_equal, NotEqual);
}

void BorrowReductions() {
  COMPUTES(all, All);
  COMPUTES(any, Any);
  COMPUTES(argmax, ArgMax);
  COMPUTES(cumsum, Cumsum);
  COMPUTES(expand_grad, ExpandGrad);
  COMPUTES(max, Max);
  COMPUTES(mean, Mean);
  COMPUTES(mean_grad, ReduceMeanGrad);
  COMPUTES(mean_all, MeanAll);
  COMPUTES(mean_all_grad, MeanAllGrad);
  COMPUTES(min, Min);
  COMPUTES(norm, Norm);
  COMPUTES(p_norm, PNorm);
  COMPUTES(p_norm_grad, PNormGrad);
  COMPUTES(sum, Sum);
  COMPUTES(sum_grad, ReduceSumGrad);
}

void BorrowLayers() {
  COMPUTES(cross_entropy_with_softmax, CrossEntropyWithSoftmax);
  COMPUTES(cross_entropy_with_softmax_grad, CrossEntropyWithSoftmaxGrad);
  COMPUTES(gelu, Gelu);
  COMPUTES(gelu_grad, GeluGrad);
  COMPUTES(layer_norm, LayerNorm);
  COMPUTES(layer_norm_grad, LayerNormGrad);
  COMPUTES(relu, Relu);
  COMPUTES(relu_grad, ReluGrad);
  COMPUTES(silu, Silu);
  COMPUTES(silu_grad, SiluGrad);
  COMPUTES(softmax, Softmax);
  COMPUTES(softmax_grad, SoftmaxGrad);
  COMPUTES(swiglu, SwiGLU);
  COMPUTES(swiglu_grad, SwiGLUGrad);
  COMPUTES(tanh, Tanh);
  COMPUTES(tanh_grad, TanhGrad);
}

const bool registered = [] {
  BorrowEssentials();
  // As with a young plugin, most operators then fall back to the CPU. The switch is read once, on import.
  if (Follows("FEW_KERNELS", false)) return true;
  BorrowMoves();
  BorrowArithmetic();
  BorrowComparisons();
  BorrowReductions();
  BorrowLayers();
  return true;
}();

}  // namespace
}  // namespace emulated
