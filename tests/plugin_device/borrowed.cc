// Runs CPU kernels on a stream, over host aliases of device memory.
#include "borrowed.h"

#include <cstring>
#include <map>

#include "communicator.h"
#include "device.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/core/custom_kernel.h"

namespace emulated {
namespace {

using phi::DataType;
using phi::DenseTensor;

bool IsHalf(DataType dtype) { return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16; }

phi::DeviceContext* Cpu() { return phi::DeviceContextPool::Instance().Get(phi::CPUPlace()); }

const phi::Kernel& CpuKernel(const char* name, DataType dtype) {
  return phi::KernelFactory::Instance().SelectKernel(name, {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype});
}

using CastFunction = void (*)(const phi::DeviceContext&, const DenseTensor&, DataType, DenseTensor*);

// Looked up beforehand: at exit Paddle empties its registry while work may still be queued.
const auto& casts_from = *[] {
  auto* casts = new std::map<DataType, CastFunction>;
  for (DataType dtype : kDtypes) (*casts)[dtype] = CpuKernel("cast", dtype).GetVariadicKernelFn<CastFunction>();
  return casts;
}();

DenseTensor Cast(const DenseTensor& tensor, DataType dtype) {
  DenseTensor result(std::shared_ptr<phi::Allocation>(), {dtype, tensor.dims()});
  if (tensor.initialized()) casts_from.at(tensor.dtype())(*Cpu(), tensor, dtype, &result);
  return result;
}

// A static program may give an attribute as a tensor, which any device has to read on the host.
phi::Attribute ValueOf(const phi::Attribute& attribute, phi::AttributeType type) {
  if (auto* tensors = paddle::get_if<std::vector<phi::TensorRef>>(&attribute)) return phi::IntArray(*tensors);
  auto* tensor = paddle::get_if<phi::TensorRef>(&attribute);
  if (!tensor) return attribute;
  if (type == phi::AttributeType::SCALAR) return phi::Scalar(*tensor->Get());
  return phi::IntArray(*tensor->Get());
}

// One call as the CPU sees it. Like a real kernel, it keeps no device memory from being freed.
class Work {
 public:
  Work(const Borrowed& kernel, phi::KernelContext& call) : kernel_(kernel) {
    const phi::KernelArgsDef& declared = kernel.on_cpu.args_def();
    for (size_t at = 0; at < declared.input_defs().size(); ++at) {
      auto [first, last] = call.InputRangeAt(at);
      inputs_.emplace_back();
      while (first < last) inputs_.back().push_back(Alias(call.MutableInputAt(first++)));
    }
    for (size_t at = 0; at < declared.attribute_defs().size(); ++at) {
      attributes_.push_back(ValueOf(call.AttrAt(at), declared.attribute_defs()[at].type_index));
    }
    for (size_t at = 0; at < declared.output_defs().size(); ++at) {
      auto [first, last] = call.OutputRangeAt(at);
      outputs_.emplace_back();
      while (first < last) outputs_.back().push_back(Alias(call.MutableOutputAt(first++)));
    }
  }

  // Returns the results, in the order of the call's outputs.
  std::vector<DenseTensor> Run() const {
    std::deque<DenseTensor> operands;
    auto operand = [&](const Tensor& tensor) -> DenseTensor* {
      if (!tensor) return nullptr;
      bool widens = kernel_.widens && IsHalf(tensor->dtype());
      return &operands.emplace_back(widens ? Cast(*tensor, DataType::FLOAT32) : *tensor);
    };
    phi::KernelContext call(Cpu());
    for (auto& tensors : inputs_) {
      paddle::small_vector<const phi::TensorBase*> inputs;
      for (auto& tensor : tensors) inputs.push_back(operand(tensor));
      call.EmplaceBackInputs(inputs);
    }
    for (auto& attribute : attributes_) {
      auto* dtype = paddle::get_if<DataType>(&attribute);
      call.EmplaceBackAttr(kernel_.widens && dtype && IsHalf(*dtype) ? DataType::FLOAT32 : attribute);
    }
    for (auto& tensors : outputs_) {
      paddle::small_vector<phi::TensorBase*> outputs;
      for (auto& tensor : tensors) outputs.push_back(operand(tensor));
      call.EmplaceBackOutputs(outputs);
    }
    kernel_.on_cpu(&call);
    std::vector<DenseTensor> results;
    for (auto& tensors : outputs_) {
      for (auto& tensor : tensors) {
        DenseTensor result = tensor ? call.MutableOutputAt<DenseTensor>(results.size())[0] : DenseTensor();
        bool narrows = tensor && kernel_.widens && IsHalf(tensor->dtype());
        results.push_back(narrows ? Cast(result, tensor->dtype()) : result);
      }
    }
    return results;
  }

  // A CPU kernel may leave a result in other memory than it was given.
  void Store(const std::vector<DenseTensor>& results) const {
    auto result = results.begin();
    for (auto& tensors : outputs_) {
      for (auto& tensor : tensors) {
        const DenseTensor& values = *result++;
        if (!tensor || !tensor->numel() || !values.initialized()) continue;
        if (values.numel() != tensor->numel() || values.dtype() != tensor->dtype()) {
          throw std::logic_error("a result has another size or dtype than Paddle inferred");
        }
        if (values.data() == tensor->data()) continue;
        std::memmove(tensor->data(), values.data(), values.numel() * phi::SizeOf(values.dtype()));
      }
    }
  }

