#pragma once

#include <new>
#include <span>
#include <vector>

#include "planner/import/common/dynamic_axes.h"
#include "planner/ir/refusal.h"
#include "planner/ir/unbound.h"

namespace memplan {

// Leaves a reader as UnboundDimensions.
class UnboundRefusal : public Refusal {
 public:
  // `listed` are the axes that the message asks for, one for each symbol.
  UnboundRefusal(std::span<const NamedAxis> listed, std::vector<OpenAxis> all);

  llvm::Error ToError() const {
    return llvm::make_error<UnboundDimensions>(what(), axes_);
  }

 private:
  std::vector<OpenAxis> axes_;
};

// A reader's entry point: what `read` returns, or what it throws as an error.
template <typename Reader>
auto CatchRefusal(Reader read) -> llvm::Expected<decltype(read())> {
  try {
    return read();
  } catch (const UnboundRefusal& refusal) {
    return refusal.ToError();
  } catch (const Refusal& refusal) {
    return BadInput("{0}", refusal.what());
  } catch (const std::bad_alloc&) {
    return EnvironmentFailure("out of memory while reading the graph");
  }
}

}  // namespace memplan
