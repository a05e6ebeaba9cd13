// Random kernels that draw from the card's generator, those that Paddle calls with no fallback, and the
// half-precision and fused ones that the CPU lacks. Paddle runs every other operator on the CPU.
#include <algorithm>
#include <random>
#include <vector>

#include "communicator.h"
#include "device.h"
#include "paddle/phi/capi/all.h"

namespace emulated {

std::pair<uint64_t, uint64_t> TakeSeedAndOffset(void* context);

namespace capi = phi::capi;

template <typename T, typename Distribution>
void Fill(const capi::DeviceContext& context, capi::DenseTensor* out, std::mt19937_64 engine,
          Distribution distribution) {
  size_t count = out->numel();
  T* values = reinterpret_cast<T*>(OnHost(context.Alloc<T>(out)));
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=]() mutable {
    for (size_t at = 0; at < count; ++at) values[at] = distribution(engine);
  });
}

// Advances the generator's engine, as most plugins' kernels do.
template <typename T>
void Uniform(const capi::DeviceContext& context, const capi::IntArray&, PD_DataType, const capi::Scalar& low,
             const capi::Scalar& high, int seed, capi::DenseTensor* out) {
  Fill<T>(context, out, std::mt19937_64(seed ? seed : context.random()),
          std::uniform_real_distribution<T>(low.to<T>(), high.to<T>()));
}

// Advances the generator's offset, as CUDA's kernels do.
template <typename T>
void Gaussian(const capi::DeviceContext& context, const capi::IntArray&, float mean, float deviation, int seed,
              PD_DataType, capi::DenseTensor* out) {
  auto [key, offset] = seed ? std::pair<uint64_t, uint64_t>(seed, 0) : TakeSeedAndOffset(context.raw_data());
  std::seed_seq counter{key, key >> 32, offset};
  Fill<T>(context, out, std::mt19937_64(counter), std::normal_distribution<T>(mean, deviation));
}

template <typename T>
void Full(const capi::DeviceContext& context, const capi::IntArray& shape, const capi::Scalar& value, PD_DataType,
          capi::DenseTensor* out) {
  out->Resize(shape.GetData());
  Fill<T>(context, out, std::mt19937_64(), [constant = T(value.to<double>())](auto&) { return constant; });
}

// What multiplies the elements that dropout keeps.
float KeptShare(const capi::Scalar& rate, bool is_test, const std::string& mode) {
  float kept = 1 - rate.to<float>();
  if (mode == "upscale_in_train") return is_test || !kept ? 1 : 1 / kept;
  return is_test ? kept : 1;
}

template <typename T>
void Dropout(const capi::DeviceContext& context, const capi::DenseTensor& x,
             const paddle::optional<capi::DenseTensor>&, const capi::Scalar& rate, bool is_test,
             const std::string& mode, int seed, bool fix_seed, capi::DenseTensor* out, capi::DenseTensor* mask) {
  size_t count = out->numel();
  T* results = reinterpret_cast<T*>(OnHost(context.Alloc<T>(out)));
  char* keeps = is_test ? nullptr : OnHost(context.Alloc<uint8_t>(mask));
  if (!count) return;
  T* values = reinterpret_cast<T*>(OnHost(x.data<T>()));
  std::mt19937_64 engine(fix_seed || is_test ? seed : context.random());
  std::bernoulli_distribution drops(rate.to<float>());
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, factor = KeptShare(rate, is_test, mode)]() mutable {
    for (size_t at = 0; at < count; ++at) {
      results[at] = is_test || (keeps[at] = !drops(engine)) ? values[at] * factor : 0;
    }
  });
}