  bool UsesDeviceMemory() const { return uses_device_memory_; }

 private:
  using Tensor = std::shared_ptr<DenseTensor>;

  Tensor Alias(const phi::TensorBase* given) {
    if (!given) return nullptr;
    if (!DenseTensor::classof(given)) Fail("only dense tensors are emulated");
    auto& tensor = static_cast<const DenseTensor&>(*given);
    const auto& memory = tensor.Holder();
    // Kernels tell that they work in place by the shared allocation.
    auto& alias = aliases_[memory.get()];
    if (memory && !alias && memory->place().GetType() == phi::AllocationType::CUSTOM) {
      alias = std::make_shared<phi::Allocation>(OnHost(memory->ptr()), memory->size(), phi::CPUPlace());
      uses_device_memory_ = true;
    }
    return std::make_shared<DenseTensor>(alias ? alias : memory, tensor.meta());
  }

  const Borrowed& kernel_;
  std::vector<std::vector<Tensor>> inputs_, outputs_;
  std::vector<phi::Attribute> attributes_;
  std::map<const phi::Allocation*, std::shared_ptr<phi::Allocation>> aliases_;
  bool uses_device_memory_ = false;
};

}  // namespace

void Borrowed::operator()(phi::KernelContext* call) const {
  auto& context = call->GetDeviceContext<phi::CustomContext>();
  std::vector<DenseTensor*> outputs;
  bool shapes_are_known = true;
  for (size_t at = 0; at < call->OutputsSize(); ++at) {
    DenseTensor* output = outputs.emplace_back(call->MutableOutputAt<DenseTensor>(at));
    shapes_are_known &= !output || !common::contain_unknown_dim(output->dims());
  }
  std::vector<DenseTensor> results;
  if (!shapes_are_known) {
    // As for `nonzero` on a real device, the host waits for the values that decide the shape.
    Work work(*this, *call);
    if (work.UsesDeviceMemory()) context.Wait();
    results = work.Run();
    for (size_t at = 0; at < outputs.size(); ++at) {
      if (outputs[at]) outputs[at]->Resize(results[at].dims());
    }
  }
  for (DenseTensor* output : outputs) {
    if (output) context.Alloc(output, output->dtype());
  }
  Stream::Of(static_cast<C_Stream>(context.stream())).Launch([=, work = Work(*this, *call)] {
    try {
      work.Store(shapes_are_known ? work.Run() : results);
    } catch (const std::exception& error) {
      Fail((std::string(name) + ": " + error.what()).c_str());
    }
  });
}

const Borrowed* Register(const char* name, Job job, DataType dtype, void* entry) {
  if (!phi::KernelFactory::Instance().kernels().count(name)) Fail((std::string("no kernel is named ") + name).c_str());
  bool widens = job == Job::kComputes || !CpuKernel(name, dtype).IsValid();
  const phi::Kernel& on_cpu = CpuKernel(name, widens && IsHalf(dtype) ? DataType::FLOAT32 : dtype);
  if (!on_cpu.IsValid()) return nullptr;
  // Never destroyed: work may still be queued at exit.
  auto* borrowed = new Borrowed{name, on_cpu, widens};
  phi::Backend backend = paddle::experimental::StringToBackend("mlu");
  phi::Kernel kernel([borrowed](phi::KernelContext* call) { (*borrowed)(call); }, entry);
  phi::KernelArgsDef& declared = *kernel.mutable_args_def() = on_cpu.args_def();
  auto move_to_device = [&](phi::TensorArgDef& tensor) {
    if (tensor.backend == phi::Backend::CPU) tensor.backend = backend;
    if (widens && IsHalf(dtype) && tensor.dtype == DataType::FLOAT32) tensor.dtype = dtype;
  };
  for (auto& input : declared.input_defs()) move_to_device(input);
  for (auto& output : declared.output_defs()) move_to_device(output);
  phi::CustomKernelMap::Instance().RegisterCustomKernel(name, {backend, phi::DataLayout::ALL_LAYOUT, dtype}, kernel);
  return borrowed;
}

void Append(phi::KernelContext& call, const DenseTensor& input) { call.EmplaceBackInput(&input); }

void Append(phi::KernelContext& call, const paddle::optional<DenseTensor>& input) {
  call.EmplaceBackInput(input.get_ptr());
}

void Append(phi::KernelContext& call, const std::vector<const DenseTensor*>& inputs) {
  call.EmplaceBackInputs({inputs.begin(), inputs.end()});
}

void Append(phi::KernelContext& call, const std::vector<const phi::TensorBase*>& inputs) {
  call.EmplaceBackInputs({inputs.begin(), inputs.end()});
}

void Append(phi::KernelContext& call, DenseTensor* output) { call.EmplaceBackOutput(output); }

void Append(phi::KernelContext& call, const std::vector<DenseTensor*>& outputs) {
  call.EmplaceBackOutputs({outputs.begin(), outputs.end()});
}

}  // namespace emulated
