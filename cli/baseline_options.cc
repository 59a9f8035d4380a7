#include "cli/baseline_options.h"

#include <algorithm>
#include <utility>

#include "cli/arguments.h"
#include "planner/driver/exported_ranks.h"
#include "profiler/report/json.h"
#include "profiler/report/settings.h"
#include "schema/error.h"

namespace memplan {
namespace {

// A number or a string as one would type it.
std::optional<std::string> StoredText(const llvm::json::Object& object,
                                      llvm::StringRef key) {
  if (const auto number = object.getInteger(key)) {
    return std::to_string(*number);
  }
  if (const auto text = object.getString(key)) return text->str();
  return std::nullopt;
}

// "NAME=VALUE" for each item of a list, or the one of the two that it has.
std::vector<std::string> StoredPairs(const llvm::json::Object& stored,
                                     const char* key, const char* value_key) {
  std::vector<std::string> pairs;
  const llvm::json::Array* list = stored.getArray(key);
  for (size_t i = 0; list != nullptr && i < list->size(); ++i) {
    const llvm::json::Object& item = *(*list)[i].getAsObject();
    const auto name = StoredText(item, "name");
    const auto value = StoredText(item, value_key);
    pairs.push_back(name.value_or("") + (name && value ? "=" : "") +
                    value.value_or(""));
  }
  return pairs;
}

// The stored pairs whose names the typed ones lack, and then the typed ones.
std::vector<std::string> OverlayPairs(std::vector<std::string> stored,
                                      const std::vector<std::string>& typed) {
  const auto name_of = [](llvm::StringRef pair) {
    return pair.contains('=') ? pair.rsplit('=').first.trim() : "";
  };
  for (const std::string& pair : typed) {
    std::erase_if(stored, [&](const std::string& other) {
      return name_of(other) == name_of(pair);
    });
  }
  llvm::append_range(stored, typed);
  return stored;
}

// Those that were given. The rest follow the configuration again.
void AddStoredSettings(const llvm::json::Object& stored, Flags& flags) {
  const llvm::json::Array* given = stored.getArray(kGivenSettingsKey);
  if (given == nullptr) return;
  for (const llvm::json::Value& item : *given) {
    const std::string key = item.getAsString()->str();
    // A switch that is off is as good as not given.
    if (stored.getBoolean(key) == false) continue;
    flags.settings.try_emplace(
        SettingOfKey(key),
        StoredText(stored, key).value_or(Format("{0}", *stored.get(key))));
  }
}

Flags WithStoredOptions(Flags flags, const llvm::json::Object& stored) {
  const auto is_set = [&](const char* key) {
    const auto value = stored.getBoolean(key);
    return value && *value;
  };
  flags.as_given |= is_set("as_given");
  flags.in_place |= is_set("in_place");
  if (!flags.arena_budget && is_set("arena_budget_min")) {
    flags.arena_budget = "min";
  }
  flags.capacity.reset();
  for (const auto& [key, flag] :
       {std::pair("algorithm", &flags.algorithm),
        std::pair("alignment", &flags.alignment),
        std::pair("arena_budget", &flags.arena_budget),
        std::pair("capacity", &flags.capacity),
        std::pair("max_allocation", &flags.max_allocation),
        std::pair("reserve", &flags.reserve),
        std::pair("runtime", &flags.runtime),
        std::pair("weights_in", &flags.weights_in)}) {
    if (!*flag) *flag = StoredText(stored, key);
  }
  if (!flags.target && flags.runtime != "host") {
    flags.target = StoredText(stored, "target");
  }
  if (!flags.target_threads && flags.target == "cpu") {
    flags.target_threads = StoredText(stored, "target_threads");
  }
  if (flags.pools.empty()) flags.pools = StoredPairs(stored, "pools", "size");
  if (flags.groups.empty())
    flags.groups = StoredPairs(stored, "groups", "ranks");
  flags.input_policies = OverlayPairs(
      StoredPairs(stored, "input_policy", "policy"), flags.input_policies);
  std::vector<std::string> dims;
  if (const llvm::json::Object* bound = stored.getObject("dims")) {
    for (const auto& dim : *bound) {
      if (const auto value = StoredText(*bound, dim.first)) {
        dims.push_back(dim.first.str() + "=" + *value);
      }
    }
  }
  std::ranges::sort(dims);
  flags.dims = OverlayPairs(std::move(dims), flags.dims);
  AddStoredSettings(stored, flags);
  return flags;
}

llvm::Expected<Planned> PlanWithFlags(std::span<const InputFile> inputs,
                                      const Flags& flags) {
  MEMPLAN_ASSIGN_OR_RETURN(const PlanOptions options, ParsePlanOptions(flags));
  return PlanFiles(inputs, options);
}

// A second try, for when the groups are what is wrong. A baseline from before
// collectives were lowered names none and must still hold, and an updated model
// may have lost one.
std::optional<Planned> PlanWithoutGroups(std::span<const InputFile> inputs,
                                         const Flags& merged,
                                         std::vector<std::string>& notes) {
  PlanOptions options;
  if (auto parsed = llvm::expectedToOptional(ParsePlanOptions(merged))) {
    options = std::move(*parsed);
  } else {
    return std::nullopt;
  }
  options.groups.clear();
  if (!merged.update) options.groups[kNoGroups] = {};
  auto planned = llvm::expectedToOptional(PlanFiles(inputs, options));
  if (!planned) return std::nullopt;
  if (!merged.update) {
    notes.emplace_back(
        "The collectives stay opaque, as in the baseline, since they do not "
        "match among all ranks; add --group and --update to check them.");
  }
  return std::move(*planned);
}

bool FlagSetsOption(const Flags& flags, llvm::StringRef key, bool limited) {
  if (flags.settings.contains(SettingOfKey(key.str()))) return true;
  const std::pair<const char*, bool> typed[] = {
      {"algorithm", flags.algorithm.has_value()},
      {"alignment", flags.alignment.has_value()},
      {"arena_budget", flags.arena_budget.has_value()},
      {"arena_budget_min", flags.arena_budget.has_value()},
      {"as_given", flags.as_given},
      {"dims", !flags.dims.empty()},
      {"groups", !flags.groups.empty()},
      {"in_place", flags.in_place},
      {"input_policy", !flags.input_policies.empty()},
      {"max_allocation", flags.max_allocation.has_value()},
      {"pools", !flags.pools.empty()},
      {"runtime", flags.runtime.has_value()},
      // These change a plan only through a capacity that it is made under.
      {"target", limited && flags.target},
      {"target_threads", limited && flags.target_threads},
      {"reserve", limited && flags.reserve},
      {"weights_in", limited && flags.weights_in}};
  return std::ranges::any_of(typed, [&](const auto& each) {
    return each.second && key == each.first;
  });
}

bool SameOption(const std::string& key, const llvm::json::Object& a,
                const llvm::json::Object& b) {
  if (key != "input_policy") return *a.get(key) == *b.get(key);
  return std::ranges::is_permutation(StoredPairs(a, "input_policy", "policy"),
                                     StoredPairs(b, "input_policy", "policy"));
}

llvm::Error CompareOptions(const Flags& flags, llvm::json::Object stored,
                           const llvm::json::Object& used,
                           std::vector<std::string>& notes) {
  std::vector<std::string> keys;
  for (const auto& option : stored) keys.push_back(option.first.str());
  for (const auto& option : used) {
    if (stored.try_emplace(option.first, nullptr).second &&
        FlagSetsOption(flags, option.first, false)) {
      keys.push_back(option.first.str());
    }
  }
  std::ranges::sort(keys);
  const bool limited = static_cast<bool>(stored.getInteger("capacity"));
  for (const std::string& key : keys) {
    // A flag that repeats a default changes nothing.
    if (key == kGivenSettingsKey) continue;
    if (used.get(key) == nullptr) {
      // A model without collectives has none.
      if (key == "groups") continue;
      // A host has no target, and only the CPU has threads.
      if (key == "target" || key == "target_threads") continue;
      notes.push_back(Format(
          "The baseline's option '{0}' is unknown, and is ignored.", key));
      continue;
    }
    if (SameOption(key, stored, used)) continue;
    const std::string change =
        Format("'{0}' is {1} in the baseline and {2} here", key,
               *stored.get(key), *used.get(key));
    if (!flags.update && FlagSetsOption(flags, key, limited)) {
      return BadInput(
          "{0}: the option {1}; leave the flag out, or add --update to change "
          "the baseline",
          *flags.baseline, change);
    }
    notes.push_back("The option " + change + '.');
  }
  return llvm::Error::success();
}

}  // namespace

llvm::Expected<Planned> PlanLikeBaseline(std::span<const InputFile> inputs,
                                         const Flags& flags,
                                         const llvm::json::Object& stored,
                                         std::vector<std::string>& notes) {
  Flags merged = WithStoredOptions(flags, stored);
  if (stored.empty()) return PlanWithFlags(inputs, merged);
  // A capacity from before workspace was counted keeps its meaning.
  const bool uncounted = merged.capacity && !merged.target &&
                         !merged.target_threads && !flags.update &&
                         !flags.capacity;
  if (uncounted) merged.target = "custom";
  llvm::Expected<Planned> planned = PlanWithFlags(inputs, merged);
  // A flag may call a stored dimension by its symbol, and an updated model may
  // have lost one.
  if (!planned && merged.dims != flags.dims &&
      (flags.update || !flags.dims.empty())) {
    merged.dims = flags.dims;
    if (auto again = PlanWithFlags(inputs, merged)) {
      llvm::consumeError(planned.takeError());
      planned = std::move(again);
    } else {
      llvm::consumeError(again.takeError());
    }
  }
  if (!planned && flags.groups.empty() &&
      flags.update == (stored.get("groups") != nullptr)) {
    if (auto again = PlanWithoutGroups(inputs, merged, notes)) {
      llvm::consumeError(planned.takeError());
      planned = std::move(*again);
    }
  }
  if (!planned) {
    return WithContext("with the options of " + *flags.baseline,
                       planned.takeError());
  }
  if (uncounted &&
      planned->plan.root().options()->target() == fb::Target::kCustom) {
    notes.emplace_back(
        "The baseline's capacity did not count the kernels' workspace, so "
        "neither does this check; --update counts it from now on.");
  }
  MEMPLAN_RETURN_IF_ERROR(
      CompareOptions(flags, stored, OptionsJson(planned->plan), notes));
  return planned;
}

}  // namespace memplan
