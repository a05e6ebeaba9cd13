// Collectives between ranks on this host. They run on streams, and a send waits for its receiver.
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <random>

#include "communicator.h"
#include "device.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"
#include "streams.h"

namespace emulated {
namespace {

constexpr size_t kIdBytes = 32;

std::atomic<int> communicators{0};

Communicator* Of(C_CCLComm handle) { return reinterpret_cast<Communicator*>(handle); }

// Calls `action` with a zero of the C++ type.
template <typename Action>
void WithType(C_DataType type, Action action) {
  switch (type) {
    case BOOL:
    case UINT8: return action(uint8_t{});
    case INT8: return action(int8_t{});
    case INT16: return action(int16_t{});
    case INT32: return action(int32_t{});
    case INT64: return action(int64_t{});
    case FLOAT16: return action(phi::dtype::float16{});
    case BFLOAT16: return action(phi::dtype::bfloat16{});
    case FLOAT32: return action(float{});
    case FLOAT64: return action(double{});
    default: Fail("a collective got an unsupported dtype");
  }
}

size_t Bytes(size_t count, C_DataType type) {
  WithType(type, [&](auto zero) { count *= sizeof(zero); });
  return count;
}

// Reduces `count` elements, from element `first` of every rank's bytes, in the order of the ranks.
void Reduce(const std::vector<std::string>& inputs, size_t first, size_t count, C_DataType type,
            C_CCLReduceOp op, void* output) {
  WithType(type, [&](auto zero) {
    using T = decltype(zero);
    for (size_t at = 0; at < count; ++at) {
      auto of_rank = [&](size_t rank) { return reinterpret_cast<const T*>(inputs[rank].data())[first + at]; };
      T result = of_rank(0);
      for (size_t rank = 1; rank < inputs.size(); ++rank) {
        T next = of_rank(rank);
        if (op == MAX) result = std::max(result, next);
        else if (op == MIN) result = std::min(result, next);
        else if (op == PRODUCT) result = result * next;
        else result = result + next;
      }
      reinterpret_cast<T*>(OnHost(output))[at] = op == AVG ? T(result / T(inputs.size())) : result;
    }
  });
}

std::chrono::microseconds LinkTime() {
  const char* setting = std::getenv("EMULATED_LINK_MS");
  return std::chrono::microseconds(setting ? static_cast<int>(1000 * std::atof(setting)) : 0);
}

// Queues the work as the back end would whose rules are switched on.
C_Status Post(C_Stream handle, C_DataType type, std::function<void()> work) {
  if (type == BFLOAT16 && Follows("REFUSE_BFLOAT16", false)) return C_FAILED;
  Stream* stream = &Stream::Of(handle);
  SkipEvents(nullptr);
  if (Follows("TRANSFERS_ON_COMPUTE_STREAM", false)) {
    auto* context = phi::DeviceContextPool::Instance().Get(phi::CustomPlace("mlu", stream->device));
    auto* current = reinterpret_cast<Stream*>(static_cast<phi::CustomContext*>(context)->stream());
    // The group records its task's event next, on its own stream.
    if (current != stream) SkipEvents(stream);
    stream = current;
  }
  static Stream* latest = nullptr;
  if (latest && latest != stream && Follows("DRAIN_QUEUE", true)) Drain(latest);
  latest = stream;
  stream->Launch(std::move(work));
  return C_SUCCESS;
}

// Every collective is an all-gather, followed by `finish` on what arrived.
template <typename Finish>
C_Status Collective(C_CCLComm comm, C_Stream stream, void* input, size_t count, C_DataType type, Finish finish) {
  return Post(stream, type, [=] { finish(Of(comm)->AllGather(OnHost(input), Bytes(count, type))); });
}

}  // namespace

void AddCollectives(C_DeviceInterface* interface) {
  interface->xccl_get_unique_id_size = [](size_t* size) {
    *size = kIdBytes;
    return C_SUCCESS;
  };
  interface->xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device random;
    for (size_t at = 0; at < id->sz; ++at) static_cast<char*>(id->data)[at] = 'a' + random() % 26;
    return C_SUCCESS;
  };
  interface->xccl_comm_init_rank = [](size_t ranks, C_CCLRootId* id, size_t rank, C_CCLComm* comm) {
    ++communicators;
    *comm = reinterpret_cast<C_CCLComm>(new Communicator({static_cast<char*>(id->data), id->sz}, rank, ranks));
    return C_SUCCESS;
  };
  // Queued work may still use it, so it lives until the process ends.
  interface->xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };

  // There are no groups: Paddle 3.3.1 opens none on a custom device, even for batch_isend_irecv.
  interface->xccl_send = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm,
                            C_Stream stream) {
    return Post(stream, type,
                [=, time = LinkTime()] { Of(comm)->Send(OnHost(data), Bytes(count, type), peer, time); });
  };
  interface->xccl_recv = [](void* data, size_t count, C_DataType type, size_t peer, C_CCLComm comm,
                            C_Stream stream) {
    return Post(stream, type, [=] { Of(comm)->Receive(OnHost(data), Bytes(count, type), peer); });
  };

  interface->xccl_broadcast = [](void* data, size_t count, C_DataType type, size_t root, C_CCLComm comm,
                                 C_Stream stream) {
    return Collective(comm, stream, data, count, type,
                      [=](const auto& all) { all[root].copy(OnHost(data), all[root].size()); });
  };
  interface->xccl_all_gather = [](void* input, void* output, size_t count, C_DataType type, C_CCLComm comm,
                                  C_Stream stream) {
    return Collective(comm, stream, input, count, type, [=](const auto& all) {
      char* next = OnHost(output);
      for (auto& bytes : all) next += bytes.copy(next, bytes.size());
    });
  };
  interface->xccl_all_reduce = [](void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                                  C_CCLComm comm, C_Stream stream) {
    return Collective(comm, stream, input, count, type,
                      [=](const auto& all) { Reduce(all, 0, count, type, op, output); });
  };
  interface->xccl_reduce = [](void* input, void* output, size_t count, C_DataType type, C_CCLReduceOp op,
                              size_t root, C_CCLComm comm, C_Stream stream) {
    return Collective(comm, stream, input, count, type, [=](const auto& all) {
      if (Of(comm)->rank == root) Reduce(all, 0, count, type, op, output);
    });
  };
  interface->xccl_reduce_scatter = [](void* input, void* output, size_t count, C_DataType type,
                                      C_CCLReduceOp op, C_CCLComm comm, C_Stream stream) {
    return Collective(comm, stream, input, count * Of(comm)->ranks, type,
                      [=](const auto& all) { Reduce(all, count * Of(comm)->rank, count, type, op, output); });
  };
}

}  // namespace emulated

extern "C" int emulated_communicators() { return emulated::communicators; }
