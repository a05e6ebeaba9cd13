// Makes a kernel of the MLU from a CPU kernel: the host allocates the results, and the stream runs it.
#pragma once

#include <utility>

#include "paddle/phi/backends/cpu/cpu_context.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

namespace emulated {

struct Borrowed {
  const char* name;
  phi::Kernel on_cpu;
  // Computes half precision in float32 and rounds once, as real devices do.
  bool widens;

  // Queues the kernel on the stream of the call's context.
  void operator()(phi::KernelContext* call) const;
};

constexpr phi::DataType kDtypes[] = {phi::DataType::FLOAT32, phi::DataType::FLOAT16, phi::DataType::BFLOAT16,
                                     phi::DataType::FLOAT64, phi::DataType::INT64,   phi::DataType::INT32,
                                     phi::DataType::UINT8,   phi::DataType::BOOL};

// A kernel that only moves elements keeps their bits, and so is not widened.
enum class Job { kComputes, kMoves };

// Registers the kernel, unless the CPU lacks the dtype. Dynamic mode calls `entry`.
const Borrowed* Register(const char* name, Job job, phi::DataType dtype, void* entry);

// Dynamic mode passes a kernel's arguments one by one, and static mode in a KernelContext.
void Append(phi::KernelContext& call, const phi::DenseTensor& input);
void Append(phi::KernelContext& call, const paddle::optional<phi::DenseTensor>& input);
void Append(phi::KernelContext& call, const std::vector<const phi::DenseTensor*>& inputs);
void Append(phi::KernelContext& call, const std::vector<const phi::TensorBase*>& inputs);
void Append(phi::KernelContext& call, phi::DenseTensor* output);
void Append(phi::KernelContext& call, const std::vector<phi::DenseTensor*>& outputs);

template <typename Attribute>
void Append(phi::KernelContext& call, const Attribute& attribute) {
  call.EmplaceBackAttr(attribute);
}

// An entry is a bare function pointer, so each kernel and dtype needs a function of its own.
template <int id, typename Signature>
struct Entries;

template <int id, typename Context, typename... Arguments>
struct Entries<id, void(const Context&, Arguments...)> {
  static inline const Borrowed* borrowed[std::size(kDtypes)];

  static void Call(size_t dtype, phi::DeviceContext& context, Arguments&... arguments) {
    phi::KernelContext call(&context);
    (Append(call, std::as_const(arguments)), ...);
    (*borrowed[dtype])(&call);
  }

  template <size_t dtype>
  static void Entry(phi::DeviceContext& context, Arguments... arguments) {
    Call(dtype, context, arguments...);
  }

  template <size_t... dtype>
  static void RegisterAll(const char* name, Job job, std::index_sequence<dtype...>) {
    ((borrowed[dtype] = Register(name, job, kDtypes[dtype], reinterpret_cast<void*>(Entry<dtype>))), ...);
  }
};

}  // namespace emulated
