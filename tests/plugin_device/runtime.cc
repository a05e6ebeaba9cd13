// Registers the device kind "mlu" with Paddle: its devices and their memory.
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <vector>

#include "device.h"

namespace emulated {
namespace {

constexpr size_t kDeviceBytes = size_t{8} << 30;
constexpr size_t kLargestDownload = size_t{32} << 20;

thread_local int current_device = 0;
std::atomic<size_t> allocated_bytes{0};
std::atomic<unsigned> touched_devices{0};
std::atomic<size_t> downloaded_bytes{0}, largest_download{0};

size_t DeviceCount() {
  const char* setting = std::getenv("EMULATED_DEVICES");
  return setting ? std::atoi(setting) : 2;
}

void AddDevices(C_DeviceInterface* interface) {
  auto nothing_to_do = [](auto...) { return C_SUCCESS; };
  interface->initialize = interface->finalize = nothing_to_do;
  interface->init_device = interface->deinit_device = nothing_to_do;
  interface->set_device = [](C_Device device) {
    current_device = device->id;
    Touch(device->id);
    return C_SUCCESS;
  };
  interface->get_device = [](C_Device device) {
    device->id = current_device;
    return C_SUCCESS;
  };
  interface->get_device_count = [](size_t* count) {
    *count = DeviceCount();
    return C_SUCCESS;
  };
  interface->get_device_list = [](size_t* ids) {
    std::iota(ids, ids + DeviceCount(), 0);
    return C_SUCCESS;
  };
}

void AddMemory(C_DeviceInterface* interface) {
  interface->device_memory_allocate = [](C_Device, void** address, size_t size) {
    void* memory = nullptr;
    if (posix_memalign(&memory, 512, size)) return C_FAILED;
    allocated_bytes += size;
    *address = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory) | kDeviceBit);
    return C_SUCCESS;
  };
  interface->device_memory_deallocate = [](C_Device device, void* address, size_t size) {
    SynchronizeDevice(device->id);
    allocated_bytes -= size;
    std::free(OnHost(address));
    return C_SUCCESS;
  };
  interface->device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    *total = kDeviceBytes;
    *free = kDeviceBytes - allocated_bytes;
    return C_SUCCESS;
  };
  interface->device_min_chunk_size = [](C_Device, size_t* size) {
    *size = 512;
    return C_SUCCESS;
  };
}

// Counts a copy to the host. Paddle's numpy() asks for a view's whole allocation, which BOUNDED_DOWNLOADS refuses.
bool AdmitDownload(size_t size) {
  if (size > kLargestDownload && Follows("BOUNDED_DOWNLOADS", false)) return false;
  downloaded_bytes += size;
  size_t largest = largest_download;
  while (size > largest && !largest_download.compare_exchange_weak(largest, size)) continue;
  return true;
}

void AddCopies(C_DeviceInterface* interface) {
  // A blocking copy waits for no stream.
  auto copy = [](C_Device, void* target, const void* source, size_t size) {
    std::memmove(OnHost(target), OnHost(source), size);
    return C_SUCCESS;
  };
  interface->memory_copy_h2d = interface->memory_copy_d2d = copy;
  interface->memory_copy_d2h = [](C_Device, void* target, const void* source, size_t size) {
    if (!AdmitDownload(size)) return C_FAILED;
    std::memcpy(target, OnHost(source), size);
    return C_SUCCESS;
  };
  interface->async_memory_copy_d2d = [](C_Device, C_Stream stream, void* target, const void* source, size_t size) {
    Stream::Of(stream).Launch([=] { std::memmove(OnHost(target), OnHost(source), size); });
    return C_SUCCESS;
  };
  // As with pageable memory on a real device, the host's side of these two is finished on return.
  interface->async_memory_copy_h2d = [](C_Device, C_Stream stream, void* target, const void* source, size_t size) {
    std::vector<char> bytes(OnHost(source), OnHost(source) + size);
    Stream::Of(stream).Launch([=, bytes = std::move(bytes)] { std::memcpy(OnHost(target), bytes.data(), size); });
    return C_SUCCESS;
  };
  interface->async_memory_copy_d2h = [](C_Device, C_Stream stream, void* target, const void* source, size_t size) {
    if (!AdmitDownload(size)) return C_FAILED;
    Stream::Of(stream).Enqueue([=] { std::memcpy(target, OnHost(source), size); }).wait();
    return C_SUCCESS;
  };
}

}  // namespace

void Touch(int device) { touched_devices |= 1u << device; }

}  // namespace emulated

extern "C" unsigned emulated_take_touched_devices() { return emulated::touched_devices.exchange(0); }
extern "C" size_t emulated_take_downloaded_bytes() { return emulated::downloaded_bytes.exchange(0); }
extern "C" size_t emulated_take_largest_download() { return emulated::largest_download.exchange(0); }

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("mlu");
  params->sub_device_type = const_cast<char*>("emulated");
  *params->interface = {};
  params->interface->size = sizeof(C_DeviceInterface);
  emulated::AddDevices(params->interface);
  emulated::AddMemory(params->interface);
  emulated::AddCopies(params->interface);
  emulated::AddCollectives(params->interface);
  emulated::AddStreams(params->interface);
}
