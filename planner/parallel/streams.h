#pragma once

#include "planner/ir/graph.h"

namespace memplan {

// Adds the events for a graph whose only nodes off stream 0 are transfers. Each
// starts after the nodes listed before it. Stream 0 waits for it before the
// first node that needs it to be over, and at the latest before the next
// transfer of its stream. That wait holds its operands, so lifetimes in the
// order of the list are exact. A kRecord that is there already gets a new
// event.
//
// A transfer may choose its own wait: it has an `event` other than 0, which a
// later kWait without operands repeats. Other transfers then queue behind it.
Graph JoinStreams(Graph graph);

}  // namespace memplan
