// Random kernels, through Paddle's C++ interface, which alone gives them a static program's shapes.
#define PADDLE_WITH_CUSTOM_KERNEL

#include <map>
#include <random>
#include <vector>

#include "device.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/generator.h"
#include "paddle/phi/core/kernel_registry.h"

namespace emulated {

// For `gaussian` and `multinomial`. A real MLU takes a seed from Paddle's generator at every call, but only
// the first in a process seeds the generator on the device, which nothing can read or set afterwards.
std::pair<uint64_t, uint64_t> TakeSeedAndOffset(const phi::DeviceContext& context) {
  if (!Follows("HIDDEN_GENERATOR", true)) return context.GetGenerator()->IncrementOffset(4);
  static std::mutex mutex;
  static std::map<int, std::pair<uint64_t, uint64_t>> by_device;
  std::lock_guard<std::mutex> lock(mutex);
  uint64_t new_seed = context.GetGenerator()->Random64();
  auto& [seed, offset] = by_device.try_emplace(context.GetPlace().GetDeviceId(), new_seed, 0).first->second;
  return {seed, offset++};
}

template <typename T, typename Distribution>
void Draw(const phi::CustomContext& context, const phi::IntArray& shape, phi::DenseTensor* out,
          std::mt19937_64 engine, Distribution distribution) {
  out->Resize(common::make_ddim(shape.GetData()));
  T* values = reinterpret_cast<T*>(OnHost(context.Alloc<T>(out)));
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, count = out->numel()]() mutable {
    for (int64_t at = 0; at < count; ++at) values[at] = distribution(engine);
  });
}

// Advances the generator's engine, as most plugins' kernels do.
template <typename T, typename Context>
void Uniform(const Context& context, const phi::IntArray& shape, phi::DataType, const phi::Scalar& low,
             const phi::Scalar& high, int seed, phi::DenseTensor* out) {
  Draw<T>(context, shape, out, std::mt19937_64(seed ? seed : context.GetGenerator()->Random64()),
          std::uniform_real_distribution<T>(low.to<T>(), high.to<T>()));
}

template <typename T, typename Context>
void Gaussian(const Context& context, const phi::IntArray& shape, float mean, float deviation, int seed,
              phi::DataType, phi::DenseTensor* out) {
  auto [key, offset] = seed ? std::pair<uint64_t, uint64_t>(seed, 0) : TakeSeedAndOffset(context);
  std::seed_seq counter{key, key >> 32, offset};
  Draw<T>(context, shape, out, std::mt19937_64(counter), std::normal_distribution<T>(mean, deviation));
}

template <typename T, typename Context>
void Multinomial(const Context& context, const phi::DenseTensor& x, const phi::Scalar& samples, bool replacement,
                 phi::DenseTensor* out) {
  auto* chosen = reinterpret_cast<int64_t*>(OnHost(context.template Alloc<int64_t>(out)));
  if (!out->numel()) return;
  T* weights = reinterpret_cast<T*>(OnHost(x.data<T>()));
  auto [seed, offset] = TakeSeedAndOffset(context);
  std::seed_seq counter{seed, seed >> 32, offset};
  int64_t categories = x.dims()[x.dims().size() - 1], rows = x.numel() / categories, count = samples.to<int64_t>();
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, engine = std::mt19937_64(counter)]() mutable {
    for (int64_t row = 0; row < rows; ++row) {
      std::vector<double> left(weights + row * categories, weights + (row + 1) * categories);
      for (int64_t at = row * count; at < (row + 1) * count; ++at) {
        chosen[at] = std::discrete_distribution<int64_t>(left.begin(), left.end())(engine);
        if (!replacement) left[chosen[at]] = 0;
      }
    }
  });
}

}  // namespace emulated

PD_REGISTER_PLUGIN_KERNEL(uniform, mlu, ALL_LAYOUT, emulated::Uniform, float) {}
PD_REGISTER_PLUGIN_KERNEL(gaussian, mlu, ALL_LAYOUT, emulated::Gaussian, float) {}
PD_REGISTER_PLUGIN_KERNEL(multinomial, mlu, ALL_LAYOUT, emulated::Multinomial, float) {
  kernel->OutputAt(0).SetDataType(phi::DataType::INT64);
}
