// The kernels of a weight's update. The CPU's cannot be borrowed: they have no master weights, and in a static
// program a fallback updates a copy on the host. Only Paddle's C++ interface passes a static program's scalars.
#define PADDLE_WITH_CUSTOM_KERNEL

#include <cmath>

#include "communicator.h"
#include "device.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/kernel_registry.h"

namespace emulated {

using phi::DenseTensor;
using phi::Scalar;
using phi::dtype::bfloat16;
using phi::dtype::float16;
using Optional = paddle::optional<DenseTensor>;
using Tensors = std::vector<const DenseTensor*>;

template <typename T>
T* Elements(const DenseTensor& tensor) {
  return reinterpret_cast<T*>(OnHost(tensor.data<T>()));
}

void Launch(const phi::CustomContext& context, std::function<void()> work) {
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch(work);
}

// A tensor's elements as floats. They are read from its master if it has one.
template <typename T>
struct Values {
  explicit Values(const DenseTensor& tensor, const Optional& of_master = paddle::none)
      : count(tensor.numel()),
        half(tensor.dtype() == phi::DataType::FLOAT32 ? nullptr : Elements<T>(tensor)),
        master(!half ? Elements<float>(tensor) : of_master ? Elements<float>(*of_master) : nullptr) {}

  float operator[](size_t at) const { return master ? master[at] : float(half[at]); }

  void Set(size_t at, float value) const {
    if (half) half[at] = T(value);
    if (master) master[at] = value;
  }