template <typename T>
void DropoutGrad(const capi::DeviceContext& context, const capi::DenseTensor& mask, const capi::DenseTensor& gradient,
                 const capi::Scalar& rate, bool is_test, const std::string& mode, capi::DenseTensor* out) {
  size_t count = out->numel();
  T* results = reinterpret_cast<T*>(OnHost(context.Alloc<T>(out)));
  if (!count) return;
  T* values = reinterpret_cast<T*>(OnHost(gradient.data<T>()));
  char* keeps = is_test ? nullptr : OnHost(mask.data<uint8_t>());
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, factor = KeptShare(rate, is_test, mode)] {
    for (size_t at = 0; at < count; ++at) results[at] = is_test || keeps[at] ? values[at] * factor : 0;
  });
}

// Where the element `at` of a result of `shape` lies in an operand that is broadcast to it.
size_t Broadcast(size_t at, const std::vector<int64_t>& shape, const std::vector<int64_t>& operand) {
  size_t position = 0, stride = 1;
  for (auto size = shape.rbegin(), own = operand.rbegin(); own != operand.rend(); ++size, ++own) {
    position += at % *size % *own * stride;
    at /= *size;
    stride *= *own;
  }
  return position;
}

// Gives a tensor's elements as floats, to work on a stream.
class Floats {
 public:
  explicit Floats(const capi::DenseTensor& tensor) : dtype_(tensor.dtype()) {
    if (!tensor.numel()) return;
    bytes_ = dtype_ == PD_DataType::FLOAT16    ? OnHost(tensor.data<phi::dtype::float16>())
             : dtype_ == PD_DataType::BFLOAT16 ? OnHost(tensor.data<phi::dtype::bfloat16>())
                                               : OnHost(tensor.data<float>());
  }

  float operator[](size_t at) const {
    if (dtype_ == PD_DataType::FLOAT16) return float(reinterpret_cast<phi::dtype::float16*>(bytes_)[at]);
    if (dtype_ == PD_DataType::BFLOAT16) return float(reinterpret_cast<phi::dtype::bfloat16*>(bytes_)[at]);
    return reinterpret_cast<float*>(bytes_)[at];
  }

 private:
  PD_DataType dtype_;
  char* bytes_ = nullptr;
};

using Sums = std::vector<float>;

// As on a real card, `add_up` works in float and the result is rounded once. `out` may be unwanted.
template <typename T>
void Sum(const capi::DeviceContext& context, capi::DenseTensor* out, std::function<void(Sums&)> add_up) {
  if (!out) return;
  T* results = reinterpret_cast<T*>(OnHost(context.Alloc<T>(out)));
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, count = out->numel()] {
    Sums sums(count);
    add_up(sums);
    for (int64_t at = 0; at < count; ++at) results[at] = T(sums[at]);
  });
}

template <typename T, typename Operation>
void Pairwise(const capi::DeviceContext& context, const capi::DenseTensor& x, const capi::DenseTensor& y,
              capi::DenseTensor* out, Operation operation) {
  Sum<T>(context, out,
         [=, left = Floats(x), right = Floats(y), shape = out->dims(), left_shape = x.dims(),
          right_shape = y.dims()](Sums& sums) {
           for (size_t at = 0; at < sums.size(); ++at) {
             sums[at] = operation(left[Broadcast(at, shape, left_shape)], right[Broadcast(at, shape, right_shape)]);
           }
         });
}

// A float32 master gradient is given half-precision terms.
template <typename T>
void Add(const capi::DeviceContext& context, const capi::DenseTensor& x, const capi::DenseTensor& y,
         capi::DenseTensor* out) {
  Pairwise<T>(context, x, y, out, std::plus<float>());
}

template <typename T>
void Multiply(const capi::DeviceContext& context, const capi::DenseTensor& x, const capi::DenseTensor& y,
              capi::DenseTensor* out) {
  Pairwise<T>(context, x, y, out, std::multiplies<float>());
}

