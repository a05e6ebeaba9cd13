// Kernels that do what the CPU has no kernel for.
#define PADDLE_WITH_CUSTOM_KERNEL

#include "device.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/kernel_registry.h"

namespace emulated {

using phi::DenseTensor;

// Runs the device's kernel for the dtype of `x`.
template <typename... Arguments>
void Run(const char* name, const phi::CustomContext& context, const DenseTensor& x, const DenseTensor& y,
         Arguments... arguments) {
  phi::KernelKey key(context.GetPlace(), phi::DataLayout::ALL_LAYOUT, x.dtype());
  using Signature = void (*)(const phi::DeviceContext&, const DenseTensor&, const DenseTensor&, Arguments...);
  phi::KernelFactory::Instance().SelectKernel(name, key).GetVariadicKernelFn<Signature>()(context, x, y, arguments...);
}

template <typename T, typename Context>
void FusedLinear(const Context& context, const DenseTensor& x, const DenseTensor& y, const DenseTensor& bias,
                 bool transpose_x, bool transpose_y, const std::string&, DenseTensor* out, DenseTensor*) {
  Run("matmul", context, x, y, transpose_x, transpose_y, out);
  Run("add", context, *out, bias, out);
}

// Like CUDA's, it finds the bias's gradient only along with the weight's.
template <typename T, typename Context>
void FusedLinearGrad(const Context& context, const DenseTensor& x, const DenseTensor& y,
                     const paddle::optional<DenseTensor>&, const DenseTensor& gradient, bool transpose_x,
                     bool transpose_y, const std::string&, DenseTensor* of_x, DenseTensor* of_y, DenseTensor* of_bias) {
  Run<const DenseTensor&>("matmul_grad", context, x, y, gradient, transpose_x, transpose_y, of_x, of_y);
  if (!of_y || !of_bias) return;
  DenseTensor* unwanted = nullptr;
  Run<const DenseTensor&>("add_grad", context, gradient, *of_bias, gradient, -1, unwanted, of_bias);
}

// A class outside the range gives a row of zeros. Paddle's tensor-parallel cross entropy relies on that.
template <typename T, typename Context>
void OneHot(const Context& context, const DenseTensor& x, const phi::Scalar& classes, DenseTensor* out) {
  auto* rows = reinterpret_cast<float*>(OnHost(context.template Alloc<float>(out)));
  auto* ids = reinterpret_cast<T*>(OnHost(x.data<T>()));
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, count = out->numel(), width = classes.to<int>()] {
    for (int64_t at = 0; at < count; ++at) rows[at] = ids[at / width] == at % width;
  });
}

}  // namespace emulated

using phi::dtype::float16;

PD_REGISTER_PLUGIN_KERNEL(fused_gemm_epilogue, mlu, ALL_LAYOUT, emulated::FusedLinear, float, float16) {}
PD_REGISTER_PLUGIN_KERNEL(fused_gemm_epilogue_grad, mlu, ALL_LAYOUT, emulated::FusedLinearGrad, float, float16) {}
PD_REGISTER_PLUGIN_KERNEL(one_hot, mlu, ALL_LAYOUT, emulated::OneHot, int, int64_t) {
  kernel->OutputAt(0).SetDataType(phi::DataType::FLOAT32);
}
