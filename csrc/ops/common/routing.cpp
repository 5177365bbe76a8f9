#include "ops/common/routing.h"

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <unordered_set>

#include "ops/common/introspection.h"

namespace torchweld {
namespace {

struct Explanation {
  Target target;
  std::optional<Selection> selection;
};

thread_local Explanation* current_explanation = nullptr;

std::atomic<WarningHandler> warning_handler = +[](const std::string& text) { TORCH_WARN(text); };
std::mutex warned_mutex;
std::unordered_set<std::string> warned;

bool is_first_time(const std::string& warning) {
  const std::lock_guard lock(warned_mutex);
  return warned.insert(warning).second;
}

Selection select_or_raise(const Problem& problem, const Target& target, std::string_view requested) {
  try {
    return select(problem, target, requested);
  } catch (const std::invalid_argument& error) {
    C10_THROW_ERROR(ValueError, error.what());
  }
}

}  // namespace

Dtype dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return Dtype::kFloat16;
    case at::kBFloat16:
      return Dtype::kBFloat16;
    case at::kFloat:
      return Dtype::kFloat32;
    case at::kDouble:
      return Dtype::kFloat64;
    default:
      TORCH_INTERNAL_ASSERT(false, "an unchecked tensor of dtype ", tensor.scalar_type());
  }
}

Backend route(const Problem& problem, std::optional<int> capability, std::string_view requested) {
  const Selection selection = select_or_raise(problem, {capability}, requested);
  if (selection.warning) warn_once(*selection.warning);
  return selection.backend;
}

Backend route_quietly(const Problem& problem, std::optional<int> capability, std::string_view requested) {
  return select_or_raise(problem, {capability}, requested).backend;
}

bool is_explaining() { return current_explanation != nullptr; }

void record_for_explanation(const Problem& problem, std::string_view requested) {
  current_explanation->selection = select_or_raise(problem, current_explanation->target, requested);
}

Selection explain(const std::function<void()>& call_on_meta_tensors, const Target& target) {
  Explanation explanation{target};
  current_explanation = &explanation;
  const auto reset = c10::make_scope_exit([] { current_explanation = nullptr; });
  call_on_meta_tensors();
  if (!explanation.selection) throw std::logic_error("the call reached no Meta kernel of torchweld");
  return *explanation.selection;
}

void set_warning_handler(WarningHandler handler) { warning_handler = handler; }

void warn_once(const std::string& warning) {
  if (is_first_time(warning)) warning_handler.load()(warning);
}

void forget_warnings() {
  const std::lock_guard lock(warned_mutex);
  warned.clear();
}

}  // namespace torchweld