template <typename T>
void AddGrad(const capi::DeviceContext& context, const capi::DenseTensor&, const capi::DenseTensor&,
             const capi::DenseTensor& gradient, int, capi::DenseTensor* of_x, capi::DenseTensor* of_y) {
  for (capi::DenseTensor* out : {of_x, of_y}) {
    if (!out) continue;
    Sum<T>(context, out,
           [parts = Floats(gradient), count = gradient.numel(), shape = gradient.dims(), own = out->dims()](Sums& sums) {
             for (int64_t at = 0; at < count; ++at) sums[Broadcast(at, shape, own)] += parts[at];
           });
  }
}

template <typename T>
void Contiguous(const capi::DeviceContext& context, const capi::DenseTensor& x, capi::DenseTensor* out) {
  std::vector<int64_t> shape = x.dims(), packed(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) packed[axis - 1] = packed[axis] * shape[axis];
  size_t count = out->numel();
  T* values = reinterpret_cast<T*>(OnHost(context.Alloc<T>(out)));
  if (!count) return;
  T* source = reinterpret_cast<T*>(OnHost(x.data<T>()));
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, strides = x.strides()] {
    for (size_t at = 0; at < count; ++at) {
      size_t position = 0;
      for (size_t axis = 0; axis < shape.size(); ++axis) position += at / packed[axis] % shape[axis] * strides[axis];
      values[at] = source[position];
    }
  });
}

// An all_gather into a list ends with it, and so does a fused broadcast or all_reduce. The fallback would not
// wait for the collective's stream, and leaves the parts on the host.
template <typename T>
void Split(const capi::DeviceContext& context, const capi::DenseTensor& x, const capi::IntArray&,
           const capi::Scalar& axis, std::vector<capi::DenseTensor*> outs) {
  std::vector<int64_t> shape = x.dims();
  size_t rows = 1, skipped = 0, first = (axis.to<int>() + shape.size()) % shape.size();
  for (size_t outer = 0; outer < first; ++outer) rows *= shape[outer];
  for (capi::DenseTensor* out : outs) {
    T* values = reinterpret_cast<T*>(OnHost(context.Alloc<T>(out)));
    if (!out->numel()) continue;
    T* source = reinterpret_cast<T*>(OnHost(x.data<T>())) + skipped;
    size_t width = out->numel() / rows, whole = x.numel() / rows;
    Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=] {
      for (size_t row = 0; row < rows; ++row) std::copy_n(source + row * whole, width, values + row * width);
    });
    skipped += width;
  }
}

template <typename T>
void SplitWithNum(const capi::DeviceContext& context, const capi::DenseTensor& x, int, const capi::Scalar& axis,
                  std::vector<capi::DenseTensor*> outs) {
  Split<T>(context, x, capi::IntArray(nullptr), axis, outs);
}

// Its fallback leaves the result on the host, where Paddle then adds a tied head's gradient to it.
template <typename T>
void EmbeddingGrad(const capi::DeviceContext& context, const capi::DenseTensor& ids, const capi::DenseTensor& table,
                   const capi::DenseTensor& gradient, int64_t padding, capi::DenseTensor* out) {
  auto* id = reinterpret_cast<int64_t*>(OnHost(ids.data<int64_t>()));
  Sum<T>(context, out, [=, parts = Floats(gradient), rows = ids.numel(), width = table.dims().back()](Sums& sums) {
    for (int64_t at = 0; at < rows * width; ++at) {
      if (id[at / width] != padding) sums[id[at / width] * width + at % width] += parts[at];
    }
  });
}

// A static program runs an operator where its input lies, so after the fallback's cast a product would too.
template <typename T>
void Cast(const capi::DeviceContext& context, const capi::DenseTensor& x, PD_DataType dtype, capi::DenseTensor* out) {
  auto copy = [values = Floats(x)](Sums& sums) {
    for (size_t at = 0; at < sums.size(); ++at) sums[at] = values[at];
  };
  if (dtype == PD_DataType::FLOAT16) return Sum<phi::dtype::float16>(context, out, copy);
  if (dtype == PD_DataType::BFLOAT16) return Sum<phi::dtype::bfloat16>(context, out, copy);
  if (dtype == PD_DataType::FLOAT32) return Sum<float>(context, out, copy);
  if (dtype == PD_DataType::FLOAT64) return Sum<double>(context, out, copy);
  if (dtype == PD_DataType::INT64) return Sum<int64_t>(context, out, copy);
  if (dtype == PD_DataType::INT32) return Sum<int>(context, out, copy);
  if (dtype == PD_DataType::BOOL) return Sum<bool>(context, out, copy);
  Fail("this cast is not emulated");
}

