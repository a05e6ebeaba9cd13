// Switches for what only some real devices do. docs/contributing.md lists them.
#include <cstdlib>
#include <string>

#include "device.h"

namespace emulated {

bool Follows(const char* rule, bool by_default) {
  const char* setting = std::getenv((std::string("EMULATED_") + rule).c_str());
  return setting ? *setting == '1' : by_default;
}

}  // namespace emulated
