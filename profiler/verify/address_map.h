#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "schema/layout.h"

namespace memplan {

// Who claimed each byte last.
template <typename Owner>
class AddressMap {
 public:
  // Calls `visit(owner, bytes)` for each claimed part of `range`, in order.
  template <typename Visit>
  void ForEach(ByteRange range, Visit visit) const {
    if (range.empty()) return;
    for (auto part = parts_.upper_bound(range.begin);
         part != parts_.end() && part->second.begin < range.end; ++part) {
      visit(part->second.owner,
            ByteRange{std::max(range.begin, part->second.begin),
                      std::min(range.end, part->first)});
    }
  }

  void Claim(ByteRange range, Owner owner) {
    if (range.empty()) return;
    auto part = parts_.upper_bound(range.begin);
    while (part != parts_.end() && part->second.begin < range.end) {
      if (part->second.begin < range.begin) {
        parts_.emplace_hint(part, range.begin, part->second);
      }
      if (part->first > range.end) {
        part->second.begin = range.end;
        break;
      }
      part = parts_.erase(part);
    }
    parts_.emplace_hint(part, range.end, Part{range.begin, owner});
  }

 private:
  struct Part {
    int64_t begin;
    Owner owner;
  };

  // By the end of the part.
  std::map<int64_t, Part> parts_;
};

}  // namespace memplan
