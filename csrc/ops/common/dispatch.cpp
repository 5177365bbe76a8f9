#include "ops/common/dispatch.h"

namespace torchweld {
namespace {

std::string describe_argument(const std::string& name, size_t index) {
  return name.substr(0, name.find('.')) + ": " + find_op(name).schema().arguments()[index].name();
}

}  // namespace

c10::OperatorHandle find_op(const std::string& name) {
  const size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(("torchweld::" + name.substr(0, dot)).c_str(),
                                                        overload.c_str());
}

void require_strided(const char* name, size_t index, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(tensor.defined(), describe_argument(name, index), " must be a tensor, but is None");
  TORCH_CHECK_TYPE(tensor.layout() == at::kStrided, describe_argument(name, index),
                   " must be a strided tensor, but has the layout ", tensor.layout());
}

void require_strided(const char* name, size_t index, const std::optional<at::Tensor>& tensor) {
  if (tensor && tensor->defined()) require_strided(name, index, *tensor);
}

void require_strided(const char* name, size_t index, at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) require_strided(name, index, tensor);
}

}  // namespace torchweld
