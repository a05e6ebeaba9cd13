// Holding a stream until the host releases it, so that a test can fix an order without any timing.
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "device.h"

namespace {

std::mutex mutex;
std::condition_variable changed;
int queued = 0, released = 0, timeouts = 0;

}  // namespace

extern "C" void emulated_hold(C_Stream stream, double seconds) {
  std::unique_lock lock(mutex);
  int number = ++queued;
  lock.unlock();
  emulated::Stream::Of(stream).Enqueue([number, seconds] {
    std::unique_lock lock(mutex);
    timeouts += !changed.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return released >= number; });
  });
}

// Ends all holds that have been queued so far.
extern "C" void emulated_release() {
  std::lock_guard lock(mutex);
  released = queued;
  changed.notify_all();
}

extern "C" int emulated_take_hold_timeouts() {
  std::lock_guard lock(mutex);
  return std::exchange(timeouts, 0);
}
