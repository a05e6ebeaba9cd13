// Apart from the kernels, because Paddle's C and C++ headers cannot be included together.
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/generator.h"

namespace emulated {

std::pair<uint64_t, uint64_t> TakeSeedAndOffset(void* context) {
  return static_cast<phi::DeviceContext*>(context)->GetGenerator()->IncrementOffset(4);
}

}  // namespace emulated
