// Random kernels that draw from the card's generator. Paddle runs every other operator on the CPU.
#include <random>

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

}  // namespace emulated

PD_BUILD_PHI_KERNEL(uniform, mlu, ALL_LAYOUT, emulated::Uniform, float) {}
PD_BUILD_PHI_KERNEL(gaussian, mlu, ALL_LAYOUT, emulated::Gaussian, float) {}
