// An emulated accelerator: what its runtime, collectives and kernels share.
#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

#include "paddle/phi/backends/device_ext.h"

namespace emulated {

// Device addresses carry a bit that makes them invalid on the host, so that
// code which touches device memory without a copy crashes, as it would on real hardware.
constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62;

inline char* OnHost(const void* address) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & ~kDeviceBit);
}

// Runs its work in order on a thread of its own.
class Stream {
 public:
  explicit Stream(int device);
  ~Stream();

  static Stream& Of(C_Stream handle) { return *reinterpret_cast<Stream*>(handle); }

  // Copies, kernels and collectives: each starts late by the set delay.
  void Launch(std::function<void()> work);
  // Bookkeeping, such as events: not delayed.
  std::shared_future<void> Enqueue(std::function<void()> work);
  // Ready when all that is queued now has run.
  std::shared_future<void> Tail();

  const int device;

 private:
  void Run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<void()>> queue_;
  std::shared_future<void> tail_;
  bool closing_ = false;
  std::thread thread_;
};

void SynchronizeDevice(int device);

// Whether the switch EMULATED_<rule> is on. Ask on the host, not in work on a stream.
bool Follows(const char* rule, bool by_default);

// Notes that the device would now hold a context.
void Touch(int device);

void AddCollectives(C_DeviceInterface* interface);
void AddStreams(C_DeviceInterface* interface);

}  // namespace emulated
