// Dropout, which advances the engine of the device's generator.
#include <random>

#include "device.h"
#include "paddle/phi/capi/all.h"

namespace emulated {

namespace capi = phi::capi;

// What multiplies the elements that dropout keeps.
float KeptScale(const capi::Scalar& rate, bool is_test, const std::string& mode) {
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
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, factor = KeptScale(rate, is_test, mode)]() mutable {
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
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, factor = KeptScale(rate, is_test, mode)] {
    for (size_t at = 0; at < count; ++at) results[at] = is_test || keeps[at] ? values[at] * factor : 0;
  });
}

}  // namespace emulated

PD_BUILD_PHI_KERNEL(dropout, mlu, ALL_LAYOUT, emulated::Dropout, float) {}
PD_BUILD_PHI_KERNEL(dropout_grad, mlu, ALL_LAYOUT, emulated::DropoutGrad, float) {}
