// Errors outside the runtime's core, which has its own Status.
#pragma once

#include <span>
#include <string>
#include <system_error>
#include <utility>

#include "llvm/ADT/iterator_range.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/FormatVariadic.h"

namespace memplan {

// llvm::formatv as a string: Format("{0} of {1}", a, b).
template <typename... Values>
std::string Format(const char* format, Values&&... values) {
  return llvm::formatv(format, std::forward<Values>(values)...).str();
}

// "[2, 24]".
inline std::string FormatShape(std::span<const int64_t> shape) {
  return Format("[{0}]",
                llvm::make_range(shape.data(), shape.data() + shape.size()));
}

// The user's file or flag is at fault: exit status 2.
template <typename... Values>
llvm::Error BadInput(const char* format, Values&&... values) {
  return llvm::make_error<llvm::StringError>(
      Format(format, std::forward<Values>(values)...),
      std::make_error_code(std::errc::invalid_argument));
}

// The machine is at fault (memory, disk, device): exit status 3.
template <typename... Values>
llvm::Error EnvironmentFailure(const char* format, Values&&... values) {
  return llvm::make_error<llvm::StringError>(
      Format(format, std::forward<Values>(values)...),
      std::make_error_code(std::errc::io_error));
}

// Puts "`context`: " before the message and keeps the kind.
inline llvm::Error WithContext(const std::string& context, llvm::Error error) {
  return llvm::handleErrors(
      std::move(error), [&](const llvm::ErrorInfoBase& info) -> llvm::Error {
        return llvm::make_error<llvm::StringError>(
            context + ": " + info.message(), info.convertToErrorCode());
      });
}

template <typename T>
llvm::Expected<T> WithContext(const std::string& context,
                              llvm::Expected<T> result) {
  if (!result) return WithContext(context, result.takeError());
  return result;
}

}  // namespace memplan

#define MEMPLAN_RETURN_IF_ERROR(expression)                 \
  do {                                                      \
    if (llvm::Error failure = (expression)) return failure; \
  } while (false)

#define MEMPLAN_CONCAT_TOKENS(a, b) a##b
#define MEMPLAN_CONCAT(a, b) MEMPLAN_CONCAT_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declarations.
#define MEMPLAN_ASSIGN_VIA(holder, target, ...) \
  auto holder = (__VA_ARGS__);                  \
  if (!holder) return holder.takeError();       \
  target = std::move(*holder)
// NOLINTEND(bugprone-macro-parentheses)

// MEMPLAN_ASSIGN_OR_RETURN(const Graph graph, Read(path));
#define MEMPLAN_ASSIGN_OR_RETURN(target, ...) \
  MEMPLAN_ASSIGN_VIA(MEMPLAN_CONCAT(expected, __LINE__), target, __VA_ARGS__)