// A static program's copy has no fallback.
template <typename T>
void Assign(const capi::DeviceContext& context, const paddle::optional<capi::DenseTensor>& x, capi::DenseTensor* out) {
  Cast<T>(context, *x, x->dtype(), out);
}

template <typename T>
void SquaredNorm(const capi::DeviceContext& context, const capi::DenseTensor& x, capi::DenseTensor* out) {
  Sum<T>(context, out, [values = Floats(x), count = x.numel()](Sums& sums) {
    for (int64_t at = 0; at < count; ++at) sums[0] += values[at] * values[at];
  });
}

// The terms of a matrix product, by their places in x, y and the result. y is one matrix, or as many as x.
struct Terms {
  Terms(const capi::DenseTensor& x, const capi::DenseTensor& y, bool transpose_x, bool transpose_y)
      : transpose_x(transpose_x), transpose_y(transpose_y), x_size(x.numel()), y_size(y.numel()) {
    std::vector<int64_t> left = x.dims(), right = y.dims();
    if (left.size() < 2 || right.size() < 2) Fail("a product with a vector is not emulated");
    rows = left.rbegin()[!transpose_x], depth = left.rbegin()[transpose_x], columns = right.rbegin()[transpose_y];
  }

  void Each(const std::function<void(size_t, size_t, size_t)>& visit) const {
    for (size_t at = 0; x_size && at < x_size / depth * columns; ++at) {
      size_t matrix = at / columns / rows, row = at / columns % rows, column = at % columns;
      for (size_t k = 0; k < depth; ++k) {
        visit(matrix * rows * depth + (transpose_x ? k * rows + row : row * depth + k),
              matrix * depth * columns % y_size + (transpose_y ? column * depth + k : k * columns + column), at);
      }
    }
  }

  bool transpose_x, transpose_y;
  size_t x_size, y_size, rows, depth, columns;
};

template <typename T>
void Matmul(const capi::DeviceContext& context, const capi::DenseTensor& x, const capi::DenseTensor& y,
            bool transpose_x, bool transpose_y, capi::DenseTensor* out) {
  Sum<T>(context, out, [terms = Terms(x, y, transpose_x, transpose_y), x = Floats(x), y = Floats(y)](Sums& sums) {
    terms.Each([&](size_t left, size_t right, size_t at) { sums[at] += x[left] * y[right]; });
  });
}

template <typename T>
void MatmulGrad(const capi::DeviceContext& context, const capi::DenseTensor& x, const capi::DenseTensor& y,
                const capi::DenseTensor& gradient, bool transpose_x, bool transpose_y, capi::DenseTensor* of_x,
                capi::DenseTensor* of_y) {
  Terms terms(x, y, transpose_x, transpose_y);
  Sum<T>(context, of_x, [terms, y = Floats(y), parts = Floats(gradient)](Sums& sums) {
    terms.Each([&](size_t left, size_t right, size_t at) { sums[left] += parts[at] * y[right]; });
  });
  Sum<T>(context, of_y, [terms, x = Floats(x), parts = Floats(gradient)](Sums& sums) {
    terms.Each([&](size_t left, size_t right, size_t at) { sums[right] += x[left] * parts[at]; });
  });
}

template <typename T>
void FusedLinear(const capi::DeviceContext& context, const capi::DenseTensor& x, const capi::DenseTensor& y,
                 const capi::DenseTensor& bias, bool transpose_x, bool transpose_y, const std::string&,
                 capi::DenseTensor* out, capi::DenseTensor*) {
  Matmul<T>(context, x, y, transpose_x, transpose_y, out);
  Add<T>(context, *out, bias, out);
}

