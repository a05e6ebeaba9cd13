// What the collectives do to streams under the rules of real back ends.
#pragma once

#include "device.h"

namespace emulated {

// Blocks the host until the stream is idle, if it still exists.
void Drain(Stream* stream);

// Until the next call, events on that stream count as reached at once. It may be null.
void SkipEvents(Stream* stream);

}  // namespace emulated
