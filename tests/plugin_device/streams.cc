// Streams and events.
#include "streams.h"

#include <atomic>
#include <chrono>
#include <set>
#include <vector>

namespace emulated {
namespace {

using Marker = std::shared_future<void>;

std::atomic<int> delay_ms{0};
thread_local Stream* skipped = nullptr;
// Never destroyed: Paddle closes its streams after static destructors have run.
auto& streams_mutex = *new std::mutex;
auto& streams = *new std::set<Stream*>;

Marker Reached() {
  std::promise<void> promise;
  promise.set_value();
  return promise.get_future();
}

Marker& MarkerOf(C_Event event) { return *reinterpret_cast<Marker*>(event); }

C_Status Query(const Marker& marker) {
  return marker.wait_for(std::chrono::seconds(0)) == std::future_status::ready ? C_SUCCESS : C_FAILED;
}

}  // namespace

Stream::Stream(int device) : device(device), tail_(Reached()), thread_(&Stream::Run, this) {
  std::lock_guard lock(streams_mutex);
  streams.insert(this);
}

Stream::~Stream() {
  {
    std::scoped_lock lock(streams_mutex, mutex_);
    streams.erase(this);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Stream::Launch(std::function<void()> work) {
  Enqueue([work = std::move(work), delay = std::chrono::milliseconds(delay_ms)] {
    std::this_thread::sleep_for(delay);
    work();
  });
}

Marker Stream::Enqueue(std::function<void()> work) {
  std::lock_guard lock(mutex_);
  tail_ = queue_.emplace_back(std::move(work)).get_future();
  changed_.notify_one();
  return tail_;
}

Marker Stream::Tail() {
  std::lock_guard lock(mutex_);
  return tail_;
}

void Stream::Run() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    auto work = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    work();
  }
}

void SynchronizeDevice(int device) {
  std::vector<Marker> tails;
  {
    std::lock_guard lock(streams_mutex);
    for (auto* stream : streams) {
      if (stream->device == device) tails.push_back(stream->Tail());
    }
  }
  for (auto& tail : tails) tail.wait();
}

void Drain(Stream* stream) {
  std::unique_lock lock(streams_mutex);
  Marker tail = streams.count(stream) ? stream->Tail() : Reached();
  lock.unlock();
  tail.wait();
}

void SkipEvents(Stream* stream) { skipped = stream; }

void AddStreams(C_DeviceInterface* interface) {
  interface->create_stream = [](C_Device device, C_Stream* stream) {
    Touch(device->id);
    *stream = reinterpret_cast<C_Stream>(new Stream(device->id));
    return C_SUCCESS;
  };
  interface->destroy_stream = [](C_Device, C_Stream stream) {
    delete &Stream::Of(stream);
    return C_SUCCESS;
  };
  interface->query_stream = [](C_Device, C_Stream stream) { return Query(Stream::Of(stream).Tail()); };
  interface->synchronize_stream = [](C_Device, C_Stream stream) {
    Stream::Of(stream).Tail().wait();
    return C_SUCCESS;
  };
  interface->synchronize_device = [](C_Device device) {
    SynchronizeDevice(device->id);
    return C_SUCCESS;
  };
  interface->create_event = [](C_Device, C_Event* event) {
    *event = reinterpret_cast<C_Event>(new Marker(Reached()));
    return C_SUCCESS;
  };
  interface->destroy_event = [](C_Device, C_Event event) {
    delete &MarkerOf(event);
    return C_SUCCESS;
  };
  interface->record_event = [](C_Device, C_Stream stream, C_Event event) {
    MarkerOf(event) = skipped == &Stream::Of(stream) ? Reached() : Stream::Of(stream).Tail();
    return C_SUCCESS;
  };
  interface->query_event = [](C_Device, C_Event event) { return Query(MarkerOf(event)); };
  interface->synchronize_event = [](C_Device, C_Event event) {
    Marker(MarkerOf(event)).wait();
    return C_SUCCESS;
  };
  interface->stream_wait_event = [](C_Device, C_Stream stream, C_Event event) {
    Stream::Of(stream).Enqueue([marker = MarkerOf(event)] { marker.wait(); });
    return C_SUCCESS;
  };
}

}  // namespace emulated

extern "C" void emulated_set_delay_ms(int milliseconds) { emulated::delay_ms = milliseconds; }

extern "C" void emulated_occupy(C_Stream stream, double milliseconds) {
  std::chrono::duration<double, std::milli> time(milliseconds);
  emulated::Stream::Of(stream).Enqueue([time] { std::this_thread::sleep_for(time); });
}