// Like CUDA's, it finds the bias's gradient only along with the weight's.
template <typename T>
void FusedLinearGrad(const capi::DeviceContext& context, const capi::DenseTensor& x, const capi::DenseTensor& y,
                     const paddle::optional<capi::DenseTensor>&, const capi::DenseTensor& gradient, bool transpose_x,
                     bool transpose_y, const std::string&, capi::DenseTensor* of_x, capi::DenseTensor* of_y,
                     capi::DenseTensor* of_bias) {
  MatmulGrad<T>(context, x, y, gradient, transpose_x, transpose_y, of_x, of_y);
  if (of_y) AddGrad<T>(context, x, y, gradient, -1, nullptr, of_bias);
}

}  // namespace emulated

using phi::dtype::bfloat16;
using phi::dtype::float16;

PD_BUILD_PHI_KERNEL(contiguous, mlu, ALL_LAYOUT, emulated::Contiguous, float, float16, bfloat16, int64_t, bool) {}
PD_BUILD_PHI_KERNEL(dropout, mlu, ALL_LAYOUT, emulated::Dropout, float) {}
PD_BUILD_PHI_KERNEL(dropout_grad, mlu, ALL_LAYOUT, emulated::DropoutGrad, float) {}
PD_BUILD_PHI_KERNEL(split, mlu, ALL_LAYOUT, emulated::Split, float, float16, bfloat16) {}
PD_BUILD_PHI_KERNEL(split_with_num, mlu, ALL_LAYOUT, emulated::SplitWithNum, float, float16, bfloat16, int, int64_t,
                    uint8_t) {}
PD_BUILD_PHI_KERNEL(embedding_grad, mlu, ALL_LAYOUT, emulated::EmbeddingGrad, float, float16, bfloat16) {}
PD_BUILD_PHI_KERNEL(cast, mlu, ALL_LAYOUT, emulated::Cast, float, float16, bfloat16) {}
PD_BUILD_PHI_KERNEL(assign_raw, mlu, ALL_LAYOUT, emulated::Assign, float, float16, bfloat16) {}
PD_BUILD_PHI_KERNEL(squared_l2_norm, mlu, ALL_LAYOUT, emulated::SquaredNorm, float16, bfloat16) {}
PD_BUILD_PHI_KERNEL(matmul, mlu, ALL_LAYOUT, emulated::Matmul, float16, bfloat16) {}
PD_BUILD_PHI_KERNEL(matmul_grad, mlu, ALL_LAYOUT, emulated::MatmulGrad, float16, bfloat16) {}
PD_BUILD_PHI_KERNEL(fused_gemm_epilogue, mlu, ALL_LAYOUT, emulated::FusedLinear, float, float16) {}
PD_BUILD_PHI_KERNEL(fused_gemm_epilogue_grad, mlu, ALL_LAYOUT, emulated::FusedLinearGrad, float, float16) {}
PD_BUILD_PHI_KERNEL(full, mlu, ALL_LAYOUT, emulated::Full, float, float16, bfloat16, int) {}
PD_BUILD_PHI_KERNEL(add, mlu, ALL_LAYOUT, emulated::Add, float, float16, bfloat16) {}
PD_BUILD_PHI_KERNEL(multiply, mlu, ALL_LAYOUT, emulated::Multiply, float16) {}
PD_BUILD_PHI_KERNEL(add_grad, mlu, ALL_LAYOUT, emulated::AddGrad, float16, bfloat16) {}
PD_BUILD_PHI_KERNEL(uniform, mlu, ALL_LAYOUT, emulated::Uniform, float) {}
PD_BUILD_PHI_KERNEL(gaussian, mlu, ALL_LAYOUT, emulated::Gaussian, float) {}
