// One Autocast kernel serves every op: the backend table names the arguments to cast.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include <algorithm>
#include <string>

#include "ops/common/backends.h"

namespace torchweld {
namespace {

template <c10::DeviceType kDevice>
void cast_and_redispatch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const std::string_view qualified_name = op.schema().name();
  const OpEntry& entry = entry_of(qualified_name.substr(qualified_name.rfind(':') + 1));
  const auto& arguments = op.schema().arguments();
  for (size_t index = 0; index < arguments.size(); ++index) {
    c10::IValue& value = torch::jit::peek(*stack, index, arguments.size());
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    if (value.toTensor().element_size() == 1) continue;  // FP8 is low enough
    const std::string_view name = arguments[index].name();
    if (std::ranges::count(entry.autocast_operands, name) > 0) {
      value = at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), value.toTensor(), kDevice);
    } else if (std::ranges::count(entry.autocast_states, name) > 0) {
      value = at::autocast::cached_cast(at::kFloat, value.toTensor(), kDevice);
    }
  }
  op.callBoxed(stack);
}

template <c10::DeviceType kDevice>
void register_autocast(torch::Library& library) {
  for (const OpEntry& entry : op_table()) {
    library.impl(std::string(entry.name).c_str(),
                 entry.autocast_operands.empty()
                     ? torch::CppFunction::makeFallthrough()
                     : torch::CppFunction::makeFromBoxedFunction<&cast_and_redispatch<kDevice>>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(torchweld, AutocastCPU, library) { register_autocast<c10::kCPU>(library); }
TORCH_LIBRARY_IMPL(torchweld, AutocastCUDA, library) { register_autocast<c10::kCUDA>(library); }
TORCH_LIBRARY_IMPL(torchweld, AutocastXPU, library) { register_autocast<c10::kXPU>(library); }
TORCH_LIBRARY_IMPL(torchweld, AutocastMPS, library) { register_autocast<c10::kMPS>(library); }
TORCH_LIBRARY_IMPL(torchweld, AutocastPrivateUse1, library) { register_autocast<c10::kPrivateUse1>(library); }

}  // namespace torchweld
