// What readers say when --dim flags do not fit a model, and how their refusals
// become errors.
#pragma once

#include <new>
#include <span>
#include <string>
#include <vector>

#include "planner/ir/graph.h"
#include "planner/ir/refusal.h"
#include "planner/ir/unbound.h"

namespace memplan {

struct NamedAxis {
  std::string name;    // "input_ids.1"
  std::string symbol;  // May be empty.

  // An axis without a symbol is independent of all others: it goes by its name.
  const std::string& key() const { return symbol.empty() ? name : symbol; }
};

// "input_ids.0 (batch), input_ids.1", or "none".
std::string ListAxes(std::span<const NamedAxis> axes);

[[noreturn]] void RefuseUnknownDim(const DimBinding& binding,
                                   std::span<const NamedAxis> all);

[[noreturn]] void RefuseContradiction(const DimBinding& binding,
                                      const DimBinding& earlier,
                                      const std::string& symbol);

// Leaves a reader as UnboundDimensions.
struct UnboundRefusal : Refusal {
  // `listed` are the axes that the message asks for, one for each symbol.
  UnboundRefusal(std::span<const NamedAxis> listed, std::vector<OpenAxis> all);

  std::vector<OpenAxis> axes;
};

// A reader's entry point: what `read` returns, or what it throws as an error.
template <typename Reader>
auto CatchRefusal(Reader read) -> llvm::Expected<decltype(read())> {
  try {
    return read();
  } catch (const UnboundRefusal& refusal) {
    return llvm::make_error<UnboundDimensions>(refusal.what(), refusal.axes);
  } catch (const Refusal& refusal) {
    return BadInput("{0}", refusal.what());
  } catch (const std::bad_alloc&) {
    return EnvironmentFailure("out of memory while reading the graph");
  }
}

}  // namespace memplan