  size_t count;
  T* half;
  float* master;
};

template <typename T, typename Context>
void Sgd(const Context& context, const DenseTensor& weight, const DenseTensor& rate, const DenseTensor& gradient,
         const Optional& master, bool, DenseTensor*, DenseTensor*) {
  Launch(context, [values = Values<T>(weight, master), rate = Values<T>(rate), slope = Values<T>(gradient)] {
    for (size_t at = 0; at < values.count; ++at) values.Set(at, values[at] - rate[0] * slope[at]);
  });
}

bool IsOnHost(const DenseTensor& tensor) { return tensor.place().GetType() == phi::AllocationType::CPU; }

// Gives the stream a power of beta, and advances it. One that lies on the host is advanced at once.
template <typename T>
std::function<float()> TakePower(const DenseTensor& tensor, float beta) {
  auto take = [power = Values<T>(tensor), beta] {
    float before = power[0];
    power.Set(0, before * beta);
    return before;
  };
  if (IsOnHost(tensor)) return [before = take()] { return before; };
  return take;
}

template <typename T, typename Context>
void AdamW(const Context& context, const DenseTensor& weight, const DenseTensor& gradient, const DenseTensor& rate,
           const DenseTensor& moment1, const DenseTensor& moment2, const Optional&, const DenseTensor& beta1_power,
           const DenseTensor& beta2_power, const Optional& master, const Optional& skip, const Scalar& first,
           const Scalar& second, const Scalar& epsilon, float ratio, float decay, bool decays, bool, int64_t, bool,
           bool, bool, DenseTensor*, DenseTensor*, DenseTensor*, DenseTensor*, DenseTensor*, DenseTensor*,
           DenseTensor*) {
  // Real kernels too read `skip` on the host.
  if (skip && !IsOnHost(*skip)) context.Wait();
  if (skip && *Elements<bool>(*skip)) return;
  Values<T> values(weight, master), slope(gradient), mean(moment1), square(moment2);
  float beta1 = first.to<float>(), beta2 = second.to<float>();
  auto power1 = TakePower<T>(beta1_power, beta1), power2 = TakePower<T>(beta2_power, beta2);
  Launch(context, [=, rate = Values<T>(rate), epsilon = epsilon.to<float>()] {
    float step = rate[0] * ratio, correction1 = 1 - power1(), correction2 = 1 - power2();
    for (size_t at = 0; at < values.count; ++at) {
      mean.Set(at, beta1 * mean[at] + (1 - beta1) * slope[at]);
      square.Set(at, beta2 * square[at] + (1 - beta2) * slope[at] * slope[at]);
      float direction = mean[at] / correction1 / (std::sqrt(square[at] / correction2) + epsilon);
      values.Set(at, values[at] * (decays ? 1 - step * decay : 1) - step * direction);
    }
  });
}

template <typename T, typename Context>
void Unscale(const Context& context, const Tensors& gradients, const DenseTensor& scale, std::vector<DenseTensor*>,
             DenseTensor* found_inf) {
  bool* overflow = reinterpret_cast<bool*>(OnHost(context.template Alloc<bool>(found_inf)));
  Launch(context, [=] { *overflow = false; });
  for (const DenseTensor* gradient : gradients) {
    Launch(context, [=, values = Values<T>(*gradient), scale = Values<T>(scale)] {
      for (size_t at = 0; at < values.count; ++at) {
        *overflow |= !std::isfinite(values[at]);
        values.Set(at, values[at] / scale[0]);
      }
    });
  }
}

template <typename T, typename Context>
void UpdateScale(const Context& context, const Tensors& gradients, const DenseTensor& found_inf, const DenseTensor& scale,
                 const DenseTensor& good, const DenseTensor& bad, int good_enough, int bad_enough, float growth,
                 float shrinkage, const Scalar& stop, std::vector<DenseTensor*>, DenseTensor*, DenseTensor*,
                 DenseTensor*) {
  bool* overflow = Elements<bool>(found_inf);
  for (const DenseTensor* gradient : gradients) {
    Launch(context, [=, values = Values<T>(*gradient)] {
      for (size_t at = 0; *overflow && at < values.count; ++at) values.Set(at, 0);
    });
  }
  if (stop.to<bool>()) return;
  Launch(context, [=, scale = Elements<float>(scale), good = Elements<int>(good), bad = Elements<int>(bad)] {
    *good = *overflow ? 0 : *good + 1;
    *bad = *overflow ? *bad + 1 : 0;
    if (*good == good_enough) *scale *= growth, *good = 0;
    if (*bad == bad_enough) *scale = std::max(*scale * shrinkage, 1.f), *bad = 0;
  });
}

// Gradient merge clears its sums with it.
template <typename T, typename Context>
void SetAll(const Context& context, const DenseTensor& x, const DenseTensor& value, const phi::IntArray&,
            const phi::IntArray&, const phi::IntArray&, const std::vector<int64_t>& axes, const std::vector<int64_t>&,
            const std::vector<int64_t>&, DenseTensor* out) {
  if (!axes.empty() || !out->IsSharedWith(x)) Fail("only setting a whole tensor in place is emulated");
  Launch(context, [values = Values<T>(x), given = Values<T>(value)] {
    for (size_t at = 0; at < values.count; ++at) values.Set(at, given[at % given.count]);
  });
}

}  // namespace emulated

using phi::dtype::bfloat16;
using phi::dtype::float16;

PD_REGISTER_PLUGIN_KERNEL(sgd, mlu, ALL_LAYOUT, emulated::Sgd, float, float16, bfloat16) {}
PD_REGISTER_PLUGIN_KERNEL(adamw, mlu, ALL_LAYOUT, emulated::AdamW, float, float16, bfloat16) {
  for (int input : {6, 7, 9}) kernel->InputAt(input).SetBackend(phi::Backend::ALL_BACKEND);
  for (int output : {4, 5}) kernel->OutputAt(output).SetBackend(phi::Backend::UNDEFINED);
}
PD_REGISTER_PLUGIN_KERNEL(check_finite_and_unscale, mlu, ALL_LAYOUT, emulated::Unscale, float, float16) {
  kernel->OutputAt(1).SetDataType(phi::DataType::BOOL);
}
PD_REGISTER_PLUGIN_KERNEL(update_loss_scaling, mlu, ALL_LAYOUT, emulated::UpdateScale, float, float16) {}
PD_REGISTER_PLUGIN_KERNEL(set_value_with_tensor, mlu, ALL_LAYOUT, emulated::SetAll, float, float16, bfloat16) {}
